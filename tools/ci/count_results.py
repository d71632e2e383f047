"""Counts the test cases behind Bazel's build event files, one file for each phase of CI.

Usage: count_results.py DIRECTORY [FAILED_PHASE...]
"""

import collections
import json
import sys
import urllib.parse
from pathlib import Path
from xml.etree import ElementTree


def _outcome(case: ElementTree.Element) -> str:
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    return "passed" if case.find("skipped") is None else "skipped"


def count_phase(events: Path, phase_failed: bool) -> collections.Counter[str]:
    """A phase that failed with no failing case, as a linter or a build can, counts as one."""
    counts: collections.Counter[str] = collections.Counter()
    for line in events.read_text().splitlines() if events.exists() else ():
        for output in json.loads(line).get("testResult", {}).get("testActionOutput", ()):
            if output["name"] == "test.xml":
                path = urllib.parse.unquote(output["uri"].removeprefix("file://"))
                counts.update(map(_outcome, ElementTree.parse(path).iter("testcase")))
    counts["failed"] = max(counts["failed"], int(phase_failed))
    return counts


def main() -> int:
    directory, failed = Path(sys.argv[1]), set(sys.argv[2:])
    total: collections.Counter[str] = collections.Counter()
    for phase in sorted({path.name for path in directory.iterdir()} | failed):
        counts = count_phase(directory / phase, phase in failed)
        print(f"{phase}: {'FAILED' if counts['failed'] else 'ok'} ({counts.total()} cases)")
        total += counts
    skipped = f", {total['skipped']} skipped" if total["skipped"] else ""
    print(f"{total['passed']} passed, {total['failed']} failed{skipped}")
    return 1 if total["failed"] or not total["passed"] else 0


if __name__ == "__main__":
    sys.exit(main())
