"""What a job remembers across restarts: where its state is, and that it has had one."""

import dataclasses
import datetime
import os
import struct
import zlib
from typing import Any

import torch.distributed as dist

from shardline._checkpoint import document
from shardline._job import elastic
from shardline._util.logging import logger

_HEADER = struct.Struct("<qqq")  # The number of the write, the length and the checksum.
_PLACES = (0, 1 << 32)  # The file is sparse.
_RENDEZVOUS_TIMEOUT = datetime.timedelta(seconds=20)
_KEPT_CHECKPOINTS = 32  # Some saves may have failed.


@dataclasses.dataclass
class Notes:
    """Each snapshot and checkpoint has as its `serial` the number of updates that the job has made.

    Unlike `steps`, that count never goes back, so it tells which is newer.
    """

    # With `steps`, `generation`, and the `settings` of each pipeline stage.
    snapshots: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    # With `directory` and `tag`. They are noted before they are saved.
    checkpoints: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    trained: int = 0  # Some number of steps whose state was safe once.
    began_from: str = ""  # A checkpoint that the script loaded before the job's first step.
    first_loads: list[bytes] = dataclasses.field(default_factory=list)  # All that it tried then.
    uses_client_state: bool = False

    @classmethod
    def merged(cls, every: list["Notes"]) -> "Notes":
        """Where they differ, the earlier ones count."""

        def joined(name: str, *keys: str) -> list[dict[str, Any]]:
            entries = (entry for notes in reversed(every) for entry in getattr(notes, name))
            by_key = {tuple(entry[key] for key in keys): entry for entry in entries}
            return [by_key[key] for key in sorted(by_key)]

        return cls(
            joined("snapshots", "serial"),
            joined("checkpoints", "serial", "tag"),
            max(notes.trained for notes in every),
            max(notes.began_from for notes in every),
            sorted({key for notes in every for key in notes.first_loads}),
            any(notes.uses_client_state for notes in every),
        )

    def last_serial(self) -> int:
        return max((entry["serial"] for entry in self.snapshots + self.checkpoints), default=0)

    def add_checkpoint(self, **entry: Any) -> None:
        self.checkpoints = [*self.checkpoints, entry][-_KEPT_CHECKPOINTS:]


class NotesFile:
    """One rank's notes. Writes take turns between two places, so a kill leaves a whole one."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._writes = 0

    def read(self) -> Notes:
        newest = Notes()
        with open(self._path, "rb") as file:
            for place in _PLACES:
                file.seek(place)
                number, size, expected = _HEADER.unpack(
                    file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
                )
                text = file.read(size) if 0 < size < _PLACES[1] else b""
                if text and number > self._writes and zlib.crc32(text) == expected:
                    newest, self._writes = Notes(**document.loads(text)), number
        return newest

    def write(self, notes: Notes) -> None:
        text, number = document.dumps(vars(notes)), self._writes + 1
        with open(self._path, "r+b") as file:
            file.seek(_PLACES[number % 2])
            file.write(_HEADER.pack(number, len(text), zlib.crc32(text)) + text)
        self._writes = number


class RendezvousNotes:
    """A copy in the store of the job's rendezvous, if any, which outlasts the loss of all hosts."""

    def __init__(self) -> None:
        self._endpoint, _, run = os.environ.get(elastic.RENDEZVOUS_VARIABLE, "").partition(" ")
        self._key = f"shardline/{run}/notes"
        self._store: dist.Store | None = None

    def _connect(self) -> dist.Store:
        if self._store is None:
            host, _, port = self._endpoint.rpartition(":")
            self._store = dist.TCPStore(host.strip("[]"), int(port), timeout=_RENDEZVOUS_TIMEOUT)
        return self._store

    def read(self, is_needed: bool) -> Notes:
        """If it cannot be reached, that is an error only if it `is_needed`."""
        try:
            if self._endpoint and self._connect().check([self._key]):
                return Notes(**document.loads(self._connect().get(self._key)))
        except dist.DistError as error:
            if is_needed:
                raise RuntimeError(
                    f"only the rendezvous at {self._endpoint} can tell whether this job has "
                    f"trained before, and it does not answer: {error}"
                ) from error
        return Notes()

    def write(self, notes: Notes) -> None:
        if not self._endpoint:
            return
        text = document.dumps(vars(notes) | {"snapshots": []}).decode()
        try:
            self._connect().set(self._key, text)
        except dist.DistError as error:
            self._store = None
            logger.warning("cannot reach the rendezvous at %s: %s", self._endpoint, error)
