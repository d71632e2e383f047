"""Packs gpu_check with all that it needs but Python and torch, as one archive that Python runs."""

import argparse
import importlib.metadata
import importlib.util
import zipfile
from pathlib import Path

# What the wheel and pytest need beside torch, all pure Python, from the pinned environment.
_DISTRIBUTIONS = ("hjson", "pytest", "iniconfig", "packaging", "pluggy", "pygments")
_PACKAGES = (*_DISTRIBUTIONS, "_pytest", "py")
_MAIN = "import sys\n\nimport main\n\nsys.exit(main.main())\n"


def _package_files(name: str) -> dict[str, Path]:
    spec = importlib.util.find_spec(name)
    assert spec is not None and spec.origin is not None, name
    origin = Path(spec.origin)
    if origin.name != "__init__.py":
        return {origin.name: origin}
    return {str(p.relative_to(origin.parent.parent)): p for p in origin.parent.rglob("*.py")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    for folder in ("top", "bin", "lib", "tests"):
        parser.add_argument(f"--{folder}", type=Path, nargs="+", required=True)
    args = parser.parse_args()

    files = {path.name: path for path in args.top}
    for folder in ("bin", "lib", "tests"):
        files |= {f"{folder}/{path.name}": path for path in getattr(args, folder)}
    for package in _PACKAGES:
        files |= {f"site/{name}": path for name, path in _package_files(package).items()}
    args.output.write_bytes(b"#!/usr/bin/env python3\n")
    with zipfile.ZipFile(args.output, "a") as archive:
        for name in _DISTRIBUTIONS:  # They ask for their own versions.
            found = importlib.metadata.distribution(name)
            path = f"site/{name}-{found.version}.dist-info/METADATA"
            archive.writestr(zipfile.ZipInfo(path), found.read_text("METADATA") or "")
        archive.writestr(zipfile.ZipInfo("__main__.py"), _MAIN)
        for name, path in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    main()
