"""Writes the weights as `from_pretrained`, PEFT and `load_state_dict` take them."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardline._checkpoint.all_ranks import AllRanks
from shardline._checkpoint.export_directory import ARCHIVE, SAFETENSORS, exporting
from shardline._checkpoint.model_state import ModelState, transformers_configs
from shardline._checkpoint.open_checkpoint import CHUNK_ELEMENTS, OpenCheckpoint
from shardline._checkpoint.saved_model import SavedModel
from shardline._checkpoint.source import CheckpointSource
from shardline._checkpoint.weights_file import Contents, replacing, weights_file
from shardline._checkpoint.whole_model import WholeModel
from shardline._util.logging import logger
from shardline._util.paths import local_path
from shardline._util.profiling import in_range

_LABEL = "save_16bit_model"


def export(
    checkpoint: OpenCheckpoint,
    directory: Path,
    dtype: torch.dtype | None,
    progress: Callable[[float], None],
) -> list[Path]:
    """With no `dtype` each tensor keeps its own. Returns the files."""
    contents = SavedModel(checkpoint, checkpoint.of_rank(0)).contents(dtype)
    path = directory / (ARCHIVE if contents.objects() else SAFETENSORS)
    write_saved(checkpoint, contents, path, progress)
    adapters = [
        file
        for name, adapter in checkpoint.common.get("adapters", {}).items()
        for file in _export_adapter(checkpoint, contents, directory, name, adapter)
    ]
    if checkpoint.common.get("transformers_config") is None:
        if not adapters:
            logger.info("there is no config.json: the checkpoint has none of a transformers model")
        return [path, *adapters]
    configs = (directory / name for name in ("config.json", "generation_config.json"))
    return [path, *filter(Path.exists, configs), *adapters]


def _export_adapter(
    checkpoint: OpenCheckpoint, whole: Contents, root: Path, name: str, adapter: dict[str, Any]
) -> list[Path]:
    """Writes it as PEFT's `save_pretrained` does."""
    if Path(name).name != name or name in ("", ".."):
        raise ValueError(f"the adapter {name!r} has a name that no directory can have")
    directory = root if name == "default" else root / name
    weights, config = directory / "adapter_model.safetensors", directory / "adapter_config.json"
    sources = {key: whole.ties.get(entry, entry) for key, entry in adapter["entries"].items()}
    arrays = {key: whole.arrays[at] for key, at in sources.items() if at not in whole.others}
    others = {key: whole.others[at] for key, at in sources.items() if at in whole.others}
    with weights_file(weights, Contents([*sources], arrays, {}, others, {})) as add:
        for key, array in arrays.items():
            add(key, checkpoint.chunks(sources[key], array.dtype))
    with replacing(config) as file:
        file.write(json.dumps(adapter["config"], indent=2, sort_keys=True).encode() + b"\n")
    return [weights, config]


def write_saved(
    checkpoint: OpenCheckpoint,
    contents: Contents,
    path: Path,
    progress: Callable[[float], None] = lambda part: None,
) -> None:
    done, total = 0, sum(array.nbytes for array in contents.arrays.values())
    with exporting(path, contents, checkpoint.common) as add:
        for name, array in contents.arrays.items():
            add(name, checkpoint.chunks(name, array.dtype))
            progress((done := done + array.nbytes) / max(total, 1))


@in_range("save_weights")
def export_live(
    source: CheckpointSource, save_dir: Any, file_name: Any, exclude_frozen: bool
) -> None:
    """Collective. One weight is whole at a time, and the mesh's first rank writes it."""
    ranks = AllRanks(source.runtime, _LABEL)
    with ranks.together():
        path = local_path(save_dir, "`save_dir`") / file_name
    with ranks.together():
        model = ModelState.of_source(source).to_save(source.trained, exclude_frozen).entries()
    whole = WholeModel(ranks, model)
    contents = whole.contents(tensors := whole.tensors())
    with contextlib.ExitStack() as stack:
        with ranks.together():
            if ranks.is_first:
                configs = transformers_configs(source.model)
                add = stack.enter_context(exporting(path, contents, configs))
        source.settle_weights()
        whole.gather(tensors, lambda name, flat: add(name, flat.split(CHUNK_ELEMENTS)))
        with ranks.together():
            stack.close()
