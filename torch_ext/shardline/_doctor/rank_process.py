"""A rank, as its supervisor sees it."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

# It imports from the current directory only if this process does.
_PATH_FLAGS = () if os.getcwd() in sys.path else ("-P",)
PROGRAM = (sys.executable, *_PATH_FLAGS, "-u", "-m", "shardline._doctor.rank")

# A rank answers it by printing its stack. One that is still starting dies, and dumps no core.
STACK_SIGNAL = signal.SIGRTMIN

_LAST_LINES = 10
_STACK_S = 0.5
_KILL_S = 10.0


class RankProcess:
    """All that the rank writes, apart from checkpoints, goes into `directory`."""

    def __init__(
        self, variables: Mapping[str, str], directory: Path, shared: Path, timeout_s: float
    ) -> None:
        directory.mkdir()
        places = ("TMPDIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
        self._log, self._log_start = directory / "log", 0
        self._connection, theirs = multiprocessing.Pipe()
        with theirs, self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*PROGRAM, *map(str, (theirs.fileno(), directory, shared, timeout_s))],
                env={**variables, **dict.fromkeys(places, str(directory))},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def begin(self, scenario: str) -> None:
        self._log_start = self._log.stat().st_size
        with contextlib.suppress(OSError):  # It has died, which `exit_code` will show.
            self._connection.send(scenario)

    def answer(self) -> tuple[bool, str] | None:
        """Whether the scenario has passed and what it says, once it has ended."""
        with contextlib.suppress(EOFError, OSError):
            if self._connection.poll():
                passed, text = self._connection.recv()
                return passed, text
        return None

    def exit_code(self) -> int | None:
        return self._process.poll()

    def output(self) -> list[str]:
        """The lines since the scenario began."""
        text = self._log.read_bytes()[self._log_start :].decode(errors="replace")
        return [line for line in text.splitlines() if line.strip()]

    def last_words(self) -> str:
        """The end of its output, or the top of the stack that Python prints in a crash."""
        lines = self.output()
        stacks = [i for i, line in enumerate(lines) if "(most recent call first)" in line]
        first = max(stacks[-1] - 3 if stacks else len(lines) - _LAST_LINES, 0)
        return "\n".join(lines[first : first + _LAST_LINES])

    def print_stack(self) -> None:
        self._process.send_signal(STACK_SIGNAL)
        time.sleep(_STACK_S)

    def was_importing(self) -> bool:
        """When it was to print its stack."""
        in_stack = any("<frozen importlib" in line for line in self.output())
        return in_stack or self.exit_code() == -STACK_SIGNAL

    def kill(self) -> None:
        """With its children, such as a data loader's workers."""
        self._connection.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # A broken driver can hold it.
            self._process.wait(_KILL_S)
        # LLVM's and Intel's OpenMP remove it only in an orderly exit.
        mark = Path(f"/dev/shm/__KMP_REGISTERED_LIB_{self._process.pid}_{os.getuid()}")
        mark.unlink(missing_ok=True)
