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

from shardline._config.config import Config
from shardline._util.logging import logger
from shardline._util.paths import local_path

Event = tuple[str, float, int]  # The series, the value and the samples so far.

_MOST_WAITING_BYTES = 1 << 22  # For each file.


class MetricsWriter:
    """`engine.monitor`. Only rank 0 writes, so a failure to write must not stop its training."""

    def __init__(self, config: Config, writes: bool) -> None:
        self.enabled = bool(config["tensorboard.enabled"] or config["csv_monitor.enabled"])
        self._csv = _directory(config, "csv_monitor") if writes else None
        self._files: dict[Path, _LogFile] = {}
        self._board: Path | None = None
        if writes and (directory := _directory(config, "tensorboard")):
            try:
                header = _board_record(file_version="brain.Event:2")
            except ImportError as error:
                raise ValueError(
                    "config key 'tensorboard.enabled' needs the package tensorboard"
                ) from error
            # TensorBoard reads a directory's files in the order of their names.
            name = f"{int(time.time()):010}.{socket.gethostname()}.{uuid.uuid4().hex[:8]}"
            self._board = directory / f"events.out.tfevents.{name}"
            self._files[self._board] = _LogFile(self._board, header)

    def write_events(self, event_list: Iterable[Event]) -> None:
        for name, value, step in event_list:
            if self._board is not None:
                summary = {"value": [{"tag": name, "simple_value": float(value)}]}
                self._files[self._board].add(_board_record(step=int(step), summary=summary))
            if self._csv is not None:
                path = self._csv / f"{name.replace('/', '_').replace(' ', '_')}.csv"
                if path not in self._files:
                    self._files[path] = _LogFile(path, _csv_row("step", name.rpartition("/")[2]))
                self._files[path].add(_csv_row(step, float(value)))
        for file in self._files.values():
            file.flush()

    def close(self) -> None:
        for file in self._files.values():
            file.close()
        self._files.clear()
        self._board = self._csv = None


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


def _directory(config: Config, section: str) -> Path | None:
    if not config[f"{section}.enabled"]:
        return None
    path = Path(config[f"{section}.output_path"], config[f"{section}.job_name"])
    try:
        path = local_path(path)
        path.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise ValueError(f"config key '{section}.output_path' cannot be used: {error}") from None
    return path
