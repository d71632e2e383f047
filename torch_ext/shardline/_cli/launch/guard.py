"""A small process that cleans up after `shardline run`, even after `kill -9`.

torchrun gives each rank a session of its own, so nothing ends the ranks when it is killed. The
guard reads a pipe that only the launcher holds. It runs this file alone, and imports no torch.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import uuid
from collections.abc import Iterable
from pathlib import Path

_VARIABLE = "_SHARDLINE_GUARD"
_STARTING = "starting"
_EXIT_S = 10


class Guard:
    """When this process ends, the guard kills the ranks' process groups and removes `directory`."""

    def __init__(self, directory: str) -> None:
        mark = uuid.uuid4().hex
        self._groups: list[int] = []
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, directory, mark],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        os.environ[_VARIABLE] = mark

    def expect_ranks(self) -> None:
        """Until `watch`, the guard would know them by a variable that they inherit."""
        self._tell(_STARTING)

    def watch(self, ranks: Iterable[int]) -> None:
        self._groups = list(ranks)
        self._tell(" ".join(map(str, self._groups)))

    def signal_ranks(self, number: int) -> None:
        """Not their children, such as a loader's workers."""
        for rank in self._groups:
            with contextlib.suppress(OSError):
                os.kill(rank, number)

    def kill_ranks(self) -> None:
        """With their children, which outlive a rank that was killed."""
        _kill(self._groups)
        self.watch([])

    def close(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._process.wait(_EXIT_S)

    def _tell(self, line: str) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # The job can do without it.
            self._process.stdin.write(f"{line}\n".encode())


def _kill(groups: Iterable[int]) -> None:
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)


def _marked(mark: str) -> list[int]:
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"{_VARIABLE}={mark}".encode() in (process / "environ").read_bytes():
                found.append(int(process.name))
    return found


def _main(directory: str, mark: str) -> None:
    # A scheduler may signal every process of the job, and kill only the launcher later.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    last = ["", *sys.stdin][-1].strip()
    _kill(_marked(mark) if last == _STARTING else map(int, last.split()))
    shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
