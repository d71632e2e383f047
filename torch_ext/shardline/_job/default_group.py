"""What torch's default process group knows of the job: its deadline, and who has left."""

import contextlib
import os
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

# The most that the engine's options take.
_LONGEST_S = 1e6
# No program is likely to send a message with this tag.
_UNUSED_TAG = 0x5AAD_11FE


def default_timeout_s() -> float:
    """The default group's deadline, or the one that torch would give it."""
    group: Any = dist.group.WORLD
    seconds = dist.constants.default_pg_timeout.total_seconds()
    if connection := getattr(group, "_connection", None):
        seconds = connection.native.timeout()
    elif group is not None:
        with contextlib.suppress(AttributeError, RuntimeError, ValueError):  # It has no options.
            backends = map(_backend, group._device_types)
            seconds = max(backend.options._timeout.total_seconds() for backend in backends)
    return min(seconds, _LONGEST_S) if seconds > 0 else _LONGEST_S


def departed(ranks: Iterable[int]) -> list[int]:
    """Those of the job's `ranks` that have exited, if the group is Shardline's or has Gloo."""
    group: Any = dist.group.WORLD
    if connection := getattr(group, "_connection", None):
        return list(connection.departed(ranks))
    # With lazy connections, the question would wait for the rank.
    if group is None or os.environ.get("TORCH_GLOO_LAZY_INIT", "0") != "0":
        return []
    cpu = torch.device("cpu")
    if cpu not in group._device_types or not isinstance(_backend(cpu), dist.ProcessGroupGloo):
        return []
    return [rank for rank in ranks if rank != group.rank() and is_cut_off(_backend(cpu), rank)]


def is_cut_off(gloo: Any, rank: int) -> bool:
    """Gloo refuses a receive from a rank whose connection has closed."""
    try:
        gloo.recv([torch.zeros(1, dtype=torch.uint8, device="cpu")], rank, _UNUSED_TAG)
    except RuntimeError:
        return True
    return False


def _backend(device: torch.device) -> Any:
    """TORCH_DISTRIBUTED_DEBUG puts a wrapper around it."""
    backend = dist.distributed_c10d._get_default_group()._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)
