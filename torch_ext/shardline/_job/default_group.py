"""What torch's default process group knows of the job: its deadline, and who has left."""

import contextlib
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

# The most that the engine's options take.
_LONGEST_S = 1e6
# No program is likely to send a message with this tag.
_UNUSED_TAG = 0x5AAD_11FE
# Up to this many ranks, torch's Gloo may connect each to all others.
_MOST_IN_A_MESH = 64
_LAZY = "TORCH_GLOO_LAZY_INIT"

# Groups that connect lazily, but in which each rank is connected to its neighbours.
_rings: "weakref.WeakSet[Any]" = weakref.WeakSet()


@contextlib.contextmanager
def without_a_large_mesh(backend: str, ranks: int) -> Iterator[None]:
    """Around the start of the default group. Later Gloo groups connect on first use too."""
    if ranks > _MOST_IN_A_MESH:
        os.environ.setdefault(_LAZY, "1")
    # torch 2.10 would have each rank print all the ranks that it is not connected to yet.
    with _muted_stdout() if _is_lazy() and "gloo" in backend.lower() else contextlib.nullcontext():
        yield
    _connect_neighbours()


@contextlib.contextmanager
def _muted_stdout() -> Iterator[None]:
    with open(os.devnull, "wb") as nowhere, open(os.dup(1), "wb") as kept:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(kept.fileno(), 1)


def _connect_neighbours() -> None:
    """Collective. If torch's Gloo connects lazily, this lets `departed` notice an exit."""
    group: Any = dist.group.WORLD
    gloo, rank, size = _cpu_gloo(), group.rank(), group.size()
    if gloo is None or size == 1 or not _is_lazy():
        return
    token = [torch.zeros(1, dtype=torch.uint8, device="cpu")]
    calls = [(gloo.send, (rank + 1) % size), (gloo.recv, (rank - 1) % size)]
    for call, peer in calls[:: -1 if rank % 2 else 1]:
        call(token, peer, _UNUSED_TAG + 1).wait()
    _rings.add(group)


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
    """Those of the job's `ranks` that have exited, if the group is Shardline's or has Gloo.

    In a large job, a rank knows that only of a few others, such as its neighbours.
    """
    group: Any = dist.group.WORLD
    if connection := getattr(group, "_connection", None):
        return list(connection.departed(ranks))
    # With no connection yet, the question would wait for the rank.
    if group is None or (gloo := _cpu_gloo()) is None or (_is_lazy() and group not in _rings):
        return []
    own, size = group.rank(), group.size()
    if _is_lazy() or size > _MOST_IN_A_MESH:
        ranks = [rank for rank in ranks if (rank - own) % size in (1, size - 1)]
    return [rank for rank in ranks if rank != own and is_cut_off(gloo, rank)]


def _is_lazy() -> bool:
    return os.environ.get(_LAZY, "0") != "0"


def _cpu_gloo() -> Any:
    """The default group's backend for CPU tensors, if that is torch's Gloo."""
    group: Any = dist.group.WORLD
    cpu = torch.device("cpu")
    backend = _backend(cpu) if cpu in group._device_types else None
    return backend if isinstance(backend, dist.ProcessGroupGloo) else None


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
