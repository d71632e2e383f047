"""The PEP 517 back end: `pip install .` builds the wheel through Bazel."""

import os
import platform
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).resolve().parents[2]
_PYTHONS = ("3.11", "3.12", "3.13")
_TIMEOUT_S = 4 * 3600


def _name() -> str:
    version = runpy.run_path(str(_ROOT / "torch_ext/shardline/_version.py"))["__version__"]
    return f"shardline-{version}"


def _check(config_settings: dict[str, Any] | None) -> str:
    """Returns the interpreter's version."""
    if config_settings:
        raise SystemExit(f"shardline: the build has no setting {next(iter(config_settings))!r}")
    version = sysconfig.get_python_version()
    found = (platform.python_implementation(), platform.system(), platform.machine())
    if found != ("CPython", "Linux", "x86_64") or version not in _PYTHONS or sys.abiflags:
        raise SystemExit(
            f"shardline: it needs CPython {_PYTHONS[0]} to {_PYTHONS[-1]}, with the GIL, on "
            f"x86-64 Linux. This is {found[0]} {version}{getattr(sys, 'abiflags', '')} on "
            f"{found[2]} {found[1]}"
        )
    return version


def _bazel(*arguments: str) -> int:
    # pip isolates the build through these, which would hide the host's pip from the fetches.
    hidden = ("PYTHONPATH", "PYTHONNOUSERSITE", "PIP_BUILD_TRACKER")
    variables = {name: value for name, value in os.environ.items() if name not in hidden}
    command = ["bash", "tools/bazel", *arguments]
    return subprocess.run(
        command, cwd=_ROOT, env=variables, timeout=_TIMEOUT_S, check=False
    ).returncode


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    version = _check(config_settings)
    tag = "cp" + version.replace(".", "")
    name = f"{_name()}-{tag}-{tag}-manylinux_2_28_x86_64.whl"
    # Nothing would use or remove what Bazel keeps for a copy that pip has made.
    is_copy = _ROOT.is_relative_to(Path(tempfile.gettempdir()).resolve()) and any(
        part.startswith(("pip-", "build-via-sdist-")) for part in _ROOT.parts
    )
    try:
        if _bazel("build", f"--define=python={version}", "//torch_ext:wheel") != 0:
            raise SystemExit("shardline: the build has failed. Bazel's messages are above")
        shutil.copyfile(_ROOT / "bazel-bin/torch_ext" / name, Path(wheel_directory, name))
    finally:
        _bazel(*(("clean", "--expunge") if is_copy else ("shutdown",)))
    return name


def build_sdist(sdist_directory: str, config_settings: dict[str, Any] | None = None) -> str:
    """It has the files that git tracks."""
    _check(config_settings)
    listing = subprocess.check_output(["git", "ls-files", "-z"], cwd=_ROOT, text=True, timeout=600)
    name = _name()
    with (
        tarfile.open(Path(sdist_directory, f"{name}.tar.gz"), "w:gz") as archive,
        tempfile.NamedTemporaryFile("w") as facts,
    ):
        for path in filter(None, listing.split("\0")):
            archive.add(_ROOT / path, f"{name}/{path}")
        facts.write(f"Metadata-Version: 2.4\nName: shardline\nVersion: {name.partition('-')[2]}\n")
        facts.flush()
        archive.add(facts.name, f"{name}/PKG-INFO")
    return f"{name}.tar.gz"
