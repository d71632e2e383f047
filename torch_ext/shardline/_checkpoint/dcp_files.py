"""Reads the values of torch's distributed checkpoint one at a time, and runs none of its code.

torch's reader reads the data files. It would unpickle the index and the values that are no tensors
with no restriction, so those two steps are ours.
"""

import dataclasses
import io
import itertools
import math
import re
import types
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader, filesystem, metadata
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan

from shardline._checkpoint.foreign_pickles import load_archive, load_pickle
from shardline._checkpoint.open_checkpoint import Array

INDEX = ".metadata"

_TRUSTED = {
    f"{item.__module__}.{item.__name__}": item
    for item in (
        *(getattr(metadata, name) for name in (*metadata.__all__, "_MEM_FORMAT_ENCODING")),
        filesystem._StorageInfo,
        torch.Size,
        torch.serialization._get_layout,
    )
} | {f"torch.{name}": item for name, item in vars(torch).items() if isinstance(item, torch.dtype)}

# The keys and list indices that lead to a value in the nested dict that was saved.
KeyPath = tuple[str | int, ...]


@dataclasses.dataclass(frozen=True)
class Value:
    """A tensor, or if `array` is None any other leaf of the dict."""

    folder: "DcpFolder"
    key: str
    array: Array | None

    def read(self) -> Any:
        return self.folder.read(self)


class DcpFolder:
    """Raises ValueError unless every value's pieces are all there."""

    def __init__(self, path: Path) -> None:
        self._path = path
        if not (path / INDEX).is_file():
            own = any(path.glob(f"__*{INDEX}"))
            why = "was saved with use_collectives=False" if own else "is unfinished"
            raise ValueError(f"{path.name!r} has no file {INDEX!r}, so it {why}")
        self._index = index = load_pickle(path / INDEX, _TRUSTED)
        if not isinstance(index, metadata.Metadata):
            raise ValueError(f"{INDEX!r} is not the index of a distributed checkpoint")
        self._reader = FileSystemReader(path)
        self._reader.set_up_storage_reader(index, is_coordinator=True)
        self.ranks = self._check_files()
        self.values: dict[KeyPath, Value] = {}
        described = index.state_dict_metadata
        for key, place in (index.planner_data or {key: (key,) for key in described}).items():
            if key not in described:
                raise ValueError(f"no rank has saved {key!r}")
            array = None
            if isinstance(tensor := described[key], metadata.TensorStorageMetadata):
                _check_pieces(key, tensor)
                array = Array(tensor.properties.dtype, list(tensor.size))
            self.values[tuple(place)] = Value(self, key, array)

    def _check_files(self) -> int:
        """Returns the number of ranks that wrote them."""
        ends: dict[str, int] = {}
        for piece in self._index.storage_data.values():
            name = piece.relative_path
            ends[name] = max(ends.get(name, 0), piece.offset + piece.length)
        for name, end in ends.items():
            if Path(name).name != name:
                raise ValueError(f"its index names {name!r}, which is outside its directory")
            if not (self._path / name).is_file():
                raise ValueError(f"the file {name!r} is missing")
            if (size := (self._path / name).stat().st_size) < end:
                raise ValueError(f"the file {name!r} is cut short, at {size} of {end} bytes")
        found = (re.match(r"__(\d+)_", name) for name in ends)
        return 1 + max((int(match[1]) for match in found if match), default=0)

    def read(self, value: Value) -> Any:
        array, archive = value.array, io.BytesIO()
        whole = None if array is None else torch.empty(array.shape, dtype=array.dtype)
        if whole is not None and whole.numel() == 0:
            return whole

        def place_of(item: Any) -> torch.Tensor:
            assert whole is not None
            box = zip(item.dest_offsets, item.lengths, strict=True)
            return whole[tuple(slice(start, start + length) for start, length in box)]

        planner: Any = types.SimpleNamespace(
            resolve_tensor=place_of,
            commit_tensor=lambda item, tensor: None,
            load_bytes=lambda item, data: archive.write(data.getvalue()),
        )
        plan = create_default_local_load_plan({value.key: whole}, self._index)
        plan.items = [item for item in plan.items if 0 not in item.lengths or whole is None]
        for item in plan.items:
            self._check_sums(value.key, self._index.storage_data[item.storage_index])
        try:
            self._reader.read_data(plan, planner).wait()
        except Exception as error:
            reason = (str(error) or repr(error)).splitlines()[0]
            raise ValueError(f"cannot read {value.key!r}: {reason}") from None
        archive.seek(0)
        return load_archive(archive, value.key) if whole is None else whole

    def _check_sums(self, key: str, piece: Any) -> None:
        """A piece is a zip archive, whose checksums torch writes and never looks at."""
        if piece.transform_descriptors:  # It is compressed.
            return
        with (self._path / piece.relative_path).open("rb") as file:
            file.seek(piece.offset)
            data = io.BytesIO(file.read(piece.length))
        try:
            with zipfile.ZipFile(data) as archive:
                for member in archive.infolist():
                    if member.CRC:  # It is 0 after `set_crc32_options(False)`.
                        archive.read(member)
        except Exception as error:  # Damaged bytes can make zipfile raise anything.
            raise ValueError(
                f"{key!r} in the file {piece.relative_path!r} is damaged, or not in the format of "
                f"torch.save ({error})"
            ) from None


def _check_pieces(key: str, tensor: metadata.TensorStorageMetadata) -> None:
    boxes = sorted(
        [(start, start + size) for start, size in zip(piece.offsets, piece.sizes, strict=True)]
        for piece in tensor.chunks
        if math.prod(piece.sizes)
    )
    inside = all(
        0 <= start < end <= size
        for box in boxes
        for (start, end), size in zip(box, tensor.size, strict=True)
    )
    overlap = any(
        all(a[0] < b[1] and b[0] < a[1] for a, b in zip(*pair, strict=True))
        for pair in itertools.pairwise(boxes)
    )
    count = sum(math.prod(end - start for start, end in box) for box in boxes)
    if overlap or not inside or count != math.prod(tensor.size):
        raise ValueError(f"the pieces of {key!r} do not make up its shape {list(tensor.size)}")
