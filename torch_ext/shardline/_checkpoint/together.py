"""What saving and loading share: one outcome on all ranks, and their arguments."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from shardline import _native
from shardline._bridge import text_proto
from shardline._config import Config


@contextlib.contextmanager
def together(native: _native.Engine, label: str) -> Iterator[None]:
    """Collective. If the block fails on one rank, all raise."""
    try:
        yield
    except Exception as error:
        text = str(error) if isinstance(error, ValueError | RuntimeError | OSError) else repr(error)
        native.agree(text.encode(errors="replace"), isinstance(error, ValueError), label)
        raise
    native.agree(None, False, label)


def directory_of(path: Any, argument: str) -> bytes:
    if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
        raise ValueError(f"`{argument}` must be the path of a directory, not {path!r}")
    # A save in the background must not follow a change of the working directory.
    return os.path.join(os.getcwdb(), os.fsencode(path))


def io_options(config: Config) -> str:
    return text_proto({"timeout_s": config["shardline.timeout_s"]})
