"""Memory that outlives a job's ranks, and goes with its launcher.

`shardline run` creates empty files in memory, which have no name, and holds their descriptors. A
rank opens them through /proc, which only the same user may do. The kernel frees them when the last
of those processes has ended, in whatever way.
"""

import dataclasses
import os
import uuid

from shardline._util import memory_files

VARIABLE = "_SHARDLINE_KEPT_MEMORY"
_FILES = 3  # For each rank: two generations of snapshots, and its notes.


def create(ranks: int) -> dict[str, str]:
    """In the launcher. Returns the variable that its ranks need."""
    host = uuid.uuid4().hex
    files = [memory_files.create(_name(host)) for _ in range(ranks * _FILES)]
    return {VARIABLE: " ".join(map(str, [host, os.getpid(), *files]))}


@dataclasses.dataclass(frozen=True)
class KeptMemory:
    """The paths of the files that the ranks with this one's LOCAL_RANK use, one after the other."""

    host: str  # Ranks that have the same lose their memory together.
    generations: tuple[str, str]
    notes: str

    @classmethod
    def find(cls) -> "KeptMemory | None":
        """None unless `shardline run` has started this rank, and is still there."""
        if not (words := os.environ.get(VARIABLE, "").split()):
            return None
        host, launcher, *files = words
        own = files[int(os.environ.get("LOCAL_RANK", "0")) * _FILES :][:_FILES]
        paths = [f"/proc/{launcher}/fd/{file}" for file in own]
        if not paths or not all(_name(host) in os.path.realpath(path) for path in paths):
            return None
        return cls(host, (paths[0], paths[1]), paths[2])


def _name(host: str) -> str:
    return f"shardline-snapshots-{host}"
