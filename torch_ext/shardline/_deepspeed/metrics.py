"""Writes series of numbers for TensorBoard and as CSV files."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shardline._config.config import Config

Event = tuple[str, float, int]  # The series, the value and the samples so far.


class MetricsWriter:
    """`engine.monitor`. Only rank 0 writes."""

    def __init__(self, config: Config, writes: bool) -> None:
        self.enabled = bool(config["tensorboard.enabled"] or config["csv_monitor.enabled"])
        self._csv = _directory(config, "csv_monitor") if writes else None
        self._board: Any = None
        if writes and (directory := _directory(config, "tensorboard")):
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError as error:
                raise ValueError(
                    "config key 'tensorboard.enabled' needs the package tensorboard"
                ) from error
            self._board = SummaryWriter(str(directory))

    def write_events(self, event_list: Iterable[Event]) -> None:
        for name, value, step in event_list:
            if self._board is not None:
                self._board.add_scalar(name, float(value), step)
            if self._csv is not None:
                path = self._csv / f"{name.replace('/', '_').replace(' ', '_')}.csv"
                with path.open("a", newline="") as file:
                    header = [] if file.tell() else [("step", name.rpartition("/")[2])]
                    csv.writer(file).writerows([*header, (step, float(value))])
        if self._board is not None:
            self._board.flush()

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
        self._board = self._csv = None


def _directory(config: Config, section: str) -> Path | None:
    if not config[f"{section}.enabled"]:
        return None
    path = Path(config[f"{section}.output_path"], config[f"{section}.job_name"])
    try:
        path = path.expanduser().absolute()
        path.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError, RuntimeError) as error:
        raise ValueError(f"config key '{section}.output_path' cannot be used: {error}") from None
    return path
