"""Holds the pieces of a save on the disk, for state that does not fit into memory all at once.

The writer reads them through a mapping, whose pages the kernel may drop at any time. They are
copies, so the optimizer can go on while a save in the background is under way.
"""

import contextlib
import ctypes
import dataclasses
import errno
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

import torch

from shardline._checkpoint.open_checkpoint import Piece
from shardline._util.checksum import checksum

Pieces = dict[str, Piece]
_ALIGNMENT = 64  # Enough for any dtype.


@dataclasses.dataclass
class _Written:
    piece: Piece  # Without values, but with their dtype.
    place: slice  # In the file.
    checksum: int


@contextlib.contextmanager
def spooling(directory: str, found: Pieces) -> Iterator[Callable[[Pieces], None]]:
    """Yields a function that takes pieces. At the end `found` has them, as views of a file.

    The file has no name, and vanishes with the last view.
    """
    written: dict[str, _Written] = {}
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            yield lambda pieces: written.update({k: _write(file, p) for k, p in pieces.items()})
            if written:
                found |= _mapped(file, written)
    except OSError as error:
        cause = f"cannot copy the optimizer's state for the save: {error.strerror}"
        raise OSError(error.errno, cause, directory) from None


def _write(file: IO[bytes], piece: Piece) -> _Written:
    raw = piece.raw()
    offset = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
    file.write((ctypes.c_char * len(raw)).from_address(raw.data_ptr()))
    empty = dataclasses.replace(piece, values=piece.values.new_empty(0))
    return _Written(empty, slice(offset, offset + len(raw)), checksum(raw))


def _mapped(file: IO[bytes], written: dict[str, _Written]) -> Pieces:
    file.flush()
    os.fdatasync(file.fileno())  # It reports the writes that have failed.
    path = f"/proc/self/fd/{file.fileno()}"
    whole = torch.from_file(path, shared=True, size=file.tell(), dtype=torch.uint8, device="cpu")
    found = {}
    for key, each in written.items():
        if checksum(raw := whole[each.place]) != each.checksum:
            raise OSError(errno.EIO, f"the copy of {key!r} is damaged")
        found[key] = dataclasses.replace(each.piece, values=raw.view(each.piece.values.dtype))
    return found
