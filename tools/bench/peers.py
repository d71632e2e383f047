"""The environment in which all systems are measured."""

import argparse
import os
import subprocess
import sys
from pathlib import Path


def user_path(text: str) -> Path:
    return Path(os.environ.get("BUILD_WORKING_DIRECTORY", "."), text).absolute()


def _cache() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    return Path(os.environ.get("SHARDLINE_CACHE", caches / "shardline"))


def default_swap() -> Path:
    return _cache() / "swap"


def add_swap_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--swap", type=user_path, default=default_swap(), help="a directory on the disk to use"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--wheel", type=Path, required=True, help="set by Bazel")
    parser.add_argument("--environment", type=user_path, default=_cache() / "peers", help="a venv")
    parser.add_argument("--json", type=user_path, help="a file for every measurement")


def prepare(environment: Path, wheel: Path) -> Path:
    """Installs the peers and this checkout's wheel, and returns the interpreter."""
    python = environment / "bin/python"
    if not python.exists():
        print(f"Installing the peers into {environment}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", environment], check=True, timeout=600)
    pip: list[str | Path] = [python, "-I", "-m", "pip", "install", "--quiet"]
    subprocess.run([*pip, "-r", Path(__file__).with_name("peers.txt")], check=True, timeout=3600)
    subprocess.run([*pip, "--force-reinstall", "--no-deps", wheel], check=True, timeout=600)
    return python
