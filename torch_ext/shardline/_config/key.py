"""What the schema says of one key, and short ways to write the usual kinds."""

import dataclasses
from typing import Any

from shardline._config import value_types as r

SECTION = r.section()
ALWAYS = "Shardline always does this"
ANY_SIZE = "every checkpoint loads at any world size"


@dataclasses.dataclass(frozen=True)
class Key:
    """It has one of a meaning, a reason for having no effect, and a reason for being refused."""

    read: r.Reader
    default: Any = None
    meaning: str = ""
    no_effect: str = ""
    refused: str = ""
    is_feature: bool = False  # With whatever it holds, it counts as absent if it is off.
    neutral: tuple[Any, ...] = ()  # Values that count as absent.
    for_each_rank: bool = False  # Ranks may give different values.
    secret: bool = False  # Its value is never printed.


def idle(reason: str, read: r.Reader = r.flag) -> Key:
    return Key(read, no_effect=reason)


def idle_feature(reason: str, read: r.Reader, *neutral: Any) -> Key:
    return Key(read, no_effect=reason, is_feature=True, neutral=neutral)


def refused(reason: str, *neutral: Any) -> Key:
    return Key(r.anything, refused=reason, is_feature=True, neutral=neutral)


def under(section: str, **keys: Key) -> dict[str, Key]:
    return {f"{section}.{name}": key for name, key in keys.items()}
