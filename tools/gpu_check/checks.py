"""What gpu_check runs. A new check is a function here, or a file in the bundle's tests."""

import concurrent.futures
import importlib.util
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from bundle import Bundle
from rows import Row, suite


def _cases(bundle: Bundle) -> list[str]:
    if bundle.rehearsal:
        return [
            "--gtest_filter=*/Simulated:*/Simulated2:*/SimulatedStage3*:*/SimulatedRanks1*:-*DISABLED*:*Stalled*"
        ]
    return ["--gtest_filter=*/Gpu*", "--gtest_also_run_disabled_tests"]


def _suite(bundle: Bundle, title: str, name: str, code: int | None, may_skip: bool = False) -> Row:
    row = suite(title, code, bundle.result(name), may_skip)
    return row if row.outcome == "pass" else _failure(bundle, title, name, row.result)


def _failure(bundle: Bundle, title: str, name: str, what: str) -> Row:
    return Row(title, "FAIL", f"{what}; see {bundle.log(name).name}")


def conformance(bundle: Bundle) -> Iterator[Row]:
    for program in sorted((bundle.root / "bin").iterdir()):
        name = f"conformance-{program.name}"
        code = bundle.native(name, program, *_cases(bundle))
        yield _suite(bundle, f"conformance: {program.name}", name, code)


def parity(bundle: Bundle) -> Iterator[Row]:
    pytest = ["-m", "pytest", "-ra", "-p", "no:cacheprovider"]

    def run(path: Path) -> Row:
        name = f"parity-{path.stem}"
        code = bundle.python(name, *pytest, f"--junitxml={bundle.result(name)}", path)
        return _suite(bundle, f"parity: {path.stem}", name, code, may_skip=bundle.rehearsal)

    paths = []
    for path in sorted(bundle.root.glob("tests/*_test.py")):
        if "from transformers" in path.read_text() and not importlib.util.find_spec("transformers"):
            yield Row(f"parity: {path.stem}", "skip", "transformers is not installed")
        else:
            paths.append(path)
    if bundle.rehearsal:
        title, name = "parity: all suites", "parity-load"
        if bundle.python(name, *pytest, "--collect-only", *paths) == 0:
            yield Row(title, "note", f"{len(paths)} load; a rehearsal runs only gpu_test")
        else:
            yield _failure(bundle, title, name, "they do not load")
        paths = [bundle.root / "tests/gpu_test.py"]
    # Most of a case's time goes into starting CUDA and NCCL on up to three ranks.
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0)) // 3 + 1) as pool:
        yield from pool.map(run, paths)


def sanitizer(bundle: Bundle) -> Iterator[Row]:
    if bundle.rehearsal:
        yield Row("compute-sanitizer", "skip", "it needs a GPU")
        return
    if not (program := shutil.which("compute-sanitizer")):
        yield Row("compute-sanitizer", "FAIL", "it is not on the PATH; the CUDA toolkit has it")
        return
    for tool in ("memcheck", "racecheck", "synccheck", "initcheck"):
        name = f"sanitizer-{tool}"
        flags = ["--tool", tool, "--error-exitcode", "99"]
        tests = [bundle.root / "bin/kernels_test", "--gtest_filter=*/Gpu:-*DISABLED*"]
        code = bundle.native(name, program, *map(str, [*flags, *tests]))
        yield _suite(bundle, f"compute-sanitizer: {tool}", name, code)


def _benchmark(name: str) -> Callable[[Bundle], Iterator[Row]]:
    def run(bundle: Bundle) -> Iterator[Row]:
        code = bundle.python(name, f"bench_{name}.py")
        if code == 0:
            yield from (Row(**row) for row in json.loads(bundle.result(name).read_text()))
        else:
            what = "timed out" if code is None else f"ended with code {code}"
            yield _failure(bundle, name, name, what)

    return run


ALL: dict[str, Callable[[Bundle], Iterator[Row]]] = {
    "conformance": conformance,
    "parity": parity,
    "sanitizer": sanitizer,
    "update": _benchmark("update"),
    "train": _benchmark("train"),
    "offload": _benchmark("offload"),
}
