"""The result of a check, in a form that can be pasted into a bug report."""

import dataclasses
import os
import re
from collections.abc import Iterable
from typing import Any, Literal

from shardline._native import name_ranks

# "skip" is for what cannot run on this machine, and "not run" for what could have.
Outcome = Literal["pass", "FAIL", "skip", "not run"]

_MOST_VARIANTS = 3
_MOST_LINES, _MOST_COLUMNS = 16, 400


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    outcome: Outcome
    result: str
    # The last lines of the errors.
    details: str = ""
    seconds: float = 0.0

    def line(self) -> str:
        return f"{self.outcome:<9}{self.name:<15}{self.seconds:3.0f} s  {self.result}"


@dataclasses.dataclass
class Report:
    on_gpus: bool
    machine: dict[str, str]
    rows: list[Row] = dataclasses.field(default_factory=list)

    def _names(self, outcome: Outcome) -> str:
        return ", ".join(row.name for row in self.rows if row.outcome == outcome)

    def passed(self) -> bool:
        return not self._names("FAIL") and not self._names("not run")

    def verdict(self) -> str:
        if failed := self._names("FAIL"):
            return f"FAILED: {failed}."
        if missed := self._names("not run"):
            return f"INCOMPLETE: {missed} did not run. If the time ran out, raise --timeout."
        where = "the GPUs." if self.on_gpus else "the CPU's copying path. No GPU was checked."
        skipped = self._names("skip")
        return f"PASSED on {where}" + (f" Skipped: {skipped}." if skipped else "")

    def facts(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"passed": self.passed(), "verdict": self.verdict()}

    def text(self) -> str:
        parts = [
            "\n".join(f"{name:<11}{value}" for name, value in self.machine.items()),
            "\n".join(row.line() for row in self.rows),
            *(f"--- {row.name}\n{row.details}" for row in self.rows if row.details),
            self.verdict(),
        ]
        return "\n\n".join(parts)


def by_ranks(texts: Iterable[tuple[int, str]], separator: str) -> str:
    """Each of the first few different texts, after the ranks that have it."""
    ranks: dict[str, list[int]] = {}
    for rank, text in texts:
        ranks.setdefault(text, []).append(rank)
    parts = [f"{name_ranks(sorted(ranks[text]))}: {text}" for text in list(ranks)[:_MOST_VARIANTS]]
    if len(ranks) > _MOST_VARIANTS:
        parts.append(f"and {len(ranks) - _MOST_VARIANTS} more")
    return separator.join(parts)


def shorten(text: str) -> str:
    """Without the user's home directory, long paths and the middle of a long message."""
    text = re.sub(r'[^\s"]*/(site|dist)-packages/', "", text)
    if len(home := os.path.expanduser("~")) > 1:
        text = text.replace(f"{home}/", "~/")
    lines = [line[:_MOST_COLUMNS] for line in text.rstrip().splitlines()]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = ["..."]
    return "\n".join(lines)
