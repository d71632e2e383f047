"""Counts the test cases behind Bazel's build event files, one file for each phase of CI.

Usage: count_results.py DIRECTORY [FAILED_PHASE...]
"""

import collections
import itertools
import json
import sys
import textwrap
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import junit


def _cases(events: Path) -> Iterator[ElementTree.Element]:
    for line in events.read_text().splitlines() if events.exists() else ():
        for output in json.loads(line).get("testResult", {}).get("testActionOutput", ()):
            if output["name"] == "test.xml":
                path = urllib.parse.unquote(output["uri"].removeprefix("file://"))
                yield from ElementTree.parse(path).iter("testcase")


def count_phase(events: Path, phase_failed: bool) -> collections.Counter[str]:
    """A phase that failed with no failing case, as a linter or a build can, counts as one."""
    counts: collections.Counter[str] = collections.Counter(map(junit.outcome, _cases(events)))
    counts["failed"] = max(counts["failed"], int(phase_failed))
    return counts


def skip_reasons(directory: Path) -> collections.Counter[str]:
    """googletest puts the place in the source on a line before the reason."""
    skips = (case.find("skipped") for events in directory.iterdir() for case in _cases(events))
    messages = (skip.get("message", "") for skip in skips if skip is not None)
    return collections.Counter(message.strip().rpartition("\n")[2] for message in messages)


def failures(events: Path) -> Iterator[str]:
    """Each failed case with the start of its message, for a reader who has only the log's end."""
    for case in _cases(events):
        if junit.outcome(case) == "failed":
            message = case.findtext("failure") or case.findtext("error") or ""
            yield f"{case.get('classname')}.{case.get('name')}: {message[:1000].strip()}"


def main() -> int:
    directory, failed = Path(sys.argv[1]), set(sys.argv[2:])
    total: collections.Counter[str] = collections.Counter()
    for phase in sorted({path.name for path in directory.iterdir()} | failed):
        counts = count_phase(directory / phase, phase in failed)
        print(f"{phase}: {'FAILED' if counts['failed'] else 'ok'} ({counts.total()} cases)")
        for failure in itertools.islice(failures(directory / phase), 5):
            print(textwrap.indent(failure, "    "))
        total += counts
    for reason, count in sorted(skip_reasons(directory).items()):
        print(f"skipped {count}: {reason}")
    print(f"{total['passed']} passed, {total['failed']} failed")
    return 1 if total["failed"] or not total["passed"] else 0


if __name__ == "__main__":
    sys.exit(main())
