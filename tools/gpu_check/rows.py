"""The rows of gpu_check's table."""

import dataclasses
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

import junit

Outcome = Literal["pass", "FAIL", "note", "skip"]


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    outcome: Outcome
    result: str


def table(rows: list[Row]) -> str:
    lines = ["| Check | Outcome | Result |", "|---|---|---|"]
    return "\n".join(lines + [f"| {row.name} | {row.outcome} | {row.result} |" for row in rows])


def figure(name: str, value: float, least: float | None, detail: str) -> Row:
    """A ratio, which is only reported if there is no `least`."""
    if least is None:
        return Row(name, "note", f"{value:.3f} ({detail})")
    return Row(
        name, "pass" if value >= least else "FAIL", f"{value:.3f}, needs {least:g} ({detail})"
    )


def suite(name: str, code: int | None, report: Path, may_skip: bool = False) -> Row:
    """From a test program's exit code, which is None after a timeout, and its JUnit file."""
    if code is None:
        return Row(name, "FAIL", "timed out")
    try:
        cases = list(ElementTree.parse(report).iter("testcase"))
    except (OSError, ElementTree.ParseError):
        return Row(name, "FAIL", f"ended with code {code} and no report")
    failed = [case for case in cases if junit.outcome(case) == "failed"]
    skipped = sum(junit.outcome(case) == "skipped" for case in cases)
    passed = len(cases) - len(failed) - skipped
    result = f"{passed} passed, {len(failed)} failed" + f", {skipped} skipped" * bool(skipped)
    if failed:
        result += f", first {failed[0].get('name')}"
    elif code != 0:
        result += f", exit code {code}"
    good = code == 0 and passed > 0 and not failed and (may_skip or not skipped)
    return Row(name, "pass" if good else "FAIL", result)
