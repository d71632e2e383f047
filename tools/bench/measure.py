"""Runs one system once, on two ranks, and measures it from outside."""

import contextlib
import dataclasses
import json
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

RANKS = 2
TIMEOUT_S = 1800


@dataclasses.dataclass(frozen=True)
class Setup:
    python: Path
    tokens: int
    steps: int
    preload: Path | None


@dataclasses.dataclass(frozen=True)
class Run:
    seconds: list[float]
    losses: list[float]
    mib: float


def _kib(path: str) -> dict[str, int]:
    fields = (line.split() for line in Path(path).read_text().splitlines())
    return {field[0].rstrip(":"): int(field[1]) for field in fields if field[-1] == "kB"}


def _memory_mib(pids: list[int], shared_before: int) -> float:
    """The ranks' summed PSS, with shared memory counted whether or not it is mapped."""
    usages = [_kib(f"/proc/{pid}/smaps_rollup") for pid in pids]
    mapped = sum(usage["Pss_Shmem"] for usage in usages)
    shared = max(mapped, _kib("/proc/meminfo")["Shmem"] - shared_before)
    return (sum(usage["Pss"] for usage in usages) - mapped + shared) / 1024


def _environment(setup: Setup) -> dict[str, str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
    environment |= {
        "PATH": f"{setup.python.parent}:{os.environ['PATH']}",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(RANKS),
        "LOCAL_SIZE": str(RANKS),  # Lets DeepSpeed use its shared-memory collectives.
        "OMP_NUM_THREADS": "1",
        "DS_ACCELERATOR": "cpu",
    }
    if setup.preload:
        environment |= {"LD_PRELOAD": str(setup.preload), "TCMALLOC_RELEASE_RATE": "0"}
    return environment


def measure(system: str, setup: Setup) -> Run:
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = stack.enter_context((directory / "log").open("w"))
        script = Path(__file__).with_name("train_rank.py")
        command = [setup.python, script, system, str(setup.tokens), str(setup.steps), directory]
        environment = _environment(setup)
        shared_before = _kib("/proc/meminfo")["Shmem"]
        ranks = []
        for rank in map(str, range(RANKS)):
            own = environment | {"RANK": rank, "LOCAL_RANK": rank}
            ranks.append(subprocess.Popen(list(map(str, command)), env=own, stdout=log, stderr=log))
            stack.callback(ranks[-1].wait)
            stack.callback(ranks[-1].kill)

        peak = 0.0
        deadline = time.monotonic() + TIMEOUT_S
        while (codes := [rank.poll() for rank in ranks]) != [0] * RANKS:
            if any(codes) or time.monotonic() > deadline:
                raise RuntimeError(f"{system} failed:\n{(directory / 'log').read_text()[-4000:]}")
            sampling = (directory / "sample").exists()
            if sampling:
                with contextlib.suppress(OSError, KeyError):  # A rank has just exited.
                    peak = max(peak, _memory_mib([rank.pid for rank in ranks], shared_before))
            time.sleep(0.005 if sampling else 0.05)
        return Run(**json.loads((directory / "result.json").read_text()), mib=peak)
