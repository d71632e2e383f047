"""Runs pytest as a Bazel test: results go to Bazel's XML file, and `--test_filter` is `-k`.

Each file has a pytest process of its own, so that no file sees what another has imported or
patched. The processes start in the order of the arguments, several at once. They are forked from
this one, which first imports the modules that SHARDLINE_TEST_PRELOAD names: importing torch takes
longer than many a file's tests.
"""

import gc
import importlib
import os
import signal
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

# A file's ranks often wait, for each other or for a deadline, so one file cannot keep a core busy.
FILES_PER_CORE = 2


def _run_pytest(file: str, directory: Path, flags: list[str]) -> int:
    os.environ["HOME"] = str(directory)
    flags = ["-ra", "-p", "no:cacheprovider", "--import-mode=importlib", "--rootdir=.", *flags]
    flags += [f"--basetemp={directory}/pytest", f"--junitxml={directory}/report.xml"]
    return pytest.main([*flags, f"--override-ini=junit_suite_name={file}", file])


def _suite(file: str, directory: Path, code: int) -> ElementTree.Element:
    """The results of a process that has ended. A failure outside any case becomes a case."""
    try:
        suite = ElementTree.parse(directory / "report.xml").getroot()[0]
    except (OSError, ElementTree.ParseError):
        suite = ElementTree.Element("testsuite", name=file)
    if code != 0 and suite.find("*/failure") is None and suite.find("*/error") is None:
        case = ElementTree.SubElement(suite, "testcase", name=file)
        ElementTree.SubElement(case, "error", message=f"pytest ended with code {code}")
    return suite


def _print_log(directory: Path) -> None:
    if (log := directory / "log").exists():
        print(log.read_text(errors="replace"), flush=True)


def main() -> int:
    scratch = Path(os.environ["TEST_TMPDIR"])
    os.environ["HOME"] = str(scratch)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    files = [argument for argument in sys.argv[1:] if argument.endswith(".py")]
    flags = [argument for argument in sys.argv[1:] if argument not in files]
    if only := os.environ.get("TESTBRIDGE_TEST_ONLY"):
        flags += ["-k", only]

    gc.disable()
    for module in os.environ.get("SHARDLINE_TEST_PRELOAD", "").split():
        importlib.import_module(module)
    gc.freeze()  # A collection in a child would write to, and so copy, every page of objects.
    gc.enable()

    waiting = list(enumerate(files))
    running: dict[int, tuple[str, Path]] = {}
    report, failed = ElementTree.Element("testsuites"), []

    def on_timeout(*_: object) -> None:
        for file, directory in running.values():
            _print_log(directory)
            print(f"{file} has not ended", flush=True)
        os._exit(1)

    signal.signal(signal.SIGTERM, on_timeout)
    while waiting or running:
        if waiting and len(running) < FILES_PER_CORE * len(os.sched_getaffinity(0)):
            number, file = waiting.pop(0)
            (directory := scratch / str(number)).mkdir()
            if (pid := os.fork()) == 0:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                if len(files) > 1:
                    with (directory / "log").open("w") as log:
                        os.dup2(log.fileno(), 1)
                        os.dup2(log.fileno(), 2)
                return _run_pytest(file, directory, flags)
            running[pid] = file, directory
            continue
        pid, status, usage = os.wait4(-1, 0)
        file, directory = running.pop(pid)
        code, seconds = os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime
        if only and code == pytest.ExitCode.NO_TESTS_COLLECTED:
            continue
        _print_log(directory)
        print(f"{file} ended with code {code}, after {seconds:.0f} CPU seconds\n", flush=True)
        report.append(_suite(file, directory, code))
        report[-1].set("cpu_seconds", f"{seconds:.1f}")
        if code != 0:
            failed.append(file)

    ElementTree.ElementTree(report).write(os.environ["XML_OUTPUT_FILE"], encoding="utf-8")
    if failed or len(report) == 0:
        print(f"FAILED: {', '.join(failed) or 'no test matches the filter'}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
