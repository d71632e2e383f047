"""Runs a fresh Python, for tests of how a process starts and ends."""

import os
import subprocess
import sys


def run_python(*arguments, timeout_s):
    """It has the test's packages, and must exit with 0."""
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
        timeout=timeout_s,
    )
    assert done.returncode == 0, f"exit code {done.returncode}\n{done.stderr}"
    return done
