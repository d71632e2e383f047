"""Turns a config's nested values into checked ones, by the dotted paths of the schema."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shardline._config.schema import ALIASES, KEYS, OLD_FLAGS, OPEN_SECTIONS, SWITCHABLE, key_at

_SECTIONS = frozenset(path.rpartition(".")[0] for path in KEYS) - {""} | set(OPEN_SECTIONS)
# Here "auto" is a value, and not a gap for a Trainer to fill.
_TAKE_AUTO = ("shardline.transport", "zero_optimization.stage")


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
        raise ValueError(f"{where} must be an object, not {section!r}")
    for name, value in section.items():
        if str(name).startswith(("_comment", "//", "#")):  # As people write them in strict JSON.
            continue
        if "." in str(name):
            raise ValueError(f"unknown config key {name!r}; write a section as a nested object")
        spelling, child = (f"{above}.{name}" if above else str(name) for above in (written, path))
        child = ALIASES.get(child, child)
        if child in OLD_FLAGS and isinstance(value, bool | None):
            yield from [(spelling, *OLD_FLAGS[child])] if value else []
        elif child in _SECTIONS:
            if value is not None and not (child in SWITCHABLE and _is_off(value)):
                yield from _walk(value, spelling, child)
        elif child in KEYS or path in OPEN_SECTIONS:
            if not _is_absent(child, value):
                yield spelling, child, _read_value(spelling, child, value)
        elif child in OLD_FLAGS:
            raise ValueError(f"config key {spelling!r} must be true or false, not {value!r}")
        else:
            raise unknown_key(spelling, {*KEYS, *_SECTIONS})


def _is_absent(path: str, value: Any) -> bool:
    key = key_at(path)
    if value is None or any(type(value) is type(n) and value == n for n in key.neutral):
        return True
    return key.is_feature and _is_off(value)


def _read_value(spelling: str, path: str, value: Any) -> Any:
    key = key_at(path)
    if isinstance(value, str) and value == "auto" and path not in _TAKE_AUTO:
        return Auto
    if key.refused:
        raise ValueError(f"config key {spelling!r} is refused: {key.refused}")
    try:
        return key.read(value)
    except ValueError as expected:
        raise ValueError(f"config key {spelling!r} must be {expected}, not {value!r}") from None


def _is_off(value: Any) -> bool:
    if isinstance(value, Mapping) and value:
        return (
            value.get("enabled") in (False, "auto")
            or str(value.get("device", "")).lower() == "none"
        )
    return not value


def unknown_key(path: str, known: Iterable[str]) -> ValueError:
    known = sorted(known)
    misplaced = [key for key in known if key.rpartition(".")[2] == path.rpartition(".")[2]]
    close = difflib.get_close_matches(path, misplaced or known, n=1, cutoff=0 if misplaced else 0.8)
    hint = f"; did you mean {close[0]!r}?" if close else ""
    if path.startswith("shardline.memory_budget."):
        hint = "; a budget has 'device' and 'host'"
    return ValueError(f"unknown config key {path!r}{hint}")
