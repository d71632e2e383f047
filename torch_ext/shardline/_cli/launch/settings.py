"""A rendezvous's endpoint and times, under torchrun's names."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

DEFAULT_PORT = 29400
DEFAULT_NAME = "default"
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The keys of --rdzv_conf. Times are in seconds."""

    join_timeout: float = 600  # For enough hosts, or for the store.
    last_call_timeout: float = 10  # For a further host, once there are enough.
    keep_alive_interval: float = 1
    keep_alive_max_attempt: float = 5
    is_host: bool | None = None  # Whether this host serves the store.

    @property
    def lost_after_s(self) -> float:
        return self.keep_alive_interval * self.keep_alive_max_attempt

    @property
    def replaced_after_s(self) -> float:
        """How long a silent host keeps its place from another, in a job that has stopped."""
        return min(2 * self.keep_alive_interval, self.lost_after_s)

    @classmethod
    def read(cls, given: Mapping[str, str]) -> "Settings":
        return cls(**{key: _value(key, text) for key, text in given.items()})


KEYS = [field.name for field in dataclasses.fields(Settings)]


def check(conf: str) -> None:
    """Raises ValueError unless it is a good --rdzv_conf."""
    for entry in conf.split(","):
        key, _, text = entry.partition("=")
        _value(key.strip(), text.strip())


def _value(key: str, text: str) -> Any:
    if key not in KEYS:
        raise ValueError(f"--rdzv_conf has no key {key!r}. It has {', '.join(KEYS)}")
    if key == "is_host":
        if text.lower() not in _TRUTH:
            raise ValueError(f"is_host in --rdzv_conf must be true or false, not {text!r}")
        return _TRUTH[text.lower()]
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < 1e8:
        raise ValueError(f"{key} in --rdzv_conf must be a positive number, not {text!r}")
    return number


def split_endpoint(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+))(?::(\d{1,5}))?", text)
    if not match or not 0 < (port := int(match[3] or DEFAULT_PORT)) < 65536:
        raise ValueError(f"{text!r} is no HOST or HOST:PORT, with a port from 1 to 65535")
    return match[1] or match[2], port


def join_endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host and host[0] != "[" else f"{host}:{port}"
