"""The arguments that saving and loading share."""

import os
from collections.abc import Mapping
from typing import Any

from shardline._options import Options
from shardline._util.bridge import text_proto


def directory_of(path: Any, argument: str) -> bytes:
    if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
        raise ValueError(f"`{argument}` must be the path of a directory, not {path!r}")
    # A save in the background must not follow a change of the working directory.
    return os.path.join(os.getcwdb(), os.fsencode(path))


def tag_of(tag: Any) -> bytes:
    if isinstance(tag, Mapping | list | tuple | set):
        raise ValueError(
            f"`tag` must be a name or a number, not a {type(tag).__name__}. "
            "State of your own goes in `client_state=`"
        )
    return str(tag).encode()


def io_options(options: Options) -> str:
    return text_proto({"timeout_s": options.timeout_s})
