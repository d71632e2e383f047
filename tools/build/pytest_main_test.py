"""No failure of a file gets lost on its way to Bazel."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

MAIN = Path("tools/build/pytest_main.py").absolute()
PASSES = "def test_good(): assert 1 + 1 == 2"


def run(directory, *sources, **variables):
    """The exit code, and whether each case passed."""
    files = [f"file{number}_test.py" for number in range(len(sources))]
    for file, source in zip(files, sources, strict=True):
        (directory / file).write_text(source)
    variables |= {"TEST_TMPDIR": directory, "XML_OUTPUT_FILE": directory / "all.xml"}
    command = [sys.executable, MAIN, *files]
    code = subprocess.call(command, cwd=directory, env=variables, timeout=120)
    cases = ElementTree.parse(directory / "all.xml").iter("testcase")
    return code, sorted(len(case) == 0 for case in cases)


@pytest.mark.parametrize(
    ("source", "passed"),
    [
        ("def test_bad(): assert 1 + 1 == 3", [False, True]),
        ("import absent", [False, True]),
        ("def not_a_test(): pass", [False, True]),
        ("import os\ndef test_dies(): os.kill(os.getpid(), 9)", [False, True]),
        (f"import atexit, os\natexit.register(os._exit, 7)\n{PASSES}", [False, True, True]),
    ],
    ids=["failure", "import", "empty", "death", "exit"],
)
def test_one_bad_file_fails_the_target(tmp_path, source, passed):
    assert run(tmp_path, source, PASSES) == (1, passed)


def test_files_share_what_is_preloaded_and_nothing_else(tmp_path):
    source = "import sys\ndef test_it(): assert sys.modules.pop('colorsys')"
    assert run(tmp_path, *[source] * 5, SHARDLINE_TEST_PRELOAD="colorsys") == (0, [True] * 5)


@pytest.mark.parametrize(("only", "expected"), [("good", (0, [True])), ("absent", (1, []))])
def test_a_filter_must_match_in_some_file(tmp_path, only, expected):
    assert run(tmp_path, PASSES, "def test_bad(): assert 0", TESTBRIDGE_TEST_ONLY=only) == expected
