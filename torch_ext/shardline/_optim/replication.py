"""Gives all ranks what one of them has: tensors, Python data, and random numbers."""

import contextlib
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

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


def _generators(device: torch.device) -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    def of_torch(generator: torch.Generator) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
        return (
            lambda: bytes(generator.get_state().tolist()),
            lambda state: generator.set_state(
                torch.frombuffer(bytearray(state), dtype=torch.uint8)
            ),
        )

    found = {
        "torch": of_torch(torch.default_generator),
        "python": (random.getstate, random.setstate),
    }
    if device.type == "cuda" and torch.cuda.default_generators:
        found["cuda"] = of_torch(torch.cuda.default_generators[device.index or 0])
    if numpy := sys.modules.get("numpy.random"):
        found["numpy"] = (numpy.get_state, numpy.set_state)
    return found


@contextlib.contextmanager
def common_random_numbers(runtime: Runtime) -> Iterator[None]:
    """Collective. Inside it, all ranks draw rank 0's random numbers.

    A generator that had another state gets that back, so that dropout still differs between ranks.
    One that was in step with rank 0's stays in step.
    """
    generators, label = _generators(runtime.device), "the optimizer's random numbers"
    own = {name: get() for name, (get, _) in generators.items()}
    alike = len(set(runtime.native.exchange([zlib.crc32(pickle.dumps(own))], label))) == 1
    first = {} if alike else broadcast_data(runtime, own, 0, label)
    differing = [
        name
        for name in first.keys() & own.keys()
        if pickle.dumps(first[name]) != pickle.dumps(own[name]) and runtime.rank != 0
    ]
    for name in differing:
        generators[name][1](first[name])
    try:
        yield
    finally:
        for name in differing:
            generators[name][1](own[name])
