"""Reads the JUnit files that googletest and pytest write."""

from typing import Literal
from xml.etree import ElementTree


def outcome(case: ElementTree.Element) -> Literal["passed", "failed", "skipped"]:
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    ran = case.find("skipped") is None and case.get("status") != "notrun"
    return "passed" if ran else "skipped"
