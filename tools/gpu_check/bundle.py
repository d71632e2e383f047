"""Unpacks gpu_check's archive, and runs its programs."""

import contextlib
import importlib.util
import json
import os
import platform
import signal
import subprocess
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

# A program gets this long to leave its report after an interrupt, and is then killed.
_LAST_WORDS_S = 4.0
_PROBE_S = 120.0


class Bundle:
    def __init__(self, archive: Path, root: Path, logs: Path, rehearsal: bool) -> None:
        self.root = root
        self.logs = logs.absolute()
        self.rehearsal = rehearsal
        # By the monotonic clock. Every program has ended by then.
        self.deadline = time.monotonic() + _PROBE_S
        self.stopped = threading.Event()
        self._nccl_directory = ""
        zipfile.ZipFile(archive).extractall(root)
        zipfile.ZipFile(next(root.glob("*.whl"))).extractall(root / "site")
        for program in (root / "bin").iterdir():
            program.chmod(0o755)

    def probe(self) -> str:
        """Describes the machine, or raises RuntimeError with what it lacks."""
        if sys.version_info[:2] != (3, 12):
            raise RuntimeError(f"run it with Python 3.12, not {platform.python_version()}")
        if not importlib.util.find_spec("torch"):
            raise RuntimeError(f"{sys.executable} has no torch; run it with a Python that has")
        if self.python("probe", "probe.py") != 0:
            last = self.log("probe").read_text().strip().rpartition("\n")[2]
            raise RuntimeError(last if self.has_time() else "torch did not find the GPUs in time")
        found = json.loads(self.result("probe").read_text())
        self._nccl_directory = found["nccl_directory"]
        return str(found["description"])

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def result(self, name: str) -> Path:
        """Where the program of that name leaves its results."""
        return self.root / f"{name}.result"

    def has_time(self) -> bool:
        return not self.stopped.is_set() and time.monotonic() < self.deadline - _LAST_WORDS_S

    def python(
        self, name: str, *arguments: str | Path, poll: Callable[[], None] = lambda: None
    ) -> int | None:
        paths = [
            self.root / "site",
            self.root / "tests",
            self.root,  # PYTHONSAFEPATH would leave it out.
            *os.environ.get("PYTHONPATH", "").split(":"),
        ]
        variables = {
            "PYTHONPATH": ":".join(str(path) for path in paths if path),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "SHARDLINE_TEST_GPU": "simulated" if self.rehearsal else "real",
            "SHARDLINE_CHECK_RESULT": str(self.result(name)),
            "SHARDLINE_CHECK_DEADLINE": str(self.deadline - 2 * _LAST_WORDS_S),
            "PYTHONUNBUFFERED": "1",
        }
        return self._run(name, [sys.executable, *arguments], variables, poll)

    def native(self, name: str, *command: str | Path) -> int | None:
        """The test programs take the NCCL that torch has."""
        paths = [self.root / "lib", self._nccl_directory, os.environ.get("LD_LIBRARY_PATH")]
        variables = {
            "LD_LIBRARY_PATH": ":".join(str(path) for path in paths if path),
            "GTEST_OUTPUT": f"xml:{self.result(name)}",
        }
        return self._run(name, command, variables, lambda: None)

    def _run(
        self,
        name: str,
        command: Sequence[str | Path],
        variables: dict[str, str],
        poll: Callable[[], None],
    ) -> int | None:
        """Returns the exit code, or None if the time ran out. It calls `poll` while it waits."""
        with self.log(name).open("w") as log:
            if not self.has_time():
                return None
            process = subprocess.Popen(
                command,
                cwd=self.root,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            while (code := process.poll()) is None and self.has_time():
                time.sleep(0.05)
                poll()
            if code is None:
                process.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_LAST_WORDS_S / 2)
            return code
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With any ranks that it has left.
            with contextlib.suppress(subprocess.TimeoutExpired):  # A broken driver can hold it.
                process.wait(_LAST_WORDS_S / 2)
            poll()
