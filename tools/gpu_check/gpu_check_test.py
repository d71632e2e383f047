"""The command itself works, as far as that can be seen without a GPU."""

import collections
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from rows import figure, suite

ARCHIVE = Path("tools/gpu_check/gpu_check.pyz")


def gpu_check(directory, *arguments):
    shutil.copy(ARCHIVE, directory)
    return subprocess.run(
        [sys.executable, ARCHIVE.name, "--logs", "logs", *arguments],
        cwd=directory,
        env={"PATH": "", "HOME": str(directory), "TMPDIR": str(directory)},
        capture_output=True,
        text=True,
        timeout=800,
        check=False,
    )


def test_it_fits_through_a_small_upload():
    assert ARCHIVE.stat().st_size < 40 << 20


def test_its_pytest_and_hjson_need_no_installed_package(tmp_path):
    zipfile.ZipFile(ARCHIVE).extractall(tmp_path)
    source = "import hjson\ndef test_sum(): assert 1 + hjson.loads('{a: 1}')['a'] == 2"
    (tmp_path / "a_test.py").write_text(source)
    command = [sys.executable, "-S", "-m", "pytest", "--junitxml=report", "a_test.py"]
    code = subprocess.call(command, cwd=tmp_path, env={"PYTHONPATH": "site"}, timeout=120)
    assert suite("", code, tmp_path / "report").result == "1 passed, 0 failed"


def test_a_path_that_cannot_be_written_is_refused_at_once(tmp_path):
    result = gpu_check(tmp_path, "--rehearse", "--json", ".")
    assert (result.returncode, result.stdout) == (2, "")
    assert "--json: " in result.stderr


def test_without_a_gpu_it_says_what_is_missing(tmp_path):
    result = gpu_check(tmp_path)
    assert result.returncode == 2
    assert "the checks need a GPU, but" in result.stderr
    assert "built without CUDA" in result.stderr


def test_rehearsal_runs_every_part(tmp_path):
    result = gpu_check(tmp_path, "--rehearse", "--json", "table.json")
    logs = "".join(f"\n{log.name}: {log.read_text()[-2000:]}" for log in tmp_path.glob("logs/*"))
    assert result.returncode == 0, result.stdout + result.stderr + logs
    rows = json.loads((tmp_path / "table.json").read_text())["rows"]
    passed = [row["name"] for row in rows if row["outcome"] == "pass"]
    sections = collections.Counter(name.partition(":")[0] for name in passed)
    assert sections == {"conformance": 6, "parity": 1, "train": 1, "offload": 4}
    assert sum(row["outcome"] == "note" for row in rows) == 1 + 3 + 10 + 1
    assert "| train: speed of stage 3 (forced) over the faster FSDP2's | note |" in result.stdout


@pytest.mark.parametrize(
    ("code", "cases", "outcome"),
    [
        (0, "<testcase/>", "pass"),
        (0, "", "FAIL"),
        (0, "<testcase/><testcase><skipped/></testcase>", "FAIL"),
        (1, "<testcase/><testcase><failure/></testcase>", "FAIL"),
        (99, "<testcase/>", "FAIL"),
        (None, "<testcase/>", "FAIL"),
        (0, "<testcase", "FAIL"),
    ],
)
def test_a_suite_passes_only_if_all_of_it_ran_and_passed(tmp_path, code, cases, outcome):
    (tmp_path / "report").write_text(f"<testsuite>{cases}</testsuite>")
    assert suite("a suite", code, tmp_path / "report").outcome == outcome


def test_a_figure_below_its_target_fails():
    outcomes = [figure("", value, 0.85, "").outcome for value in (0.85, 0.849, float("nan"))]
    assert outcomes == ["pass", "FAIL", "FAIL"]
