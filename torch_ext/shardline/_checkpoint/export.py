"""Writes the weights as `from_pretrained` and `load_state_dict` take them."""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardline._checkpoint.arguments import directory_of
from shardline._checkpoint.model_state import ModelState, generation_config, transformers_config
from shardline._checkpoint.open_checkpoint import CHUNK_ELEMENTS, Array, OpenCheckpoint
from shardline._checkpoint.source import CheckpointSource
from shardline._checkpoint.weights_file import replacing, weights_file
from shardline._util.fail_together import fail_together
from shardline._util.logging import logger

_LABEL = "save_16bit_model"


def export(
    checkpoint: OpenCheckpoint,
    directory: Path,
    dtype: torch.dtype | None,
    progress: Callable[[float], None],
) -> list[Path]:
    """With no `dtype` each tensor keeps its own. Returns the files."""
    arrays = {
        name: Array(dtype if dtype and array.dtype.is_floating_point else array.dtype, array.shape)
        for name, array in checkpoint.weights.items()
    }
    _report_left_out(checkpoint.of_rank(0).get("model", {}))
    path = directory / "model.safetensors"
    done, total = 0, sum(array.nbytes for array in arrays.values())
    with weights_file(path, arrays, checkpoint.ties) as add:
        for name, array in arrays.items():
            add(name, checkpoint.chunks(name, array.dtype))
            progress((done := done + array.nbytes) / max(total, 1))
    configs = (
        checkpoint.common.get("transformers_config"),
        checkpoint.common.get("generation_config"),
    )
    written = _write_configs(directory, *configs, arrays)
    if not written:
        logger.info("there is no config.json: the checkpoint has none of a transformers model")
    return [path, *written]


def _report_left_out(others: dict[str, Any]) -> None:
    if others:
        logger.warning("the file has only plain tensors, and lacks %s", ", ".join(others))


def _write_configs(
    directory: Path, config: Any, generation: Any, arrays: dict[str, Array]
) -> list[Path]:
    if config is None:
        return []
    if floats := [array for array in arrays.values() if array.dtype.is_floating_point]:
        largest = max(floats, key=lambda array: array.numel)
        config = config | {"dtype": str(largest.dtype).removeprefix("torch.")}
    contents = {directory / "config.json": config}
    if generation and not (directory / "generation_config.json").exists():
        contents[directory / "generation_config.json"] = generation
    for path, content in contents.items():
        with replacing(path) as file:
            file.write(json.dumps(content, indent=2).encode() + b"\n")
    return list(contents)


def export_live(
    source: CheckpointSource, save_dir: Any, file_name: Any, exclude_frozen: bool
) -> None:
    """Collective. One weight is whole at a time, and rank 0 writes it."""
    native, writes = source.runtime.native, source.runtime.rank == 0
    with contextlib.ExitStack() as stack:
        with fail_together(native, _LABEL):
            path = Path(os.fsdecode(directory_of(save_dir, "save_dir")), file_name)
            source.write_guard.check()
            model = ModelState.of(source.model, source.handles)
            model = model.without_frozen() if exclude_frozen else model
            sources = model.handles | model.buffers
            arrays = {name: Array(item.dtype, list(item.shape)) for name, item in sources.items()}
            if writes:
                _report_left_out(model.others)
                add = stack.enter_context(weights_file(path, arrays, model.ties))
                for name, buffer in model.buffers.items():
                    add(name, [buffer.clone()])
        source.settle_weights()
        for name, handle in model.handles.items():
            with handle.held() as whole, fail_together(native, _LABEL):
                if writes:
                    add(name, whole.split(CHUNK_ELEMENTS))
        with fail_together(native, _LABEL):
            stack.close()
            if writes and not (path.parent / "config.json").exists():
                configs = transformers_config(source.model), generation_config(source.model)
                _write_configs(path.parent, *configs, arrays)
            if writes and path.suffix == ".bin":
                for stale in path.parent.glob("model.safetensors*"):
                    logger.warning("from_pretrained will load %s, and not %s", stale, path.name)
