"""The arguments that saving and loading share."""

import os
from collections.abc import Mapping
from typing import Any

from shardline._options import Options
from shardline._util.bridge import text_proto
from shardline._util.paths import local_path


def directory_of(path: Any, argument: str) -> bytes:
    return os.fsencode(local_path(path, f"`{argument}`"))


def tag_of(tag: Any) -> bytes:
    if isinstance(tag, Mapping | list | tuple | set):
        raise ValueError(
            f"`tag` must be a name or a number, not a {type(tag).__name__}. "
            "State of your own goes in `client_state=`"
        )
    return str(tag).encode()


def io_options(options: Options) -> str:
    return text_proto({"timeout_s": options.timeout_s})
