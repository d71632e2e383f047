"""Runs a benchmark's script on two ranks, or on one."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

TIMEOUT_S = 1800


def environment(python: Path, preload: Path | None, ranks: int) -> dict[str, str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
    variables |= {
        "PATH": f"{python.parent}:{os.environ['PATH']}",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(ranks),
        "LOCAL_SIZE": str(ranks),  # Lets DeepSpeed use its shared-memory collectives.
        "OMP_NUM_THREADS": "1",
        "DS_ACCELERATOR": "cpu",
    }
    if preload:
        variables |= {"LD_PRELOAD": str(preload), "TCMALLOC_RELEASE_RATE": "0"}
    return variables


def run(
    python: Path,
    script: str,
    arguments: list[object],
    preload: Path | None = None,
    pause: Callable[[Path, list[int]], None] = lambda directory, pids: time.sleep(0.2),
    ranks: int = 2,
    enter: Callable[[int], dict[str, str]] = lambda rank: {},
) -> Any:
    """Returns the result.json that the script leaves in the directory that is its last argument.

    `pause` is called again and again meanwhile. `enter` comes before each rank's start, and gives
    variables for it.
    """
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = stack.enter_context((directory / "log").open("w"))
        command = list(map(str, [python, Path(__file__).with_name(script), *arguments, directory]))
        common = environment(python, preload, ranks)
        processes = []
        for rank in map(str, range(ranks)):
            own = common | {"RANK": rank, "LOCAL_RANK": rank} | enter(int(rank))
            processes.append(subprocess.Popen(command, env=own, stdout=log, stderr=log))
            stack.callback(processes[-1].wait)
            stack.callback(processes[-1].kill)

        deadline = time.monotonic() + TIMEOUT_S
        while (codes := [process.poll() for process in processes]) != [0] * ranks:
            if any(codes) or time.monotonic() > deadline:
                output = (directory / "log").read_text()[-4000:]
                raise RuntimeError(f"{' '.join(command[1:-1])} failed:\n{output}")
            pause(directory, [process.pid for process in processes])
        return json.loads((directory / "result.json").read_text())
