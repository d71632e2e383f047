"""What all monitors have in common."""

import abc
import functools
import importlib
import math
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from shardline._deepspeed.monitors.worker import Worker, at_exit

Event = tuple[str, Any, int]  # The series, the value and the samples so far.

# How long training waits for a monitor to start, to write and to end.
_START_S, _WRITE_S, _CLOSE_S = 60.0, 1.0, 10.0


class Monitor(abc.ABC):
    def __init__(self, monitor_config: Any) -> None:
        self.monitor_config = monitor_config

    @abc.abstractmethod
    def write_events(self, event_list: Iterable[Event]) -> None:
        """Each event has a series' name, a value, and the number of samples so far."""


class SectionMonitor(Monitor):
    """The monitor of one section of the config, whose keys are its attributes.

    One rank writes. A subclass raises what is wrong with the settings in `_check`. All its other
    work is on a `Worker`, since the other ranks would fail with a rank that fails or stalls.
    """

    _section: str
    enabled: bool

    def __init__(
        self, monitor_config: SimpleNamespace, timeout_s: float = math.inf, writer: int = 0
    ) -> None:
        """`timeout_s` is how long the other ranks would wait for the job's rank `writer`."""
        super().__init__(monitor_config)
        vars(self).update(vars(monitor_config))
        self._patience_s = timeout_s / 10
        self._worker: Worker | None = None
        if self.enabled and is_rank(writer):
            self._check()
            self._worker = Worker(self._section)
            self._worker.run(self._start, min(_START_S, self._patience_s))
            self._worker.expect_quick_job()
            at_exit(functools.partial(self._worker.drain, _CLOSE_S))

    def write_events(self, event_list: Iterable[Event]) -> None:
        if self._worker is not None and self.enabled:
            events = [(name, self._value(value), int(step)) for name, value, step in event_list]
            job = functools.partial(self._write, events)
            self._worker.run(job, min(_WRITE_S, self._patience_s))

    def close(self) -> None:
        """Waits for the last values, and takes no more."""
        if (worker := self._worker) is not None:
            self._worker = None
            worker.run(self._close, 0)
            worker.drain(min(_CLOSE_S, self._patience_s))

    def _require(self, package: str) -> Any:
        try:
            return importlib.import_module(package)
        except ImportError as error:
            raise ValueError(
                f"config key '{self._section}.enabled' needs the package {package}, which cannot "
                f"be imported: {error}. Run `pip install {package}`"
            ) from error

    def _value(self, value: Any) -> Any:
        """On the caller's thread, since a tensor could change before it is written."""
        return float(value)

    @abc.abstractmethod
    def _check(self) -> None: ...

    @abc.abstractmethod
    def _write(self, events: list[Event]) -> None: ...

    def _start(self) -> None:
        return

    def _close(self) -> None:
        return


def is_rank(rank: int) -> bool:
    return not dist.is_initialized() or dist.get_rank() == rank
