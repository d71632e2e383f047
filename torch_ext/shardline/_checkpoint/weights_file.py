"""Writes a file of weights a chunk at a time, as safetensors or as what `torch.load` reads."""

import collections
import contextlib
import dataclasses
import io
import json
import os
import pickle
import secrets
import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import torch

from shardline._checkpoint.document import bytes_of
from shardline._checkpoint.open_checkpoint import DTYPE_NAMES, Array, is_array

# Takes a tensor's name and its flat chunks.
Add = Callable[[str, Iterable[torch.Tensor]], None]

# No sync may take so long that it looks like a stall.
_MOST_CACHED_BYTES = 256 << 20


@dataclasses.dataclass(frozen=True)
class Contents:
    """A `state_dict` whose large tensors are still to come."""

    names: list[str]  # Of the entries in the next three fields, in order.
    arrays: dict[str, Array]
    ties: dict[str, str]
    others: dict[str, Any]
    metadata: dict[str, Any]

    def objects(self) -> list[str]:
        """The entries that safetensors cannot hold."""
        return [name for name, value in self.others.items() if not is_array(value)]


def state_dict_of(entries: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
    """As `state_dict()` returns it."""
    state: Any = collections.OrderedDict(entries)
    state._metadata = collections.OrderedDict(metadata)
    return state  # type: ignore[no-any-return]


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """The file replaces `path` at the end of the block, durably. An error leaves the old one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    directory = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)


@contextlib.contextmanager
def weights_file(path: Path, contents: Contents) -> Iterator[Add]:
    """Every one of its arrays must be added. A tied weight is stored under all its names."""
    write = _safetensors if path.suffix == ".safetensors" else _archive
    if write is _safetensors and (objects := contents.objects()):
        raise ValueError(
            f"the state_dict's {objects[0]!r} is no plain tensor, so safetensors cannot hold it. "
            "Export to 'pytorch_model.bin'"
        )
    with replacing(path) as file, write(file, contents) as add:
        cached = 0

        def add_and_sync(name: str, chunks: Iterable[torch.Tensor]) -> None:
            nonlocal cached
            add(name, chunks)
            if (cached := cached + contents.arrays[name].nbytes) >= _MOST_CACHED_BYTES:
                cached = 0
                os.fdatasync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        yield add_and_sync


@contextlib.contextmanager
def _safetensors(file: IO[bytes], contents: Contents) -> Iterator[Add]:
    given = {name: Array(t.dtype, list(t.shape)) for name, t in contents.others.items()}
    arrays, ties = contents.arrays | given, contents.ties
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    starts, end = collections.defaultdict(list), 0
    sources = {name: name for name in arrays} | ties
    for name in sorted(sources, key=lambda name: -arrays[sources[name]].dtype.itemsize):
        array = arrays[sources[name]]
        offsets = [end, end := end + array.nbytes]
        header[name] = {
            "dtype": DTYPE_NAMES[array.dtype],
            "shape": array.shape,
            "data_offsets": offsets,
        }
        starts[sources[name]].append(offsets[0])
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    first = file.write(struct.pack("<Q", len(text)) + text)

    def add(name: str, chunks: Iterable[torch.Tensor]) -> None:
        done = 0
        for data in map(bytes_of, chunks):
            for start in starts[name]:
                file.seek(first + start + done)
                file.write(data)
            done += len(data)

    for name, tensor in contents.others.items():
        add(name, [tensor])
    yield add


class _Record:
    """Pickles as a tensor whose bytes are a record of the archive."""

    def __init__(self, number: int, array: Array) -> None:
        self.array = array
        self.storage = ("storage", torch.UntypedStorage, str(number), "cpu", array.nbytes)

    def __reduce__(self) -> tuple[Any, ...]:
        like = torch.empty(self.array.shape, device="meta")
        hooks: dict[Any, Any] = collections.OrderedDict()
        arguments = (self.storage, 0, tuple(like.shape), like.stride(), False, hooks)
        return torch._utils._rebuild_tensor_v3, (*arguments, self.array.dtype)


class _Pickler(pickle.Pickler):
    """Collects the storages of the tensors that are no `_Record`, by the names of their records."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=2)
        self.storages: dict[str, torch.UntypedStorage] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) is tuple and len(value) == 5 and value[1] is torch.UntypedStorage:
            return value
        if isinstance(value, torch.TypedStorage):
            kind, size = getattr(torch, value._pickle_storage_type()), value._size()
            value = value._untyped_storage
        elif isinstance(value, torch.UntypedStorage):
            kind, size = torch.UntypedStorage, value.nbytes()
        else:
            return None
        self.storages[record := f"other{len(self.storages)}"] = value
        return "storage", kind, record, "cpu", size


@contextlib.contextmanager
def _archive(file: IO[bytes], contents: Contents) -> Iterator[Add]:
    """`torch.save` would need all tensors at once."""
    records = {name: _Record(i, array) for i, (name, array) in enumerate(contents.arrays.items())}
    values = records | {name: records[first] for name, first in contents.ties.items()}
    values |= contents.others
    pickler = _Pickler(index := io.BytesIO())
    pickler.dump(state_dict_of({name: values[name] for name in contents.names}, contents.metadata))
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", index.getvalue())
        archive.writestr("archive/byteorder", "little")
        archive.writestr("archive/version", "3\n")

        def write(name: str, chunks: Iterable[torch.Tensor]) -> None:
            info = zipfile.ZipInfo(f"archive/data/{name}")
            # An extra field aligns the data for mapping. Zip's header and zip64's field take 50.
            padding = -(file.tell() + 50 + len(info.filename) + 4) % 64
            info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as record:
                for chunk in chunks:
                    record.write(bytes_of(chunk))

        for name, storage in pickler.storages.items():
            write(name, [torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)])
        yield lambda name, chunks: write(records[name].storage[2], chunks)
