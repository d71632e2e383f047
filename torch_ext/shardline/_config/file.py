"""Reads a config file with hjson, as DeepSpeed does: JSON with comments and looser punctuation."""

import json
import os
import re
from typing import Any

import hjson.decoder

MOST_BYTES = 1 << 20
MOST_LEVELS = 32

# What ends a value in JSON with comments, and a number as Python's `json` reads it.
_END = re.compile(r"[,\]}#\r\n]|//|/\*")
_NUMBER = re.compile(
    rf"(NaN|-?Infinity|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?)(?=[ \t]*({_END.pattern}|$))", re.ASCII
)


def load(path: Any) -> Any:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"the config must be a dict or a path, not {type(path).__name__}")
    try:
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise ValueError("it is over 1 MiB")
        return loads(data.decode(json.detect_encoding(data)))
    except (OSError, ValueError) as error:
        remedy = "; save it as UTF-8" if isinstance(error, UnicodeDecodeError) else ""
        raise ValueError(f"cannot read the config {os.fspath(path)!r}: {error}{remedy}") from None


def loads(text: str) -> Any:
    """Raises ValueError with the cause and, for bad syntax, the line and the column."""
    if not text.strip():
        raise ValueError("it is empty")
    decoder = hjson.HjsonDecoder(object_pairs_hook=_without_duplicates)
    decoder.parse_tfnns = _unquoted_value
    decoder.scan_once, decoder.scan_object_once = hjson.decoder.make_scanner(decoder)
    try:
        if _levels(config := decoder.decode(text)) <= MOST_LEVELS:
            return config
    except RecursionError:
        pass
    except (IndexError, hjson.HjsonDecodeError) as error:
        if getattr(error, "pos", len(text)) < len(text):
            raise
        problem = "a brace, a bracket or a comment is still open at the end of the file"
        raise hjson.HjsonDecodeError(problem, text, len(text)) from None
    raise ValueError(f"it is nested past {MOST_LEVELS} levels")


def _unquoted_value(decoder: Any, text: str, start: int) -> tuple[Any, int]:
    """hjson would make 1.0 an int, and would take the rest of a line into a word without quotes."""
    if number := _NUMBER.match(text, start):
        return json.loads(number[0]), number.end()
    value, end = hjson.decoder.scantfnns(decoder, text, start)
    if isinstance(value, str) and (mark := _END.search(value)):
        word = value[: mark.start()].strip()
        problem = f"{word!r} is not true, false, null, a number like 0.5 or a string in quotes"
        raise hjson.HjsonDecodeError(problem, text, start)
    return value, end


def _levels(value: Any) -> int:
    items = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(_levels, items), default=0) if isinstance(items, list) else 0


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    section: dict[str, Any] = {}
    for name, value in pairs:
        if name in section:
            raise ValueError(f"the key {name!r} appears twice")
        section[name] = value
    return section
