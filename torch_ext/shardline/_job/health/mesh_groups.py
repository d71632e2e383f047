"""Makes an engine on a mesh and the backend's process groups within that mesh fail as one.

A model's own parallelism runs in process groups, each with its own connection. A chain of ranks
that wait for each other may pass through several of those and through the engine's. Only the
engine's spans the whole mesh, so it settles the cause:

1. While a rank waits in such a group, its engine's health service counts it as waiting.
2. A group that fails offers its failure to the engine's connection, and reports the result.
3. When the engine's connection has failed, its health service fails the model's groups.
"""

import dataclasses
import threading
from collections.abc import Iterable

from shardline import _native
from shardline._job.health.failure import Failure
from shardline._job.health.journal import COLLECTIVES, JournalEntry
from shardline._job.health.reports import Lanes

# Those of this process that are open.
_groups: list["WatchedGroup"] = []
_meshes: list["MeshGroups"] = []


@dataclasses.dataclass(eq=False)
class WatchedGroup:
    """A process group of the backend."""

    name: str  # The same on its ranks.
    job_ranks: frozenset[int]
    connection: _native.Connection
    _waits: bool = False

    def __post_init__(self) -> None:
        _groups.append(self)

    def close(self) -> None:
        if self in _groups:
            _groups.remove(self)

    def share_failure(self, message: str) -> str:
        """After the group has failed with `message`. Returns what to report in its place."""
        for mesh in list(_meshes):
            if self in mesh.groups() and (failure := _failure_of(self.connection)):
                message = mesh.connection.fail(failure.to_text_proto())
        return message

    def lanes(self) -> Lanes:
        """As in a Report. An operation counts only while a thread waits for it."""
        # A rank that is settling the cause of a failure is still held up.
        self._waits = self.connection.is_waiting() or (self._waits and self.connection.failed())
        lanes = {f"group {self.name}": (0, "")}
        for entry in map(JournalEntry._make, self.connection.latest()):
            call = entry.description if self._waits and (entry.failed or not entry.end_ns) else ""
            if entry.lane == COLLECTIVES:
                lanes[f"group {self.name}"] = (entry.number, call)
            elif call:  # The ranks' counts of messages cannot be compared.
                lanes[f"messages {self.name}"] = (0, call)
        return lanes


class MeshGroups:
    """The groups within one engine's mesh. After a failure, later groups do not join them."""

    def __init__(
        self, connection: _native.Connection, job_ranks: Iterable[int], model_spans_all: bool
    ) -> None:
        """Without `model_spans_all`, a group of all ranks is the script's, and stays usable."""
        self.connection = connection
        self._job_ranks = frozenset(job_ranks)
        self._model_spans_all = model_spans_all
        self._groups: list[WatchedGroup] = []
        self._teller: threading.Thread | None = None
        self.groups()
        connection.note_subgroups()
        _meshes.append(self)

    def groups(self) -> list[WatchedGroup]:
        if not self.connection.failed():
            self._groups = [group for group in list(_groups) if group.job_ranks <= self._job_ranks]
        return self._groups

    def lanes(self) -> Lanes:
        return {name: lane for group in self.groups() for name, lane in group.lanes().items()}

    def pass_on_failure(self) -> None:
        """Does not wait for the hosts to agree on the cause, for which they need the reports."""
        if self._teller is None and self.connection.failed():
            self._teller = threading.Thread(target=self._tell, name="shardline mesh", daemon=True)
            self._teller.start()

    def close(self) -> None:
        if self in _meshes:
            _meshes.remove(self)
        if self._teller is None:
            self._tell()
        elif self._teller is not threading.current_thread():
            self._teller.join()

    def _tell(self) -> None:
        if failure := _failure_of(self.connection):
            for group in self._groups:
                if self._model_spans_all or group.job_ranks < self._job_ranks:
                    group.connection.fail(failure.to_text_proto())


def _failure_of(connection: _native.Connection) -> Failure | None:
    fields = connection.failure()
    return None if fields is None else Failure.from_dict(fields)
