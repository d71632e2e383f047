"""Finds and damages this process's swap files."""

import contextlib
import os
from pathlib import Path


def swap_files(directory):
    """This process's descriptors for them. They have no names."""
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if link.readlink().parent == directory:
                found.append(link)
    return found


def scribble(link):
    with link.open("r+b") as file:
        for offset in range(0, link.stat().st_size, 4096):
            os.pwrite(file.fileno(), b"damage", offset)
        os.fsync(file.fileno())
