"""Writes Markdown tables, and replaces them in a page."""

import re
import statistics
from collections.abc import Iterable, Sequence

_TABLE = re.compile(r"(^\|.*\n)+", re.MULTILINE)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    first, *rest = (f"| {' | '.join(map(str, cells))} |" for cells in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def spread(values: Sequence[float], style: str = ".2f") -> str:
    """The median and the range."""
    return f"{statistics.median(values):{style}} ({min(values):{style}}-{max(values):{style}})"


def _find(page: str, heading: str) -> re.Match[str]:
    section = re.search(rf"^#+ {re.escape(heading)}\n((?!#).*\n)*", page, re.MULTILINE)
    if not section or not (found := _TABLE.search(page, section.start(), section.end())):
        raise ValueError(f"the page has no table under the heading '{heading}'")
    return found


def replace(page: str, heading: str, new: str) -> str:
    """Replaces the first table under a heading."""
    found = _find(page, heading)
    return f"{page[: found.start()]}{new}\n{page[found.end() :]}"
