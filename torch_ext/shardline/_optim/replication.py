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
def common_random_numbers(runtime: Runtime, run: int = 1) -> Iterator[None]:
    """Collective. Inside it, each `run` of ranks draws the random numbers of the first run.

    A generator that had another state gets that back, so that dropout still differs between ranks.
    One that was in step with the first run's stays in step.
    """
    label, states = "the optimizer's random numbers", random_state.capture(runtime.device)
    # A tensor's pickle has its address.
    own = {name: s.tolist() if torch.is_tensor(s) else s for name, s in states.items()}
    sums = runtime.native.exchange([zlib.crc32(pickle.dumps(own))], label)
    roots = [root for root in range(run) if len(set(sums[root::run])) > 1]
    sent = {root: broadcast_data(runtime, own, root, label) for root in roots}
    first = sent.get(runtime.rank % run, {})
    differing = [
        name
        for name in first.keys() & own.keys()
        if pickle.dumps(first[name]) != pickle.dumps(own[name]) and runtime.rank >= run
    ]
    random_state.restore({name: first[name] for name in differing}, runtime.device)
    try:
        yield
    finally:
        random_state.restore({name: states[name] for name in differing}, runtime.device)
