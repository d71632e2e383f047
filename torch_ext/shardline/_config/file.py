"""Reads JSON as people write it: with comments and trailing commas, in any Unicode encoding."""

import json
import os
import re
from typing import Any

MOST_BYTES = 1 << 20
MOST_LEVELS = 32

# Each alternative runs to its end or to the text's, so the scan takes linear time.
_TOKEN = re.compile(
    r'(?P<comment>(?://|#)[^\n]*|/\*.*?(?:\*/|\Z))|"(?:[^"\\]|\\.)*+"?|\S', re.DOTALL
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
        raise ValueError(f"cannot read the config {os.fspath(path)!r}: {error}") from None


def loads(text: str) -> Any:
    """What JSON lacks becomes spaces, so that errors have the right line and column."""
    plain, levels = list(text), 0
    before, comma = "", None
    for token in _TOKEN.finditer(text):
        if token["comment"]:
            if token[0].startswith("/*") and not token[0][2:].endswith("*/"):
                break
            plain[token.start() : token.end()] = re.sub(r"[^\n]", " ", token[0])
            continue
        levels += (token[0] in "[{") - (token[0] in "]}")
        if levels > MOST_LEVELS:
            raise ValueError(f"it is nested past {MOST_LEVELS} levels")
        if token[0] in "]}" and comma is not None:
            plain[comma] = " "
        comma = token.start() if token[0] == "," and before not in "[{" else None
        before = token[0]
    return json.loads("".join(plain), object_pairs_hook=_without_duplicates)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    section: dict[str, Any] = {}
    for name, value in pairs:
        if name in section:
            raise ValueError(f"the key {name!r} appears twice")
        section[name] = value
    return section
