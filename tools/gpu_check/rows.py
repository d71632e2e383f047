"""The rows of gpu_check's table."""

import collections
import dataclasses
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

import junit

# "skip" is for what cannot run on this machine, and "not run" for what had too little time.
Outcome = Literal["pass", "FAIL", "note", "skip", "not run"]


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    outcome: Outcome
    result: str
    # The last lines of an error.
    details: str = ""


def table(rows: list[Row]) -> str:
    """In Markdown, with the errors below it."""
    lines = ["| Check | Outcome | Result |", "|---|---|---|"]
    lines += [f"| {row.name} | {row.outcome} | {row.result} |" for row in rows]
    lines += [f"\n{row.name}:\n```\n{row.details}\n```" for row in rows if row.details]
    return "\n".join(lines)


def verdict(rows: list[Row]) -> tuple[bool, str]:
    """Whether all has passed, and a sentence that says so."""
    counts = collections.Counter(row.outcome for row in rows)
    good = not counts["FAIL"] and not counts["not run"] and counts["skip"] < len(rows)
    word = "PASSED" if good else "FAILED" if counts["FAIL"] else "INCOMPLETE"
    return good, (
        f"{word}: {counts['pass']} passed, {counts['FAIL']} failed, "
        f"{counts['not run']} not run, {counts['skip']} skipped."
    )


def figure(name: str, value: float, least: float | None, detail: str) -> Row:
    """A ratio, which is only reported if there is no `least`."""
    if least is None:
        return Row(name, "note", f"{value:.3f} ({detail})")
    return Row(
        name, "pass" if value >= least else "FAIL", f"{value:.3f}, needs {least:g} ({detail})"
    )


def suite(name: str, code: int | None, report: Path, may_skip: bool = False) -> Row:
    """From a test program's exit code, which is None if its time ran out, and its JUnit file."""
    try:
        # The case that pytest was interrupted in has no name.
        cases = [case for case in ElementTree.parse(report).iter("testcase") if case.get("name")]
    except (OSError, ElementTree.ParseError):
        if code is None:
            return Row(name, "not run", "the time ran out")
        return Row(name, "FAIL", f"ended with code {code} and no report")
    failed = [case for case in cases if junit.outcome(case) == "failed"]
    skipped = sum(junit.outcome(case) == "skipped" for case in cases)
    reasons = {skip.get("message", "") for case in cases for skip in case.iter("skipped")} - {""}
    passed = len(cases) - len(failed) - skipped
    result = f"{passed} passed, {len(failed)} failed" + f", {skipped} skipped" * bool(skipped)
    if may_skip and reasons:
        result += f" ({'; '.join(sorted(reasons))})"
    if code is None:
        result += " until the time ran out"
    if failed:
        error = "".join(failed[0].itertext())
        return Row(name, "FAIL", f"{result}, first {failed[0].get('name')}", last_lines(error))
    if code is None:
        return Row(name, "not run", result)
    if code != 0:
        result += f", exit code {code}"
    good = code == 0 and passed > 0 and (may_skip or not skipped)
    return Row(name, "pass" if good else "FAIL", result)


def last_lines(text: str) -> str:
    return "\n".join([line[:300] for line in text.splitlines() if line.strip()][-8:])
