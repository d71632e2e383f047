"""A checkpoint's weights in fp32, with no engine."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardline._checkpoint.open_checkpoint import Array, OpenCheckpoint
from shardline._checkpoint.weights_file import weights_file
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
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        done = 0
        for chunk in checkpoint.chunks(name, self.dtype):
            whole.view(-1)[done : (done := done + len(chunk))] = chunk
        return whole


def _open(
    directory: _Path, tag: object, without_frozen: bool
) -> tuple[OpenCheckpoint, dict[str, Array], dict[str, str]]:
    checkpoint = OpenCheckpoint.open(directory if tag is None else Path(directory, str(tag)))
    left_out = set(checkpoint.common.get("frozen", ()) if without_frozen else ())
    arrays = {
        name: Array(torch.float32 if array.dtype.is_floating_point else array.dtype, array.shape)
        for name, array in checkpoint.weights.items()
        if name not in left_out
    }
    return (
        checkpoint,
        arrays,
        {name: first for name, first in checkpoint.ties.items() if first in arrays},
    )


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: _Path,
    tag: object = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Any]:
    checkpoint, arrays, ties = _open(checkpoint_dir, tag, exclude_frozen_parameters)
    state: dict[str, Any] = {name: _Lazy(checkpoint, name, array) for name, array in arrays.items()}
    if not lazy_mode:
        state = {name: value.contiguous() for name, value in state.items()}
    return state | {name: state[first] for name, first in ties.items()}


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
    checkpoint, arrays, ties = _open(checkpoint_dir, tag, exclude_frozen_parameters)
    name = "model.safetensors" if safe_serialization else "pytorch_model.bin"
    path = local_path(output_dir, "`output_dir`") / name
    with weights_file(path, arrays, ties) as add:
        for name, array in arrays.items():
            add(name, checkpoint.chunks(name, array.dtype))


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: _Path, tag: object = None
) -> nn.Module:
    """Moves the model to the CPU, as DeepSpeed does."""
    model.cpu().load_state_dict(
        get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag), strict=False
    )
    return model
