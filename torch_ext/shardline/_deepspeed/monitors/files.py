"""Writes series of numbers for TensorBoard and as CSV files."""

import csv
import io
import os
import socket
import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shardline._deepspeed.monitors.base import Event, SectionMonitor
from shardline._util.logging import logger
from shardline._util.paths import local_path

_MOST_WAITING_BYTES = 1 << 22  # For each file.


class _FileMonitor(SectionMonitor):
    output_path: str
    job_name: str

    def _check(self) -> None:
        try:
            self._directory = local_path(Path(self.output_path, self.job_name))
            self._directory.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            key = f"{self._section}.output_path"
            raise ValueError(f"config key {key!r} cannot be used: {error}") from None
        self.log_dir = str(self._directory)
        self._files: dict[str, _LogFile] = {}

    def _add(self, file_name: str, header: bytes, record: bytes) -> None:
        if file_name not in self._files:
            self._files[file_name] = _LogFile(self._directory / file_name, header)
        self._files[file_name].add(record)

    def _flush(self) -> None:
        for file in self._files.values():
            file.flush()

    def _close(self) -> None:
        for file in self._files.values():
            file.close()


class TensorBoardMonitor(_FileMonitor):
    _section = "tensorboard"

    def write_events(self, event_list: Iterable[Event], flush: bool = True) -> None:
        """It flushes in any case."""
        super().write_events(event_list)

    def _check(self) -> None:
        self._require("tensorboard")
        super()._check()
        self._header = _board_record(file_version="brain.Event:2")
        # TensorBoard reads a directory's files in the order of their names.
        name = f"{int(time.time()):010}.{socket.gethostname()}.{uuid.uuid4().hex[:8]}"
        self._file_name = f"events.out.tfevents.{name}"

    def _write(self, events: list[Event]) -> None:
        for name, value, step in events:
            summary = {"value": [{"tag": name, "simple_value": value}]}
            self._add(self._file_name, self._header, _board_record(step=step, summary=summary))
        self._flush()


class csvMonitor(_FileMonitor):
    _section = "csv_monitor"

    def _write(self, events: list[Event]) -> None:
        for name, value, step in events:
            title = name.rpartition("/")[2]
            if title.startswith(tuple("=+-@\t\r")):  # A spreadsheet would take it for a formula.
                title = f"'{title}"
            file_name = f"{name.replace('/', '_').replace(' ', '_')}.csv"
            self._add(file_name, _csv_row("step", title), _csv_row(step, value))
        self._flush()


class _LogFile:
    """A file that grows by whole records. Those that cannot be written wait for the next flush."""

    def __init__(self, path: Path, header: bytes) -> None:
        self._path = path
        self._header = header
        self._waiting = bytearray()
        self._failing = False
        self._lost = 0

    def add(self, record: bytes) -> None:
        if len(self._waiting) < _MOST_WAITING_BYTES:
            self._waiting += record
            return
        if not self._lost:
            logger.error("%r still cannot be written, so further values are lost", str(self._path))
        self._lost += 1

    def flush(self) -> None:
        if not self._waiting:
            return
        try:
            self._append()
        except OSError as error:
            if not self._failing:
                logger.error(
                    "cannot write %r: %s. Training goes on, and the values wait in memory",
                    str(self._path),
                    error.strerror,
                )
            self._failing = True
        else:
            self._waiting, self._failing, self._lost = bytearray(), False, 0

    def _append(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            rest = (b"" if size else self._header) + self._waiting
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                if os.fstat(file.fileno()).st_size > size:
                    file.truncate(size)
                raise

    def close(self) -> None:
        self.flush()
        if self._waiting:
            logger.error("the last values for %r could not be written", str(self._path))


def _csv_row(*cells: Any) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue().encode()


def _board_record(**fields: Any) -> bytes:
    """TensorBoard's own writer has a thread, which the first failure would end for good."""
    from tensorboard.compat.proto import event_pb2
    from tensorboard.summary.writer.record_writer import RecordWriter

    record = io.BytesIO()
    RecordWriter(record).write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
    return record.getvalue()
