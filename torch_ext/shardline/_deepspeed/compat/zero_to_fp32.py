"""A checkpoint's weights in fp32, with no engine."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardline._checkpoint.export import write_saved
from shardline._checkpoint.export_directory import ARCHIVE, SAFETENSORS
from shardline._checkpoint.open_checkpoint import Array, OpenCheckpoint
from shardline._checkpoint.saved_model import SavedModel
from shardline._checkpoint.weights_file import Contents, state_dict_of
from shardline._deepspeed.compat.helpers import no_effect
from shardline._util.paths import local_path

__all__ = [
    "convert_zero_checkpoint_to_fp32_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint",
    "load_state_dict_from_zero_checkpoint",
]

_Path = str | os.PathLike[str]


class _Lazy:
    """A weight that is read when `contiguous` is called."""

    def __init__(self, checkpoint: OpenCheckpoint, name: str, array: Array) -> None:
        self.shape, self.dtype = torch.Size(array.shape), array.dtype
        self._source = checkpoint, name

    def contiguous(self) -> torch.Tensor:
        checkpoint, name = self._source
        return checkpoint.whole(name, self.dtype)


def _open(directory: _Path, tag: object, without_frozen: bool) -> tuple[OpenCheckpoint, Contents]:
    checkpoint = OpenCheckpoint.open(directory if tag is None else Path(directory, str(tag)))
    saved = SavedModel(checkpoint, checkpoint.of_rank(0))
    return checkpoint, saved.contents(torch.float32, without_frozen)


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: _Path,
    tag: object = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Any]:
    checkpoint, contents = _open(checkpoint_dir, tag, exclude_frozen_parameters)
    state: dict[str, Any] = {n: _Lazy(checkpoint, n, array) for n, array in contents.arrays.items()}
    if not lazy_mode:
        state = {name: value.contiguous() for name, value in state.items()}
    state |= {name: state[first] for name, first in contents.ties.items()} | contents.others
    return state_dict_of({name: state[name] for name in contents.names}, contents.metadata)


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: _Path,
    output_dir: _Path,
    max_shard_size: str | None = "5GB",
    safe_serialization: bool = False,
    tag: object = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    if max_shard_size not in ("5GB", None):
        no_effect("`max_shard_size`", "the weights stream into one file")
    checkpoint, contents = _open(checkpoint_dir, tag, exclude_frozen_parameters)
    name = SAFETENSORS if safe_serialization else ARCHIVE
    write_saved(checkpoint, contents, local_path(output_dir, "`output_dir`") / name)


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: _Path, tag: object = None
) -> nn.Module:
    """Moves the model to the CPU, as DeepSpeed does."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    result = model.cpu().load_state_dict(state, strict=False)
    if result and result.missing_keys and set(result.unexpected_keys) >= state.keys():
        raise ValueError(
            f"{os.fspath(checkpoint_dir)!r} has none of the model's weights: it has "
            f"{next(iter(state), None)!r}, and the model has {result.missing_keys[0]!r}"
        )
    return model
