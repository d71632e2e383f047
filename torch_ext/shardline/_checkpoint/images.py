"""A checkpoint as one tensor of bytes on each rank, for a caller that carries it to another job."""

import contextlib
import mmap
import os
from collections.abc import Iterator

import torch

from shardline import _native
from shardline._checkpoint import load, save
from shardline._checkpoint.source import CheckpointSource, Stateful
from shardline._checkpoint.training_state import Parts
from shardline._util import memory_files


def to_image(source: CheckpointSource, progress: Stateful) -> torch.Tensor:
    """Collective, between two steps."""
    with _in_memory() as (file, target):
        save.write(source, None, progress, target, {}, in_background=False)
        return torch.frombuffer(mmap.mmap(file, 0), dtype=torch.uint8)


def from_image(source: CheckpointSource, progress: Stateful, image: torch.Tensor) -> None:
    """Collective. The ranks' images must be of one checkpoint.

    The random generators stay as they are.
    """
    with _in_memory() as (file, target):
        os.ftruncate(file, len(image))
        torch.frombuffer(mmap.mmap(file, 0), dtype=torch.uint8).copy_(image)
        with load.found(source, target) as checkpoint:
            if checkpoint is None:
                raise RuntimeError("the state that another replica has sent is damaged")
            parts = Parts(True, True, True, True, random=False)
            load.take(source, None, progress, checkpoint, parts)


@contextlib.contextmanager
def _in_memory() -> Iterator[tuple[int, _native.CheckpointTarget]]:
    file = memory_files.create("shardline-image")
    try:
        memory = _native.MemoryFile(f"/proc/self/fd/{file}")
        yield file, _native.CheckpointTarget(tag="the state of a replica", memory=memory)
    finally:
        os.close(file)
