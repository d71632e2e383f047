"""Turns a config's nested values into checked ones, by the dotted paths of the schema."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shardline._config import value_types
from shardline._config.monitor_schema import MONITORS
from shardline._config.schema import ALIASES, KEYS, OLD_FLAGS, OPEN_SECTIONS, SWITCHABLE, key_at
from shardline._config.value_types import checked, or_quoted, shown, unquoted

_SECTIONS = frozenset(path.rpartition(".")[0] for path in KEYS) - {""} | set(OPEN_SECTIONS)
# Here "auto" is a value, and not a gap for a Trainer to fill.
_TAKE_AUTO = ("shardline.snapshot.every_steps", "shardline.transport", "zero_optimization.stage")
# DeepSpeed reads these sections with pydantic, which takes flags and numbers in quotes.
_TAKE_QUOTES = ("bf16.", "fp16.", "zero_optimization.", "compile.", *MONITORS)
# Here null would bring back the default, which nobody who writes it means.
_TAKE_NO_NULL = ("gradient_clipping", *(f"{section}." for section in OPEN_SECTIONS))
# The names of keys in which people write comments, since strict JSON has none.
_COMMENT = re.compile(r"[_#$]|/[/*]|comment|(notes?|description)$", re.IGNORECASE)
# How other libraries' classes and arguments ask for 8-bit state.
EIGHT_BITS = re.compile(r"8[-_ ]?bit|optim_bits", re.IGNORECASE)
EIGHT_BITS_HINT = "for moments in 8 bits, set 'shardline.optimizer_state' to \"8bit\""


class Auto:
    """Stands for "auto"."""


def read(config: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for spelling, path, value in _walk(config, "", ""):
        if values.setdefault(path, value) != value and path in spellings:
            raise ValueError(
                f"config keys {spellings[path]!r} and {spelling!r} are one key, and differ"
            )
        spellings[path] = spelling
    return values


def _walk(section: Any, written: str, path: str) -> Iterator[tuple[str, str, Any]]:
    if not isinstance(section, Mapping):
        where = f"config key {written!r}" if written else "the config"
        raise ValueError(f"{where} must be an object, not {shown(section)}")
    for name, value in section.items():
        if _COMMENT.match(str(name)):
            continue
        if "." in str(name):
            raise ValueError(
                f"unknown config key {shown(name)}; write a section as a nested object"
            )
        spelling, child = (f"{above}.{name}" if above else str(name) for above in (written, path))
        child = ALIASES.get(child, child)
        if child in OLD_FLAGS and (child not in _SECTIONS or isinstance(value, bool)):
            is_set = value not in (None, "auto") and checked(
                f"config key {spelling!r}", or_quoted(value_types.flag), value
            )
            yield from [(spelling, *OLD_FLAGS[child])] if is_set else []
        elif child == "shardline.torchft" and value in (True, False, {}):  # Variables say the rest.
            yield spelling, f"{child}.enabled", value == {} or bool(value)
        elif child in _SECTIONS:
            if value is not None and not (child in SWITCHABLE and _is_off(value)):
                yield from _walk(value, spelling, child)
        elif child in KEYS or path in OPEN_SECTIONS:
            if not _is_absent(child, value):
                yield spelling, child, _read_value(spelling, child, value)
        else:
            raise unknown_key(spelling, {*KEYS, *_SECTIONS})


def _is_absent(path: str, value: Any) -> bool:
    key = key_at(path)
    if value is None:
        return bool(key.no_effect or key.refused) or not path.startswith(_TAKE_NO_NULL)
    if isinstance(value, str):
        value = unquoted(value.lower()) if _takes_quotes(path, value) else value.lower()
    if isinstance(value, int | float | str | Mapping) and value in key.neutral:
        return True
    return key.is_feature and _is_off(value)


def _takes_quotes(path: str, value: Any) -> bool:
    """Elsewhere DeepSpeed takes any string for true, "false" too, and fails on a number's."""
    if path.startswith(_TAKE_QUOTES) or key_at(path).no_effect:
        return True
    return unquoted(value) is True and not path.startswith(("shardline.", *OPEN_SECTIONS))


def _read_value(spelling: str, path: str, value: Any) -> Any:
    key = key_at(path)
    if isinstance(value, str) and value == "auto" and path not in _TAKE_AUTO:
        return Auto
    if key.refused:
        raise ValueError(f"config key {spelling!r} is refused: {key.refused}")
    read = or_quoted(key.read) if _takes_quotes(path, value) else key.read
    return checked(f"config key {shown(spelling)}", read, value)


def _is_off(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return isinstance(value, int | float | list | tuple) and not value
    if "device" in value and str(value["device"]).lower() == "none":
        return True
    switches = list(_switches(value))
    return not value or (bool(switches) and all(on in (False, "auto") for on in switches))


def _switches(section: Mapping[str, Any], levels: int = 3) -> Iterator[Any]:
    """The section's `enabled`, or else those of the sections in it."""
    if "enabled" in section:
        yield unquoted(section["enabled"])
    elif levels:
        for inner in section.values():
            yield from _switches(inner, levels - 1) if isinstance(inner, Mapping) else ()


def unfilled(path: str) -> ValueError:
    return ValueError(
        f'config key {path!r} is "auto", which only the Trainer fills in, and only where it has an '
        "argument for it. Write the value"
    )


def _are_close(name: str, other: str) -> bool:
    shorter, longer = sorted((name.lower(), other.lower()), key=len)
    return (
        longer.startswith(shorter) or difflib.SequenceMatcher(None, shorter, longer).ratio() > 0.7
    )


def unknown_key(path: str, known: Iterable[str]) -> ValueError:
    name, names = path.rpartition(".")[2][:200], {key: key.rpartition(".")[2] for key in known}
    misplaced = [key for key, other in names.items() if other == name]
    # A long section makes any two of its paths alike, so the names must be close too.
    alike = [key for key, other in names.items() if _are_close(name, other)]
    cutoff = 0 if misplaced else 0.8
    close = difflib.get_close_matches(path[:200], misplaced or alike, n=1, cutoff=cutoff)
    hint = f"; did you mean {close[0]!r}?" if close else ""
    if EIGHT_BITS.search(name):
        hint = f"; {EIGHT_BITS_HINT}"
    if path.startswith("shardline.memory_budget."):
        hint = "; a budget has 'device' and 'host'"
    return ValueError(f"unknown config key {shown(path)}{hint}")
