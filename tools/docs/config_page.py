"""Writes docs/config.md from the schema that reads configs."""

import collections
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shardline._config.schema import ALIASES, KEYS, OLD_FLAGS
from shardline._config.value_types import MAX_SIZE

_HEAD = """\
<!-- `./tools/bazel run //tools/docs:config_page` writes this page from _config/schema.py. -->
# Config

The config is DeepSpeed's JSON, given as a dict, as the path of a file, or as a file's text in
base64. No key is silently ignored: each is honoured, or [is refused](#refused-keys), or
[has no effect](#keys-without-effect), which rank 0 says once. At the start, rank 0 prints the
settings in force and the memory that they will take.

- Sizes count elements, and may be written as `5e8` or `15099494.4`. Type names may have any letter
  case.
- [The Hugging Face Trainer](huggingface.md) fills in values that say `"auto"`. Without the Trainer,
  `"auto"` is an error for the learning rate and its schedule, for a batch size and for the
  precision, unless other keys leave only one value. For any other key it means the default.
- Every value is checked for its type. That includes the arguments of an optimizer or a scheduler.
  A flag may be written as 0 or 1, but a number may not be `true`, `false` or NaN.
- In `bf16`, `fp16`, `zero_optimization`, `compile` and the monitors, a flag or a number may be in
  quotes, as in DeepSpeed. Elsewhere DeepSpeed would take `"false"` for true, so that is an error.
- `null` means the default, except for `gradient_clipping` and for such arguments.
- A file is read as Hjson, as in DeepSpeed. It may have comments and trailing commas, and may leave
  out quotes and the commas at the ends of lines. A string that a comma, a closing bracket or a
  comment follows needs its quotes, since Hjson would make those part of it.
- A file may have a byte-order mark and CRLF, and be UTF-8 or UTF-16. One that is over 1 MiB or
  nested past 32 levels is refused, and so is a string of more than 4,096 characters.
- A key is a comment if it starts with `_`, `#`, `$`, `//`, `/*` or `comment`, or if it is `note`,
  `notes` or `description`.
- An unknown or duplicate key, a bad value or batch sizes that disagree are an error that names the
  key.
"""


def _table(title: str, columns: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (columns, *rows)]
    return "\n".join([f"## {title}", "", lines[0], "|---" * len(columns) + "|", *lines[1:], ""])


def _default(value: Any) -> str:
    if value in (None, (), ""):
        return ""
    if value == MAX_SIZE:
        return "no limit"
    return f"{value:g}" if isinstance(value, float) else json.dumps(value).replace('"', "`")


def _honoured() -> list[str]:
    sections = collections.defaultdict(list)
    for path, key in KEYS.items():
        if key.meaning:
            section, _, name = path.partition(".")
            row = (f"`{name or path}`", _default(key.default), key.meaning)
            sections[f"`{section}`" if name else "The top level"].append(row)
    return [_table(title, ["Key", "Default", "Meaning"], rows) for title, rows in sections.items()]


def _by_reason(title: str, field: str) -> str:
    names = collections.defaultdict(list)
    for path, key in KEYS.items():
        if reason := getattr(key, field):
            section, _, name = path.rpartition(".")
            names[section, reason].append(f"`{name}`")
    rows = [(s and f"`{s}`", ", ".join(keys), reason) for (s, reason), keys in names.items()]
    return _table(title, ["Under", "Keys", "Why"], sorted(rows))


def _other_names() -> str:
    rows = [(f"`{old}`", f"`{new}`") for old, new in ALIASES.items() if ".stage3_" not in new]
    rows += [(f"`{old}`: true", f"`{new}`: {_default(v)}") for old, (new, v) in OLD_FLAGS.items()]
    rows += [("a `stage3_` key without that prefix, or with `fp16` for `16bit`", "that key")]
    return _table("Other names", ["Name", "Stands for"], rows)


def page() -> str:
    idle = _by_reason("Keys without effect", "no_effect")
    refused = (
        _by_reason("Refused keys", "refused")
        + "\nA refused key is accepted if its value turns the feature off.\n"
    )
    return "\n".join([_HEAD, *_honoured(), idle, refused, _other_names()])


if __name__ == "__main__":
    Path(os.environ["BUILD_WORKSPACE_DIRECTORY"], "docs/config.md").write_text(page())
