"""The config's section for replicas under torchft, with torchft's variables as defaults."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from shardline._config import value_types as r
from shardline._config.key import Key, under
from shardline._options import Torchft

_SECTION = "shardline.torchft"
_VARIABLES = {
    "lighthouse": "TORCHFT_LIGHTHOUSE",
    "replica": "REPLICA_GROUP_ID",
    "replicas": "NUM_REPLICA_GROUPS",
}


def _url(value: Any) -> str:
    try:
        url = urlsplit(value if "://" in value else f"http://{value}")
        if url.scheme == "http" and url.hostname and url.port and url.path in ("", "/"):
            return f"http://{url.netloc}"
    except (ValueError, TypeError):
        pass
    raise ValueError('an address such as "http://host:29510"')


TORCHFT_KEYS = under(
    _SECTION,
    enabled=Key(
        r.flag,
        None,
        "makes the job one of several [replicas that outlive each other](torchft.md). Any other "
        "key of the section implies it",
    ),
    lighthouse=Key(_url, None, "the address of the lighthouse. By default `$TORCHFT_LIGHTHOUSE`"),
    replica=Key(r.whole(0), None, "this job's number, from 0. By default `$REPLICA_GROUP_ID`"),
    replicas=Key(
        r.whole(1), None, "how many there are when all live. By default `$NUM_REPLICA_GROUPS`"
    ),
    min_replicas=Key(r.whole(1), 1, "with fewer alive, those wait"),
    timeout_s=Key(
        r.number(0, 1e6, above=True),
        60,
        "the seconds after which a transfer between replicas, or connecting, has failed",
    ),
)
TORCHFT_NAMES = {"torchft": _SECTION, "torchft.min_replicas": f"{_SECTION}.min_replicas"}


def to_torchft(values: Mapping[str, Any], given: Mapping[str, Any]) -> Torchft | None:
    """The arguments are those of `to_options`."""
    if values[f"{_SECTION}.enabled"] is False or not any(key in given for key in TORCHFT_KEYS):
        return None

    def setting(name: str) -> Any:
        if (value := values[path := f"{_SECTION}.{name}"]) is not None:
            return value
        if not (text := os.environ.get(variable := _VARIABLES[name])):
            raise ValueError(f"config key {path!r} is missing, and {variable} is not set")
        return r.checked(variable, r.or_quoted(TORCHFT_KEYS[path].read), text)

    torchft = Torchft(*map(setting, (*_VARIABLES, "min_replicas", "timeout_s")))
    for name, most in (("replica", torchft.replicas - 1), ("min_replicas", torchft.replicas)):
        if (value := getattr(torchft, name)) > most:
            raise ValueError(
                f"config key '{_SECTION}.{name}' is {value}, but with {torchft.replicas} "
                f"replica(s) it can be at most {most}"
            )
    return torchft
