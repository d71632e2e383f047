"""What gpu_check runs. A new check is a part here, or a file in the bundle's tests."""

import concurrent.futures
import dataclasses
import functools
import importlib.util
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from bundle import Bundle
from rows import Row, last_lines, suite

Emit = Callable[[Row], None]
_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Part:
    name: str
    seconds: float
    summary: str
    run: Callable[[Bundle, Emit], None]


def _side_by_side(run: Callable[[_T], Row], items: Iterable[_T], emit: Emit, cores: int) -> None:
    """`cores` is what one needs. Most of a case's time goes into starting CUDA and NCCL."""
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0)) // cores + 1) as pool:
        for future in concurrent.futures.as_completed([pool.submit(run, item) for item in items]):
            emit(future.result())


def _with_log(bundle: Bundle, name: str, row: Row) -> Row:
    output = bundle.log(name).read_text(errors="replace")
    if row.outcome == "pass" or not output:
        return row
    result = f"{row.result}; see {bundle.log(name).name}"
    return Row(row.name, row.outcome, result, row.details or last_lines(output))


def _native_suite(bundle: Bundle, title: str, name: str, *command: str | Path) -> Row:
    code = bundle.native(name, *command)
    row = suite(title, code, bundle.result(name))
    # googletest leaves no report when it is interrupted.
    if code is None and "[  FAILED  ]" in bundle.log(name).read_text(errors="replace"):
        row = Row(title, "FAIL", "cases had failed when the time ran out")
    return _with_log(bundle, name, row)


def _conformance(bundle: Bundle, emit: Emit) -> None:
    cases = ["--gtest_filter=*/Gpu*", "--gtest_also_run_disabled_tests"]
    if bundle.rehearsal:
        cases = [
            "--gtest_filter=*/Simulated:*/Simulated2:*/SimulatedStage3*:*/SimulatedRanks1*:-*DISABLED*:*Stalled*"
        ]

    def run(program: Path) -> Row:
        title, name = f"conformance: {program.name}", f"conformance-{program.name}"
        return _native_suite(bundle, title, name, program, *cases)

    _side_by_side(run, sorted((bundle.root / "bin").iterdir()), emit, cores=4)


def _sanitizer(bundle: Bundle, emit: Emit) -> None:
    program = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    if bundle.rehearsal or not program:
        reason = "it needs a GPU" if bundle.rehearsal else "the CUDA toolkit is not on the PATH"
        emit(Row("compute-sanitizer", "skip", reason))
        return

    def run(tool: str) -> Row:
        command = [program, "--tool", tool, "--error-exitcode", "99"]
        command += [str(bundle.root / "bin/kernels_test"), "--gtest_filter=*/Gpu:-*DISABLED*"]
        return _native_suite(bundle, f"compute-sanitizer: {tool}", f"sanitizer-{tool}", *command)

    _side_by_side(run, ("memcheck", "racecheck", "synccheck", "initcheck"), emit, cores=4)


_OPTIONAL = ("accelerate", "peft", "safetensors", "transformers", "trl")

# A suite belongs to the first of these that matches its name.
_PARITY = {
    "core": "(gpu|cuda|engine|shard|failure|units|checkpoint|snapshot|arithmetic)_test",
    "meshes": "(mesh.*|hybrid|experts|pipeline|.*_parallel)_test",
    "codec": "(eight_bit|quantized_.*)_test",
    "optimizers": "optimizer.*|(lion|adafactor|muon)_test",
    "compile": ".*(compile|graph_ops|planner)_test",
    "backend": "backend.*",
    "rest": ".*",
}


def _missing_packages(path: Path) -> set[str]:
    """Of those that a file imports, itself or through the files beside it."""
    missing = set()
    for name in set(re.findall(r"^(?:from|import) (\w+)", path.read_text(), re.MULTILINE)):
        if (beside := path.with_name(f"{name}.py")).exists():
            missing |= _missing_packages(beside)
        elif name in _OPTIONAL and not importlib.util.find_spec(name):
            missing.add(name)
    return missing


