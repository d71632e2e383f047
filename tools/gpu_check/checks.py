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
        return ["--gtest_filter=*/Simulated:*/Simulated2:*/SimulatedStage3*:-*DISABLED*:*Stalled*"]
    return ["--gtest_filter=*/Gpu*", "--gtest_also_run_disabled_tests"]


def conformance(bundle: Bundle) -> Iterator[Row]:
    for program in sorted((bundle.root / "bin").iterdir()):
        name = f"conformance-{program.name}"
        code = bundle.native(name, program, *_cases(bundle))
        yield suite(f"conformance: {program.name}", code, bundle.result(name))


def parity(bundle: Bundle) -> Iterator[Row]:
    def run(path: Path) -> Row:
        title, name = f"parity: {path.stem}", f"parity-{path.stem}"
        if "from transformers" in path.read_text() and not importlib.util.find_spec("transformers"):
            return Row(title, "skip", "transformers is not installed")
        flags = ["-ra", "-p", "no:cacheprovider", f"--junitxml={bundle.result(name)}"]
        code = bundle.python(name, "-m", "pytest", *flags, path)
        return suite(title, code, bundle.result(name), may_skip=bundle.rehearsal)

    paths = sorted(bundle.root.glob(f"tests/{'gpu' if bundle.rehearsal else '*'}_test.py"))
    # Most of a case's time goes into starting CUDA and NCCL on up to three ranks.
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0)) // 3 + 1) as pool:
        yield from pool.map(run, paths)


def sanitizer(bundle: Bundle) -> Iterator[Row]:
    if bundle.rehearsal:
        yield Row("compute-sanitizer", "skip", "it needs a GPU")
        return
    if not (program := shutil.which("compute-sanitizer")):
        yield Row("compute-sanitizer", "FAIL", "it is not on the PATH")
        return
    for tool in ("memcheck", "racecheck", "synccheck", "initcheck"):
        name = f"sanitizer-{tool}"
        flags = ["--tool", tool, "--error-exitcode", "99"]
        tests = [bundle.root / "bin/kernels_test", "--gtest_filter=*/Gpu:-*DISABLED*"]
        code = bundle.native(name, program, *map(str, [*flags, *tests]))
        yield suite(f"compute-sanitizer: {tool}", code, bundle.result(name))


def _benchmark(name: str) -> Callable[[Bundle], Iterator[Row]]:
    def run(bundle: Bundle) -> Iterator[Row]:
        code = bundle.python(name, f"bench_{name}.py")
        if code == 0:
            yield from (Row(**row) for row in json.loads(bundle.result(name).read_text()))
        else:
            yield Row(name, "FAIL", "timed out" if code is None else f"ended with code {code}")

    return run


ALL: dict[str, Callable[[Bundle], Iterator[Row]]] = {
    "conformance": conformance,
    "parity": parity,
    "sanitizer": sanitizer,
    "update": _benchmark("update"),
    "train": _benchmark("train"),
}
