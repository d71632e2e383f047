"""The reference page follows the schema."""

from pathlib import Path

from config_page import page


def test_the_page_is_current():
    assert Path("docs/config.md").read_text() == page(), "run //tools/docs:config_page"
