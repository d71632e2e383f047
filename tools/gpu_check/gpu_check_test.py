"""The command itself works, as far as that can be seen without a GPU."""

import collections
import json
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from rows import Row, figure, suite, verdict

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
    sections = collections.Counter(re.match(r"[\w-]+", name)[0] for name in passed)
    assert sections.pop("users") >= 13  # One more with Triton.
    assert sections == {"conformance": 6, "parity": 2, "train-1b": 1, "train-8b": 1} | {
        "offload-host": 2,
        "offload-7b": 1,
        "offload-nvme": 2,
    }
    assert sum(row["outcome"] == "note" for row in rows) == 5 + 2 * 11 + 1 + 7
    assert "speed of stage 3 (forced) over the fastest FSDP2's | note |" in result.stdout
    assert result.stdout.splitlines()[-1].startswith("PASSED: ")


def test_each_part_fits_in_ten_minutes_and_groups_select_their_parts(tmp_path):
    def listed(*arguments):
        lines = gpu_check(tmp_path, "--list", *arguments).stdout.splitlines()
        return {line.split()[0]: int(line.split()[1]) for line in lines}

    parts = listed()
    assert next(iter(parts)) == "users" and max(parts.values()) < 600
    groups = ["users", "conformance", "parity", "sanitizer", "update", "train", "offload"]
    assert listed("--only", *groups) == parts
    assert listed("--quick") == {"users": 120}


def test_what_is_cut_short_is_saved_as_not_run(tmp_path):
    def saved():
        rows = json.loads((tmp_path / "table.json").read_text())["rows"]
        return [(row["name"], row["outcome"]) for row in rows]

    parts = ["--only", "sanitizer", "train-1b", "update"]
    command = [sys.executable, ARCHIVE, "--rehearse", "--json", tmp_path / "table.json", *parts]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    expected = [("compute-sanitizer", "skip"), ("train-1b", "not run"), ("update", "not run")]
    with subprocess.Popen([*command, "--logs", tmp_path], **pipes) as process:
        assert "== train-1b\n" in process.stderr
        assert saved() == expected
        process.send_signal(signal.SIGTERM)
        output = process.communicate(timeout=120)[0]
    assert process.returncode == 1 and saved() == expected
    assert "INCOMPLETE: 0 passed, 0 failed, 2 not run" in output


@pytest.mark.parametrize("outcome", ["FAIL", "not run"])
def test_one_bad_row_decides_the_verdict(outcome):
    rows = [Row("", good, "") for good in ("pass", "note", "skip")]
    assert verdict(rows)[0] and not verdict([*rows, Row("", outcome, "")])[0]
    assert not verdict(rows[-1:])[0]


@pytest.mark.parametrize(
    ("code", "cases", "outcome"),
    [
        (0, "<testcase/>", "pass"),
        (0, "", "FAIL"),
        (0, "<testcase/><testcase><skipped/></testcase>", "FAIL"),
        (1, "<testcase/><testcase><failure/></testcase>", "FAIL"),
        (99, "<testcase/>", "FAIL"),
        (None, "<testcase/>", "not run"),
        (None, "<testcase", "not run"),
        (None, "<testcase/><testcase><failure/></testcase>", "FAIL"),
        (0, "<testcase", "FAIL"),
    ],
)
def test_a_suite_passes_only_if_all_of_it_ran_and_passed(tmp_path, code, cases, outcome):
    cases = cases.replace("<testcase", "<testcase name='a'")
    (tmp_path / "report").write_text(f"<testsuite>{cases}</testsuite>")
    assert suite("a suite", code, tmp_path / "report").outcome == outcome


def test_a_python_suite_may_skip_cases_and_says_why(tmp_path):
    skipped = "<testcase name='a'><skipped message='it asks the simulator'/></testcase>"
    for cases, outcome in ((skipped, "FAIL"), (skipped + "<testcase name='b'/>", "pass")):
        (tmp_path / "report").write_text(f"<testsuite>{cases}</testsuite>")
        row = suite("a suite", 0, tmp_path / "report", may_skip=True)
        assert row.outcome == outcome and "1 skipped (it asks the simulator)" in row.result


def test_a_figure_below_its_target_fails():
    outcomes = [figure("", value, 0.85, "").outcome for value in (0.85, 0.849, float("nan"))]
    assert outcomes == ["pass", "FAIL", "FAIL"]


BENCHMARK = """
import os, bench_train, child, rounds, trainers
def fails(model): raise MemoryError("too large")
def dies(model): os._exit(1)
child.REHEARSAL = False  # So the targets hold.
slower = {name: [trainers.Run(s, [2.0, 1.0], 0)] for name, s in
          {"FSDP2": 3, "FSDP2 with bf16 sums": 2, "stage 3": 1.9, "stage 3 (forced)": 2.1}.items()}
child.report(*bench_train._rows("slower", slower))
child.REHEARSAL = True
systems = {"fails": fails, "dies": dies, "works": bench_train.OURS["stage 0"]}
assert list(rounds.measure("broken", systems, trainers.TINY, (1, 1))) == ["works"]
"""


def test_a_benchmark_judges_forced_collectives_and_goes_on_after_a_failure(tmp_path):
    zipfile.ZipFile(ARCHIVE).extractall(tmp_path)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    variables = {"PYTHONPATH": "site", "SHARDLINE_TEST_GPU": "simulated"}
    variables |= {"SHARDLINE_CHECK_RESULT": "rows", "SHARDLINE_CHECK_DEADLINE": "1e9"}
    command = [sys.executable, "-c", BENCHMARK]
    subprocess.run(command, cwd=tmp_path, env=variables, timeout=300, check=True)
    rows = [Row(**json.loads(line)) for line in (tmp_path / "rows").read_text().splitlines()]
    assert [row.outcome for row in rows] == ["note", "note", "pass", "FAIL", "pass", "FAIL", "FAIL"]
    assert rows[-2].details.endswith("MemoryError: too large")
