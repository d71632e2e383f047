"""The public way to a trace of the ranks' last operations."""

import os

import torch.distributed as dist

from shardline._backend.group import NAME, Group
from shardline._deepspeed.engine import DeepSpeedEngine, session_of
from shardline._job import trace


def dump_trace(
    path: str | os.PathLike[str], group: dist.ProcessGroup | DeepSpeedEngine | None = None
) -> None:
    """Writes every rank's last operations to a JSON file that Perfetto opens.

    `group` is a process group of the backend "shardline", by default the default one, or an engine.
    It works after a failure too. Ranks on other hosts are in the file if they have failed, or if
    they call this at the same time.
    """
    group = dist.group.WORLD if group is None else group
    if isinstance(group, DeepSpeedEngine):
        trace.write(session_of(group).runtime.connection, path)
    elif isinstance(group, Group):
        trace.write(group._connection, path)
    else:
        raise ValueError(f"only an engine or a process group of the backend {NAME!r} has a trace")
