"""The variables under which a command and its children have Shardline for DeepSpeed."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

_HERE = Path(__file__).absolute().parent


def variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Those to set. Both directories are part of the package, so there is nothing to clean up."""
    if os.pathsep in str(_HERE):
        raise ValueError(f"a search path cannot hold {str(_HERE)!r}, which has a {os.pathsep!r}")
    return {
        "PYTHONPATH": _first(_HERE / "site", environment.get("PYTHONPATH", "")),
        "PATH": _first(_HERE / "_bin", environment.get("PATH", os.defpath)),
        "_SHARDLINE_PYTHON": sys.executable,
    }


def _first(directory: Path, search_path: str) -> str:
    others = search_path.split(os.pathsep) if search_path else []
    return os.pathsep.join([str(directory), *(path for path in others if path != str(directory))])
