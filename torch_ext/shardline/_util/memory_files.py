"""Files in memory that have no name."""

import ctypes
import os


def create(name: str) -> int:
    """Returns its descriptor. A Python for an old glibc has no os.memfd_create."""
    file: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), 0)
    if file < 0:
        raise OSError(ctypes.get_errno(), f"cannot create {name} in memory")
    os.fchmod(file, 0o600)
    return file
