"""The monitors' sections of a config, as the objects that DeepSpeed's classes take."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from shardline._config import keys
from shardline._config.config import Config
from shardline._config.monitor_schema import MONITOR_KEYS, MONITORS


class DeepSpeedMonitorConfig:
    """Takes each section as a dict, checks it, and gives its keys as attributes."""

    tensorboard: SimpleNamespace
    csv_monitor: SimpleNamespace
    wandb: SimpleNamespace
    comet: SimpleNamespace

    def __init__(self, **sections: Mapping[str, Any] | None) -> None:
        given = keys.read(sections)
        if others := sections.keys() - set(MONITORS):
            raise ValueError(f"{min(others)!r} is not the section of a monitor")
        for path, key in MONITOR_KEYS.items():
            section, name = path.split(".")
            value = given.get(path, keys.Auto)
            members = vars(self).setdefault(section, SimpleNamespace())
            setattr(members, name, key.default if value is keys.Auto else value)

    @property
    def enabled(self) -> bool:
        return any(getattr(self, section).enabled for section in MONITORS)


def monitor_config_of(config: Config) -> DeepSpeedMonitorConfig:
    return DeepSpeedMonitorConfig(**{section: config.section(section) for section in MONITORS})


def get_monitor_config(param_dict: Mapping[str, Any]) -> DeepSpeedMonitorConfig:
    """Takes a whole config."""
    return DeepSpeedMonitorConfig(**{section: param_dict.get(section) for section in MONITORS})
