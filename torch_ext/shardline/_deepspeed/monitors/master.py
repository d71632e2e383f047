"""Passes events to all the monitors that a config enables."""

import math
from collections.abc import Iterable
from types import SimpleNamespace
from typing import TypeVar

from shardline._deepspeed.monitors.base import Event, Monitor, SectionMonitor, is_rank
from shardline._deepspeed.monitors.config import DeepSpeedMonitorConfig
from shardline._deepspeed.monitors.files import TensorBoardMonitor, csvMonitor
from shardline._deepspeed.monitors.services import CometMonitor, WandbMonitor

_M = TypeVar("_M", bound=SectionMonitor)


class MonitorMaster(Monitor):
    """`engine.monitor`. Its monitors are None unless they are enabled and this rank writes."""

    def __init__(
        self, monitor_config: DeepSpeedMonitorConfig, timeout_s: float = math.inf, writer: int = 0
    ) -> None:
        """`timeout_s` is how long the other ranks would wait for the job's rank `writer`."""
        super().__init__(monitor_config)
        self.enabled = monitor_config.enabled

        def make(kind: type[_M], section: SimpleNamespace) -> _M | None:
            return kind(section, timeout_s, writer) if section.enabled and is_rank(writer) else None

        self.tb_monitor = make(TensorBoardMonitor, monitor_config.tensorboard)
        self.csv_monitor = make(csvMonitor, monitor_config.csv_monitor)
        self.wandb_monitor = make(WandbMonitor, monitor_config.wandb)
        self.comet_monitor = make(CometMonitor, monitor_config.comet)

    def write_events(self, event_list: Iterable[Event]) -> None:
        events = list(event_list)
        for monitor in self._monitors():
            monitor.write_events(events)

    def close(self) -> None:
        """Waits for the last values, and takes no more."""
        for monitor in self._monitors():
            monitor.close()

    def _monitors(self) -> Iterable[SectionMonitor]:
        monitors = (self.tb_monitor, self.csv_monitor, self.wandb_monitor, self.comet_monitor)
        return filter(None, monitors)
