"""Writes a checkpoint of ours from the arrays and values of another program's."""

import bisect
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

import torch

from shardline import _native
from shardline._checkpoint import document
from shardline._checkpoint.open_checkpoint import DTYPE_NAMES, Array, as_array
from shardline._util.bridge import text_proto

# What DeepSpeed's optimizers keep in their groups, or what chooses torch's kernels.
NOT_SETTINGS = frozenset({"params", "param_names", "step", "foreach", "fused", "capturable"})


class Joined:
    """A flat array that lies in several mapped tensors."""

    def __init__(self, parts: list[torch.Tensor]) -> None:
        self._parts = [part.detach().reshape(-1) for part in parts]
        self._starts = [0, *itertools.accumulate(part.numel() for part in self._parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def slices(self, begin: int, count: int) -> list[torch.Tensor]:
        if begin + count > len(self):
            raise ValueError("its partitions are shorter than its parameters")
        found, end = [], begin + count
        while begin < end:
            place = bisect.bisect_right(self._starts, begin) - 1
            start = self._starts[place]
            found.append(self._parts[place][begin - start : end - start])
            begin += found[-1].numel()
        return found


class Conversion:
    """A subclass reads all but the tensors' bytes, and adds the arrays. A fault is a ValueError."""

    tag: str

    def __init__(self, source: Path) -> None:
        self.source = source
        self.left_out: dict[str, str] = {}  # With the reasons.
        self._arrays: dict[str, tuple[Array, Callable[[], Joined]]] = {}
        self._manifest: dict[str, Any] = {}  # Its fields other than the arrays.

    @property
    def has_optimizer(self) -> bool:
        return True

    @contextlib.contextmanager
    def _reading(self, writer: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"cannot import {str(self.source)!r}: {error}") from None
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise ValueError(
                f"cannot import {str(self.source)!r}: it is not laid out as {writer} do it "
                f"({error!r})"
            ) from None

    def write(self, directory: Path, tag: str, progress: Callable[[float], None]) -> None:
        """The writer takes one array after another, so only one is open at a time."""
        done, total = 0, sum(array.numel for array, _ in self._arrays.values())
        opened: dict[str, Joined] = {}

        def fill(key: str, offset: int, memory: memoryview) -> None:
            nonlocal done
            array, read = self._arrays[key]
            if key not in opened:
                opened.clear()
                opened[key] = read()
            to = torch.frombuffer(memory, dtype=array.dtype)
            torch.cat(opened[key].slices(offset // array.dtype.itemsize, len(to)), out=to)
            progress((done := done + len(to)) / total)

        arrays = [
            {"key": key, "dtype": DTYPE_NAMES[array.dtype], "shape": array.shape}
            | {"steps": array.steps}
            for key, (array, _) in self._arrays.items()
        ]
        manifest = text_proto({"arrays": arrays} | self._manifest)
        target = _native.CheckpointTarget(os.fsencode(directory), tag)
        _native.write_checkpoint(target, manifest, fill)

    def _add(self, key: str, shape: list[int], parts: list[torch.Tensor], steps: int = 0) -> None:
        self._arrays[key] = Array(parts[0].dtype, shape, steps), functools.partial(Joined, parts)

    def _add_document(self, key: str, value: dict[str, Any]) -> None:
        data = as_array(value)
        self._add(key, [len(data)], [data])

    def _storable(self, values: dict[str, Any], skip: Container[str], what: str) -> dict[str, Any]:
        kept = {}
        for key in (key for key in values if key not in skip):
            try:
                document.dumps(values[key])
                kept[key] = values[key]
            except ValueError:
                self.left_out[f"{what}[{key!r}]"] = "it cannot be read without code"
        return kept
