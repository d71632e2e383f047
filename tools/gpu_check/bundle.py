"""Unpacks gpu_check's archive, and runs its programs."""

import contextlib
import importlib.util
import json
import os
import platform
import signal
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path


class Bundle:
    def __init__(
        self, archive: Path, root: Path, logs: Path, timeout_s: float, rehearsal: bool
    ) -> None:
        self.root = root
        self.logs = logs.absolute()
        self.rehearsal = rehearsal
        self._timeout_s = timeout_s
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
            raise RuntimeError(self.log("probe").read_text().strip().rpartition("\n")[2])
        found = json.loads(self.result("probe").read_text())
        self._nccl_directory = found["nccl_directory"]
        return str(found["description"])

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def result(self, name: str) -> Path:
        """Where the program of that name leaves its results."""
        return self.root / f"{name}.result"

    def python(self, name: str, *arguments: str | Path) -> int | None:
        paths = [
            self.root / "site",
            self.root / "tests",
            *os.environ.get("PYTHONPATH", "").split(":"),
        ]
        variables = {
            "PYTHONPATH": ":".join(str(path) for path in paths if path),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "SHARDLINE_TEST_GPU": "simulated" if self.rehearsal else "real",
            "SHARDLINE_CHECK_RESULT": str(self.result(name)),
        }
        return self._run(name, [sys.executable, *arguments], variables)

    def native(self, name: str, *command: str | Path) -> int | None:
        """The test programs take the NCCL that torch has."""
        paths = [self.root / "lib", self._nccl_directory, os.environ.get("LD_LIBRARY_PATH")]
        variables = {
            "LD_LIBRARY_PATH": ":".join(str(path) for path in paths if path),
            "GTEST_OUTPUT": f"xml:{self.result(name)}",
        }
        return self._run(name, command, variables)

    def _run(
        self, name: str, command: Sequence[str | Path], variables: dict[str, str]
    ) -> int | None:
        """Returns the exit code, or None after a timeout."""
        with self.log(name).open("w") as log:
            process = subprocess.Popen(
                command,
                cwd=self.root,
                env=os.environ | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                return process.wait(self._timeout_s)
            except subprocess.TimeoutExpired:
                return None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # With any ranks that it has left.
                process.wait()
