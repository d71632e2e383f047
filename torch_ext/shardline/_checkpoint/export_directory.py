"""Writes an export into a directory, so that loaders take it and nothing older."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from shardline._checkpoint.document import bytes_of
from shardline._checkpoint.open_checkpoint import DTYPE_NAMES
from shardline._checkpoint.weights_file import Add, Contents, replacing, weights_file
from shardline._util.logging import logger
from shardline._util.safetensors import list_tensors

SAFETENSORS, ARCHIVE = "model.safetensors", "pytorch_model.bin"
# In the order in which `from_pretrained` looks for them.
WEIGHT_FILES = (SAFETENSORS, f"{SAFETENSORS}.index.json", ARCHIVE, f"{ARCHIVE}.index.json")
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors|pytorch_model-\d+-of-\d+\.bin")
_CONFIG, _GENERATION, _ADAPTER = "config.json", "generation_config.json", "adapter_config.json"


@contextlib.contextmanager
def exporting(path: Path, contents: Contents, configs: dict[str, Any]) -> Iterator[Add]:
    """As `weights_file`. `configs` are those of `transformers_configs`."""
    directory = path.parent
    replaces = any((directory / name).exists() for name in WEIGHT_FILES)
    twin = _Twin(directory / SAFETENSORS, contents) if path.name == ARCHIVE else None
    with weights_file(path, contents) as add:
        yield lambda name, chunks: add(name, twin.compared(name, chunks) if twin else chunks)
    if (config := configs.get("transformers_config")) is not None:
        _write_configs(directory, config, configs.get("generation_config"), contents)
    if path.name not in WEIGHT_FILES:
        return
    stale = [file for file in directory.iterdir() if _SHARD.fullmatch(file.name)]
    indices = [directory / name for name in WEIGHT_FILES if name.endswith(".json")]
    for file in [directory / SAFETENSORS] * bool(twin and not twin.same) + indices + stale:
        file.unlink(missing_ok=True)
    if config is not None:
        _set_aside(directory / _ADAPTER)
    elif replaces and configs.get("wraps_transformers") is False and _is_transformers(directory):
        _set_aside(directory / _CONFIG)


def _write_configs(directory: Path, config: Any, generation: Any, contents: Contents) -> None:
    arrays = contents.arrays.values()
    if floats := [a for a in arrays if a.dtype.is_floating_point and a.dtype.itemsize > 1]:
        largest = max(floats, key=lambda array: array.numel)
        config = config | {"dtype": str(largest.dtype).removeprefix("torch.")}
    for name, content in ((_CONFIG, config), (_GENERATION, generation)):
        if content is None:
            (directory / name).unlink(missing_ok=True)
            continue
        with replacing(directory / name) as file:
            file.write(json.dumps(content, indent=2).encode() + b"\n")


def _is_transformers(directory: Path) -> bool:
    """Whether its config.json is one that transformers wrote, and not the script's own."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return "transformers_version" in json.loads((directory / _CONFIG).read_bytes())
    return False


def _set_aside(path: Path) -> None:
    """For a file that would mislead a loader, and that no new one replaces."""
    with contextlib.suppress(FileNotFoundError):
        new = path.replace(path.with_name(f"{path.name}.old"))
        logger.info("%s is of another model, and is now %s", path, new.name)


class _Twin:
    """Finds out whether a safetensors file has the very weights that are being exported."""

    def __init__(self, path: Path, contents: Contents) -> None:
        self._path = path
        try:
            self._tensors = list_tensors(path)
        except ValueError:
            self._tensors = {}
        theirs = {name: (at.dtype, at.shape) for name, at in self._tensors.items()}
        self.same = theirs.keys() == set(contents.names) and all(
            theirs[name] == (DTYPE_NAMES[array.dtype], array.shape)
            for name, array in contents.arrays.items()
        )

    def compared(self, name: str, chunks: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        if not self.same:
            yield from chunks
            return
        with self._path.open("rb") as file:
            file.seek(self._tensors[name].offset)
            for chunk in chunks:
                self.same = self.same and file.read(chunk.nbytes) == bytes_of(chunk)
                yield chunk