def _parity(group: str, bundle: Bundle, emit: Emit) -> None:
    pytest = ["-m", "pytest", "-v", "-ra", "-p", "no:cacheprovider"]

    def run(path: Path) -> Row:
        title, name = f"parity: {path.stem}", f"parity-{path.stem}"
        code = bundle.python(name, *pytest, f"--junitxml={bundle.result(name)}", path)
        return _with_log(bundle, name, suite(title, code, bundle.result(name), may_skip=True))

    paths = []
    for path in sorted(bundle.root.glob("tests/*_test.py")):
        if group != next(key for key, names in _PARITY.items() if re.fullmatch(names, path.stem)):
            continue
        if missing := sorted(_missing_packages(path)):
            emit(Row(f"parity: {path.stem}", "skip", f"not installed: {', '.join(missing)}"))
        else:
            paths.append(path)
    if bundle.rehearsal:
        emit(Row(f"parity-{group}", "note", f"{len(paths)} suites; a rehearsal runs only gpu_test"))
        paths = [path for path in paths if path.stem == "gpu_test"]
    if bundle.rehearsal and group == "rest":
        title, name = "parity: all suites load", "parity-load"
        code = bundle.python(name, *pytest, "--collect-only", "tests")
        emit(Row(title, "pass", "") if code == 0 else _unfinished(bundle, title, name, code))
    _side_by_side(run, paths, emit, cores=3)


def _unfinished(bundle: Bundle, title: str, name: str, code: int | None) -> Row:
    if code is None:
        return _with_log(bundle, name, Row(title, "not run", "the time ran out"))
    return _with_log(bundle, name, Row(title, "FAIL", f"ended with code {code}"))


def _program(name: str, seconds: int, summary: str, *arguments: str) -> Part:
    """A part that is a Python program, which reports its own rows."""

    def run(bundle: Bundle, emit: Emit) -> None:
        shown = 0

        def show_new_rows() -> None:
            nonlocal shown
            lines = bundle.result(name).read_text().split("\n")[:-1]
            for line in lines[shown:]:
                emit(Row(**json.loads(line)))
            shown = len(lines)

        bundle.result(name).touch()
        code = bundle.python(name, *arguments, poll=show_new_rows)
        if code != 0 or not shown:
            emit(_unfinished(bundle, name, name, code))

    return Part(name, seconds, summary, run)


def _parity_part(group: str, seconds: int, summary: str) -> Part:
    run = functools.partial(_parity, group)
    return Part(f"parity-{group}", seconds, f"the Python suites {summary}", run)


QUICK = _program("users", 120, "what users do, in two minutes", "users.py", "quick")

# The most valuable come first.
PARTS = [
    _program("users", 360, "what users do, against plain PyTorch", "users.py", "all"),
    Part("conformance", 300, "the C++ suites", _conformance),
    _program("update", 90, "the update's bandwidth", "bench_update.py"),
    _program("train-1b", 240, "Llama 3.2 1B's shape against FSDP2", "bench_train.py", "1b"),
    _program("offload-host", 420, "host offload against FSDP2's", "bench_offload.py", "host"),
    _program("train-8b", 300, "Llama 3 8B's layers against FSDP2", "bench_train.py", "8b"),
    _parity_part("core", 540, "of the engine, its failures and checkpoints"),
    _parity_part("meshes", 540, "of replicas, subgroups and torch's kinds of parallelism"),
    _parity_part("codec", 420, "of 8-bit state and quantised traffic"),
    Part("sanitizer", 420, "the kernels under compute-sanitizer", _sanitizer),
    _parity_part("rest", 540, "that no other part has"),
    _parity_part("optimizers", 540, "of the optimizers"),
    _parity_part("compile", 540, "of compiling and planning"),
    _parity_part("backend", 540, "of the torch.distributed backend"),
    _program("offload-7b", 300, "all of Llama 2 7B's shape on one GPU", "bench_offload.py", "7b"),
    _program("offload-nvme", 300, "weights and optimizer on the disk", "bench_offload.py", "nvme"),
]


def names() -> list[str]:
    """Those of the parts, and of the groups that the first words of those names form."""
    return sorted({name for part in PARTS for name in (part.name, part.name.partition("-")[0])})


def select(chosen: list[str]) -> list[Part]:
    found = [p for name in chosen for p in PARTS if name in (p.name, p.name.partition("-")[0])]
    return list(dict.fromkeys(found))
