"""The arguments that saving and loading share."""

import os
from collections.abc import Mapping
from typing import Any

from shardline import _native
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
    if not (name := str(tag)):
        raise ValueError("'' cannot be a tag. Pass None for the default")
    return name.encode()


def directory_target(
    options: Options, directory: bytes, tag: bytes, latest: bool = True
) -> _native.CheckpointTarget:
    """To find a checkpoint, an empty `tag` stands for the latest."""
    keep = options.keep_checkpoints or 0
    return _native.CheckpointTarget(directory, tag, latest, options.node_local_storage, keep)


def io_options(options: Options) -> str:
    return text_proto({"timeout_s": options.timeout_s})
