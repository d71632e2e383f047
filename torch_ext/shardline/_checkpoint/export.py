"""Writes the weights as `from_pretrained` and `load_state_dict` take them."""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from shardline._checkpoint.model_state import ModelState, transformers_config
from shardline._checkpoint.stored import CHUNK_ELEMENTS, Array, Stored
from shardline._checkpoint.together import directory_of, together
from shardline._checkpoint.weights_file import replacing, weights_file

if TYPE_CHECKING:
    from shardline._engine import DeepSpeedEngine

_LABEL = "save_16bit_model"


def export(
    stored: Stored, directory: Path, dtype: torch.dtype | None, progress: Callable[[float], None]
) -> list[Path]:
    """With no `dtype` each tensor keeps its own. Returns the files."""
    arrays = {
        name: Array(dtype if dtype and array.dtype.is_floating_point else array.dtype, array.shape)
        for name, array in stored.weights.items()
    }
    path = directory / "model.safetensors"
    done, total = 0, sum(array.nbytes for array in arrays.values())
    with weights_file(path, arrays, stored.ties) as add:
        for name, array in arrays.items():
            add(name, stored.chunks(name, array.dtype))
            progress((done := done + array.nbytes) / max(total, 1))
    return [path, *_write_config(directory, stored.common.get("transformers_config"), arrays)]


def _write_config(directory: Path, config: Any, arrays: dict[str, Array]) -> list[Path]:
    if config is None:
        return []
    if floats := [array for array in arrays.values() if array.dtype.is_floating_point]:
        largest = max(floats, key=lambda array: array.numel)
        config = config | {"dtype": str(largest.dtype).removeprefix("torch.")}
    with replacing(directory / "config.json") as file:
        file.write(json.dumps(config, indent=2).encode() + b"\n")
    return [directory / "config.json"]


def export_live(
    engine: "DeepSpeedEngine", save_dir: Any, file_name: Any, exclude_frozen: bool
) -> None:
    """Collective. One weight is whole at a time, and rank 0 writes it."""
    trainer = engine._trainer
    native, writes = trainer.runtime.native, engine.global_rank == 0
    with contextlib.ExitStack() as stack:
        with together(native, _LABEL):
            path = Path(os.fsdecode(directory_of(save_dir, "save_dir")), file_name)
            trainer.watch.check()
            model = ModelState.of(engine.module, trainer.slots)
            model = model.without_frozen() if exclude_frozen else model
            sources = model.slots | model.buffers
            arrays = {name: Array(item.dtype, list(item.shape)) for name, item in sources.items()}
            if writes:
                add = stack.enter_context(weights_file(path, arrays, model.ties))
                for name, buffer in model.buffers.items():
                    add(name, [buffer.clone()])
        for name, slot in model.slots.items():
            whole = slot.acquire()
            try:
                with together(native, _LABEL):
                    if writes:
                        add(name, whole.split(CHUNK_ELEMENTS))
            finally:
                slot.release()
        with together(native, _LABEL):
            stack.close()
            if writes and not (path.parent / "config.json").exists():
                _write_config(path.parent, transformers_config(engine.module), arrays)
