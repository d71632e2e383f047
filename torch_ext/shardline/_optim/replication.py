"""Gives all ranks what one of them has: tensors, Python data, and random numbers."""

import contextlib
import pickle
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from shardline._optim import random_state
from shardline._runtime.runtime import Runtime
from shardline._util.bridge import to_capsule


def broadcast_bytes(runtime: Runtime, raw: torch.Tensor, root: int, label: str) -> None:
    """Collective. `raw` is a flat tensor of bytes on any device, and is written in place."""
    if raw.numel() > 0:
        on_device = raw.to(runtime.device)
        runtime.native.broadcast(to_capsule(on_device), root, label)
        if on_device is not raw and runtime.rank != root:
            raw.copy_(on_device)


def broadcast_data(runtime: Runtime, value: Any, root: int, label: str) -> Any:
    """Collective. For small values that can be pickled."""
    data = bytearray(pickle.dumps(value))
    if runtime.rank != root:
        data = bytearray(runtime.native.exchange([0], label)[root])
    else:
        runtime.native.exchange([len(data)], label)
    broadcast_bytes(runtime, torch.frombuffer(data, dtype=torch.uint8), root, label)
    return pickle.loads(data)


@contextlib.contextmanager
def common_random_numbers(runtime: Runtime) -> Iterator[None]:
    """Collective. Inside it, all ranks draw rank 0's random numbers.

    A generator that had another state gets that back, so that dropout still differs between ranks.
    One that was in step with rank 0's stays in step.
    """
    label, states = "the optimizer's random numbers", random_state.capture(runtime.device)
    # A tensor's pickle has its address.
    own = {name: s.tolist() if torch.is_tensor(s) else s for name, s in states.items()}
    alike = len(set(runtime.native.exchange([zlib.crc32(pickle.dumps(own))], label))) == 1
    first = {} if alike else broadcast_data(runtime, own, 0, label)
    differing = [
        name
        for name in first.keys() & own.keys()
        if pickle.dumps(first[name]) != pickle.dumps(own[name]) and runtime.rank != 0
    ]
    random_state.restore({name: first[name] for name in differing}, runtime.device)
    try:
        yield
    finally:
        random_state.restore({name: states[name] for name in differing}, runtime.device)
