"""A whole `state_dict` for one rank, in a temporary file and not in that rank's memory."""

import contextlib
import mmap
import shutil
import tempfile
from collections.abc import Mapping
from typing import IO, Any

import torch
from torch import nn

from shardline._checkpoint.all_ranks import AllRanks
from shardline._checkpoint.document import bytes_of
from shardline._checkpoint.model_state import ModelState
from shardline._checkpoint.open_checkpoint import CHUNK_ELEMENTS
from shardline._checkpoint.source import CheckpointSource
from shardline._checkpoint.weights_file import state_dict_of
from shardline._checkpoint.whole_model import WholeModel
from shardline._util.logging import logger

_LABEL = "the gathering of the state_dict"
_ALIGNMENT = 64


def is_split(source: CheckpointSource) -> bool:
    """Whether the ranks have different parameters, so that only all together have the model."""
    return source.runtime.mesh.parts > 1 or any(handle.region for handle in source.handles)


def mapped_state_dict(
    source: CheckpointSource,
    exclude_frozen: bool = False,
    module: nn.Module | None = None,
    given: Mapping[str, Any] | None = None,
) -> dict[str, Any] | None:
    """Collective. The mesh's first rank gets plain tensors on the CPU, and the others get None.

    One weight is whole at a time. The tensors map a file that has no name and goes with the last of
    them, so the kernel reads their pages on use, and may drop them again. The last two arguments
    are those of `ModelState.of_source`.
    """
    ranks = AllRanks(source.runtime, _LABEL)
    with ranks.together():
        model = ModelState.of_source(source, module, given)
        model = model.to_save(source.trained, exclude_frozen).entries()
    whole = WholeModel(ranks, model)
    contents = whole.contents(tensors := whole.tensors())
    with contextlib.ExitStack() as stack:
        with ranks.together():
            if ranks.is_first:
                sizes = (array.nbytes + _ALIGNMENT for array in contents.arrays.values())
                store = _Store(stack, sum(sizes))
        source.settle_weights()
        whole.gather(tensors, lambda n, flat: store.add(n, flat.view(contents.arrays[n].shape)))
        with ranks.together():
            state = store.tensors() if ranks.is_first else None
    if state is None:
        return None
    state |= {name: state[to] for name, to in contents.ties.items()} | contents.others
    return state_dict_of({key: state[name] for name, key in whole.keys.items()}, contents.metadata)


class _Store:
    def __init__(self, stack: contextlib.ExitStack, nbytes: int) -> None:
        self._places: dict[str, tuple[int, torch.dtype, torch.Size]] = {}
        self._in_memory: dict[str, torch.Tensor] = {}
        self._file: IO[bytes] | None = None
        if shutil.disk_usage(directory := tempfile.gettempdir()).free > nbytes:
            self._file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        else:
            logger.warning(
                "%r has no room for the state_dict's %d bytes, so rank 0 holds them in memory. Set "
                "TMPDIR to a directory on a larger disk",
                directory,
                nbytes,
            )

    def add(self, name: str, value: torch.Tensor) -> None:
        if self._file is None or value.numel() == 0:
            self._in_memory[name] = value.to("cpu", copy=True)
            return
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        self._places[name] = self._file.tell(), value.dtype, value.shape
        for chunk in value.reshape(-1).split(CHUNK_ELEMENTS):
            self._file.write(bytes_of(chunk))

    def tensors(self) -> dict[str, Any]:
        """Each has a storage of its own, or savers would take them for tied weights."""
        if self._file is None or not self._places:
            return self._in_memory
        self._file.flush()
        memory = mmap.mmap(self._file.fileno(), 0)
        return self._in_memory | {
            name: torch.frombuffer(memory, dtype=dtype, count=shape.numel(), offset=at).view(shape)
            for name, (at, dtype, shape) in self._places.items()
        }
