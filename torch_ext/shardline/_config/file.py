"""Reads a config file with hjson, as DeepSpeed does: JSON with comments and looser punctuation."""

import base64
import contextlib
import json
import os
import re
from typing import Any

import hjson.decoder

from shardline._config.value_types import MOST_CHARACTERS, shown
from shardline._util.paths import expand

MOST_BYTES = 1 << 20
MOST_LEVELS = 32
_MOST_DIGITS = 1000
_MOST_INDENT = 200

# What ends a value in JSON with comments, and a number as Python's `json` reads it.
_END = re.compile(r"[,\]}#\r\n]|//|/\*")
_NUMBER = re.compile(
    rf"(NaN|-?Infinity|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?)(?=[ \t]*({_END.pattern}|$))", re.ASCII
)
_LINE_END = re.compile(r"[\r\n]")
# In a line without quotes, what its writer may have meant as a comment or as the value's end.
_AMBIGUOUS = re.compile(r"""\s(#|//|/\*)|[,\]}]\s*($|["'\]}#/]|\w+\s*:)""")


def load(path: Any) -> Any:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"the config must be a dict or a path, not {type(path).__name__}")
    try:
        data = _read(path)
        if len(data) > MOST_BYTES:
            raise ValueError("it is over 1 MiB")
        return loads(data.decode(json.detect_encoding(data)))
    except (OSError, ValueError) as error:
        remedy = "; save it as UTF-8" if isinstance(error, UnicodeDecodeError) else ""
        cause = error.strerror if isinstance(error, OSError) else error
        name = (shown if len(str(path)) > MOST_CHARACTERS else repr)(os.fspath(path))
        raise ValueError(f"cannot read the config {name}: {cause}{remedy}") from None


def _read(path: str | os.PathLike[str]) -> bytes:
    """In place of a path, DeepSpeed's tools pass on the text itself, in base64."""
    if isinstance(path, str) and not os.path.exists(path):
        with contextlib.suppress(ValueError):
            data = base64.b64decode(path, altchars=b"-_", validate=True).strip()
            if data.startswith(b"{") and data.endswith(b"}"):
                return data
    with open(expand(path, "its path"), "rb") as file:
        return file.read(MOST_BYTES + 1)


def loads(text: str) -> Any:
    """Raises ValueError with the cause and, for bad syntax, the line and the column."""
    if not text.strip():
        raise ValueError("it is empty")
    decoder = hjson.HjsonDecoder(object_pairs_hook=_without_duplicates)
    decoder.parse_tfnns, decoder.parse_mlstring = _unquoted_value, _lines_in_quotes
    decoder.scan_once, decoder.scan_object_once = hjson.decoder.make_scanner(decoder)
    try:
        if isinstance(config := decoder.decode(text), str):
            # hjson takes a file without braces for one string, if it has a mistake.
            decoder.scan_object_once(text, 0)
        if _levels(config) <= MOST_LEVELS:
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
        if len(number[0]) > _MOST_DIGITS:
            raise hjson.HjsonDecodeError(f"a number has over {_MOST_DIGITS} digits", text, start)
        return json.loads(number[0]), number.end()
    end = mark.start() if (mark := _END.search(text, start)) else len(text)
    if (word := text[start:end].strip()) in ("true", "false", "null"):
        return json.loads(word), end
    end = mark.start() if (mark := _LINE_END.search(text, start)) else len(text)
    line = text[start:end].strip()
    if not word or line[0] == ":" or _AMBIGUOUS.search(line):
        found = shown(word or line[:1])
        problem = f"{found} is not true, false, null, a number like 0.5 or a string in quotes"
        raise hjson.HjsonDecodeError(problem, text, start)
    return line, end


def _lines_in_quotes(text: str, start: int) -> tuple[str, int]:
    """hjson walks back to the start of the line for each such string."""
    if start > _MOST_INDENT and "\n" not in text[start - _MOST_INDENT : start]:
        raise hjson.HjsonDecodeError(f"''' is past column {_MOST_INDENT}", text, start)
    value, end = hjson.decoder.mlscanstring(text, start)
    return value, end


def _levels(value: Any) -> int:
    items = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(_levels, items), default=0) if isinstance(items, list) else 0


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    section: dict[str, Any] = {}
    for name, value in pairs:
        if name in section:
            raise ValueError(f"the key {shown(name)} appears twice")
        section[name] = value
    return section
