"""The meaning of a path that a user gives."""

import os
import re
from pathlib import Path

# `Path` turns the two slashes of a URL into one.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


def expand(path: str | bytes | os.PathLike[str], what: str = "the path") -> str:
    """A leading `~` becomes a home directory, a URL raises ValueError, and any other text stays."""
    if _URL.match(text := os.fsdecode(path)):
        raise ValueError(
            f"{what} {text!r} is a URL, and only file systems are supported. "
            "Mount that storage, or copy the files yourself"
        )
    if (expanded := os.path.expanduser(text)).startswith("~"):
        raise ValueError(f"{what} {text!r} starts with a home directory that does not exist")
    return expanded


def local_path(path: object, what: str = "the path") -> Path:
    """As `expand`, but absolute, so that it does not follow a change of the working directory."""
    if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
        raise ValueError(f"{what} must be the path of a file or directory, not {path!r}")
    return Path(expand(path, what)).absolute()
