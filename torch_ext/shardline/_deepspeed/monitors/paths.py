"""The members of DeepSpeed's package `monitor`, by the paths of their modules."""

from typing import Any

from shardline._deepspeed.monitors.base import Monitor
from shardline._deepspeed.monitors.config import DeepSpeedMonitorConfig, get_monitor_config
from shardline._deepspeed.monitors.files import TensorBoardMonitor, csvMonitor
from shardline._deepspeed.monitors.master import MonitorMaster
from shardline._deepspeed.monitors.services import CometMonitor, WandbMonitor

_MEMBERS: dict[str, list[Any]] = {
    "monitor": [],
    "monitor.comet": [CometMonitor],
    "monitor.config": [DeepSpeedMonitorConfig, get_monitor_config],
    "monitor.csv_monitor": [csvMonitor],
    "monitor.monitor": [Monitor, MonitorMaster],
    "monitor.tensorboard": [TensorBoardMonitor],
    "monitor.wandb": [WandbMonitor],
}
MONITOR_PATHS = {path: {m.__name__: m for m in members} for path, members in _MEMBERS.items()}
