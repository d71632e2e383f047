"""Reads the safetensors format, with no mapping and nothing left in the page cache."""

import contextlib
import ctypes
import dataclasses
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}

_WEIGHTS = "model.safetensors"
_INDEX = f"{_WEIGHTS}.index.json"
_MAX_JSON_BYTES = 100_000_000  # The format's limit for a header.
_CHUNK_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True, order=True)
class TensorLocation:
    """One tensor. They sort as they lie on the disk."""

    path: str
    offset: int
    nbytes: int
    dtype: str
    shape: list[int]


def list_tensors(path: Path) -> dict[str, TensorLocation]:
    """Of a file, an index, or a directory with either. A fault raises ValueError with the file."""
    if path.is_dir():
        found = [path / name for name in (_WEIGHTS, _INDEX) if (path / name).exists()]
        if not found:
            raise ValueError(f"{str(path)!r} has neither {_WEIGHTS} nor {_INDEX}")
        path = found[0]
    if path.suffix != ".json":
        return _read_header(path)
    files = _read_index(path)
    headers = {name: _read_header(path.parent / name) for name in dict.fromkeys(files.values())}
    for key, name in files.items():
        if key not in headers[name]:
            raise ValueError(f"{str(path)!r} places {key!r} in {name!r}, which lacks it")
    return {key: headers[name][key] for key, name in files.items()}


def read_into(location: TensorLocation, raw: torch.Tensor) -> None:
    """`raw` is `stored.nbytes` contiguous bytes on the CPU."""
    with _opened(Path(location.path)) as descriptor:
        memory = (ctypes.c_char * location.nbytes).from_address(raw.data_ptr())
        _fill(descriptor, location.offset, memoryview(memory))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    try:
        if path.exists() and not path.is_file():
            raise ValueError("it is not a regular file")
        with open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # No read-ahead.
            yield file.fileno()
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot read {str(path)!r}: {reason}") from None


def _fill(descriptor: int, offset: int, memory: memoryview) -> None:
    done = 0
    while done < len(memory):
        count = os.preadv(descriptor, [memory[done : done + _CHUNK_BYTES]], offset + done)
        if count == 0:
            raise ValueError(f"it ends at byte {offset + done}, before byte {offset + len(memory)}")
        # The kernel keeps a page, large or small, that the range covers only in part.
        first = (offset + done) // _CHUNK_BYTES * _CHUNK_BYTES
        os.posix_fadvise(descriptor, first, 2 * _CHUNK_BYTES, os.POSIX_FADV_DONTNEED)
        done += count


def _read_bytes(descriptor: int, offset: int, size: int) -> bytearray:
    data = bytearray(size)
    _fill(descriptor, offset, memoryview(data))
    return data


def _read_json(descriptor: int, offset: int, size: int) -> dict[str, Any]:
    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(unique := dict(pairs)) < len(pairs):
            names = [name for name, _ in pairs]
            twice = next(a for a, b in zip(names, [*unique, None], strict=False) if a != b)
            raise ValueError(f"it lists {twice!r} twice")
        return unique

    if size > _MAX_JSON_BYTES:
        raise ValueError(f"it is not in the safetensors format: its list would take {size} bytes")
    value = json.loads(_read_bytes(descriptor, offset, size), object_pairs_hook=without_duplicates)
    if not isinstance(value, dict):
        raise ValueError("its list of tensors is not a JSON object")
    return value


def _read_index(path: Path) -> dict[str, str]:
    with _opened(path) as descriptor:
        files = _read_json(descriptor, 0, os.fstat(descriptor).st_size).get("weight_map")
        if not isinstance(files, dict):
            raise ValueError("it has no 'weight_map'")
        for key, name in files.items():
            if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
                raise ValueError(f"it places {key!r} in {name!r}, not in a file of its directory")
        return files


def _read_header(path: Path) -> dict[str, TensorLocation]:
    with _opened(path) as descriptor:
        size = int.from_bytes(_read_bytes(descriptor, 0, 8), "little")
        header = _read_json(descriptor, 8, size)
        header.pop("__metadata__", None)
        end = 8 + size
        tensors = {key: _parse(path, end, key, entry) for key, entry in header.items()}
        for key, location in sorted(tensors.items(), key=lambda item: item[1]):
            if location.offset != end:
                raise ValueError(f"{key!r} starts at byte {location.offset}, not at byte {end}")
            end += location.nbytes
        if (length := os.fstat(descriptor).st_size) != end:
            raise ValueError(f"it has {length} bytes, but its header describes {end}")
        return tensors


def _parse(path: Path, start: int, key: str, entry: Any) -> TensorLocation:
    def are_sizes(values: Any) -> bool:
        return isinstance(values, list) and all(type(v) is int and v >= 0 for v in values)

    fields = entry if isinstance(entry, dict) else {}
    dtype, shape, offsets = (fields.get(name, ()) for name in ("dtype", "shape", "data_offsets"))
    if not (
        isinstance(dtype, str) and are_sizes(shape) and are_sizes(offsets) and len(offsets) == 2
    ):
        raise ValueError(f"{key!r} lacks a valid dtype, shape or pair of offsets")
    if dtype not in DTYPES:
        raise ValueError(f"{key!r} has the dtype {dtype!r}, which is not supported")
    nbytes = math.prod(shape) * DTYPES[dtype].itemsize
    if offsets[1] - offsets[0] != nbytes:
        raise ValueError(f"{key!r} is {dtype} {shape}, but has {offsets[1] - offsets[0]} bytes")
    return TensorLocation(str(path), start + offsets[0], nbytes, dtype, shape)
