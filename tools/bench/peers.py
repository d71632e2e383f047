"""The environment in which all systems are measured."""

import argparse
import dataclasses
import json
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


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be positive")
    return number


def make_parser(description: str | None, swap: bool = False) -> argparse.ArgumentParser:
    """With the arguments that every benchmark has, and `--swap` for one that uses a disk."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--wheel", type=Path, help="set by Bazel; without it the environment is used as it is"
    )
    parser.add_argument("--environment", type=user_path, default=_cache() / "peers", help="a venv")
    parser.add_argument("--json", type=user_path, help="a file for every measurement")
    if swap:
        parser.add_argument(
            "--swap", type=user_path, default=default_swap(), help="a directory on the disk to use"
        )
    return parser


def save_json(path: Path | None, measurements: object) -> None:
    """For `--json`, which may be absent."""
    if path:
        path.write_text(json.dumps(measurements, default=dataclasses.asdict, indent=1))


def prepare(environment: Path, wheel: Path | None) -> Path:
    """Installs the peers and this checkout's wheel, and returns the interpreter."""
    python = environment / "bin/python"
    if wheel is None:
        if not python.exists():
            raise SystemExit(f"{python} does not exist, and there is no --wheel to install.")
        return python
    if not python.exists():
        print(f"Installing the peers into {environment}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", environment], check=True, timeout=600)
    pip: list[str | Path] = [python, "-I", "-m", "pip", "install", "--quiet"]
    subprocess.run([*pip, "-r", Path(__file__).with_name("peers.txt")], check=True, timeout=3600)
    subprocess.run([*pip, "--force-reinstall", "--no-deps", wheel], check=True, timeout=600)
    return python
