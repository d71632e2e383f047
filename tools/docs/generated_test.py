"""The generated parts of the manual follow their sources."""

from pathlib import Path

from chart import chart
from config_page import page


def test_the_config_page_is_current():
    assert Path("docs/config.md").read_text() == page(), "run //tools/docs:config_page"


def test_the_chart_is_current():
    expected = chart(Path("docs/performance.md").read_text())
    assert Path("docs/speed.svg").read_text() == expected, "run //tools/docs:chart"
