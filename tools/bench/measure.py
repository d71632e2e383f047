"""Runs the training benchmark's systems on two ranks, and measures them from outside."""

import dataclasses
import sys
import time
from collections.abc import Callable
from pathlib import Path

import launch


@dataclasses.dataclass(frozen=True)
class Setup:
    python: Path
    tokens: int
    steps: int
    preload: Path | None
    swap: Path
    enter: Callable[[int], dict[str, str]] = lambda rank: {}  # As for `launch.run`.


@dataclasses.dataclass(frozen=True)
class Run:
    seconds: list[float]
    losses: list[float]
    mib: float


def kib(path: str) -> dict[str, int]:
    fields = (line.split() for line in Path(path).read_text().splitlines())
    return {field[0].rstrip(":"): int(field[1]) for field in fields if field[-1] == "kB"}


def memory_mib(pids: list[int], shared_before: int) -> float:
    """The ranks' summed PSS, with shared memory counted whether or not it is mapped."""
    try:
        usages = [kib(f"/proc/{pid}/smaps_rollup") for pid in pids]
        mapped = sum(usage["Pss_Shmem"] for usage in usages)
    except (OSError, KeyError):  # A rank has just exited.
        return 0
    shared = max(mapped, kib("/proc/meminfo")["Shmem"] - shared_before)
    return (sum(usage["Pss"] for usage in usages) - mapped + shared) / 1024


class MemoryWatch:
    """A `pause` for `launch.run`. It samples while the ranks' directory has a file `sample`."""

    def __init__(self, sampling_s: float, idle_s: float) -> None:
        self._sampling_s, self._idle_s = sampling_s, idle_s
        self._shared_before = kib("/proc/meminfo")["Shmem"]
        self.peak_mib = 0.0

    def __call__(self, directory: Path, pids: list[int]) -> None:
        sampling = (directory / "sample").exists()
        if sampling:
            self.peak_mib = max(self.peak_mib, memory_mib(pids, self._shared_before))
        time.sleep(self._sampling_s if sampling else self._idle_s)


def _measure(system: str, setup: Setup) -> Run:
    watch = MemoryWatch(sampling_s=0.005, idle_s=0.05)
    arguments: list[object] = [system, setup.tokens, setup.steps, setup.swap]
    result = launch.run(
        setup.python, "train_rank.py", arguments, setup.preload, watch, enter=setup.enter
    )
    return Run(**result, mib=watch.peak_mib)


def compare(systems: list[str], setup: Setup, rounds: int, first: int = 1) -> dict[str, list[Run]]:
    """The systems take turns, from round `first` on."""
    runs: dict[str, list[Run]] = {system: [] for system in systems}
    for number in range(first, rounds + 1):
        for system, done in runs.items():
            done.append(_measure(system, setup))
            seconds = " ".join(f"{value:.2f}" for value in done[-1].seconds)
            print(f"round {number}: {system}: {seconds} s, {done[-1].mib:.0f} MiB", file=sys.stderr)
    return runs
