"""Runs clang-format, buildifier, ruff and mypy on the checkout. `--fix` mends what it can."""

import argparse
import os
import subprocess
import sys
from pathlib import Path


def _files(*patterns: str) -> list[str]:
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *patterns]
    names = subprocess.run(listing, check=True, capture_output=True, text=True).stdout.split("\n")
    return [name for name in names if Path(name).is_file()]


def _commands(programs: Path, fixing: bool) -> dict[str, list[str | Path]]:
    def mode(check: str, fix: str) -> list[str]:
        return (fix if fixing else check).split()

    # In the build's cache, so that a new checkout need not read torch's sources again.
    mypy_cache = programs.parents[1] / "mypy"
    cpp = _files("*.cc", "*.h", "*.cu", "*.inc", "*.proto")
    starlark = _files("*.bazel", "*.bzl", "*.BUILD", "*WORKSPACE")
    return {
        "clang-format": [programs / "clang-format", *mode("--dry-run -Werror", "-i"), *cpp],
        "buildifier": [
            programs / "buildifier",
            *mode("-mode=check -lint=warn", "-mode=fix -lint=fix"),
            # These ask for rule sets that third_party/stand_ins replaces by the built-in rules.
            "-warnings=" + ",".join(f"-native-{rule}" for rule in _NATIVE_RULES),
            *starlark,
        ],
        "ruff format": [programs / "ruff", "format", *mode("--check", "")],
        "ruff check": [programs / "ruff", "check", *mode("", "--fix")],
        "mypy": [sys.executable, "-I", "-m", "mypy", "--cache-dir", mypy_cache],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="set by Bazel")
    parser.add_argument("--fix", action="store_true")
    args = parser.parse_args()
    os.chdir(os.environ["BUILD_WORKSPACE_DIRECTORY"])

    if args.fix:  # The checks follow, since a fixer's exit code does not say that they would pass.
        for name, command in _commands(args.programs, fixing=True).items():
            if name != "mypy":
                subprocess.run(command, check=False, timeout=1800)
    checks = _commands(args.programs, fixing=False)
    failed = [
        name
        for name, command in checks.items()
        if subprocess.run(command, check=False, timeout=1800).returncode != 0
    ]
    print(f"Failed: {', '.join(failed)}" if failed else f"Clean: {', '.join(checks)}")
    return 1 if failed else 0


_NATIVE_RULES = (
    *("cc-binary", "cc-common", "cc-info", "cc-library", "cc-test"),
    *("cc-toolchain", "cc-toolchain-suite", "py"),
)

if __name__ == "__main__":
    sys.exit(main())
