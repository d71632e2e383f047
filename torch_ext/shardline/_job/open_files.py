"""Makes room for a large job's sockets under the limit on open files."""

import contextlib
import os
import resource

from shardline._job.attempt import store_is_reused

# For all that a process opens besides sockets to other ranks.
_OTHER_FILES = 512
# A few groups or engines may each connect a rank to all others.
_FILES_PER_RANK = 8
# The least that the store's server needs besides a socket for each rank.
_SERVER_FILES = 96


def raise_limit(ranks: int, pid: int = 0) -> None:
    """Only as far as needed, because children inherit it, and some cannot cope with a high one."""
    soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    if soft < (wanted := min(hard, _OTHER_FILES + _FILES_PER_RANK * ranks)):
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (wanted, hard))


def make_room_for_store(rank: int | None, ranks: int) -> None:
    """Before the ranks connect to a TCP store. Its server drops those that it has no room for."""
    server = "the launcher on rank 0's host" if store_is_reused() else "rank 0"
    if store_is_reused():
        with contextlib.suppress(OSError):  # It is another user's.
            raise_limit(ranks, os.getppid())
    # Under torchrun too, since the ranks have inherited its limit.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if rank == 0 and hard < ranks + _SERVER_FILES:
        raise RuntimeError(
            f"{server} serves the job's store, with a socket for each of the {ranks} ranks, but "
            f"its hard limit on open files is {hard}. Raise that (`ulimit -Hn`) to at least "
            f"{ranks + _OTHER_FILES} on that host"
        )
