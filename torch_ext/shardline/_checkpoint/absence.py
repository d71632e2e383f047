"""Tells a run that has no checkpoint yet from one whose checkpoint was not found."""

from pathlib import Path
from typing import Any

from shardline._checkpoint.export_directory import WEIGHT_FILES

_MOST_LISTED = 20
_MANIFEST = "manifest.txtpb"  # Also in zero/checkpoint/checkpoint_format.h.


def check_new_run(directory: Path, tag: Any) -> None:
    """Nothing was found to load. Raises ValueError unless the directory holds no training."""
    where = repr(str(directory))
    if (directory / _MANIFEST).exists():
        raise ValueError(f"{where} is one checkpoint. Pass its parent, with tag={directory.name!r}")
    tags = _folders(directory, _MANIFEST)
    if tag is not None:
        others = f"Its tags include {tags}" if tags else "It has none at all"
        raise ValueError(f"{where} has no checkpoint {str(tag)!r}. {others}")
    if tags:
        raise ValueError(f"{where} has no file 'latest'. Pass one of its tags: {tags}")
    if runs := _folders(directory, "latest"):
        raise ValueError(f"{where} has no file 'latest'. Pass one of its directories: {runs}")
    if _folders(directory, "*_model_states.pt") or any(directory.glob("*_model_states.pt")):
        raise ValueError(
            f"{where} has DeepSpeed's checkpoints. Convert one with `shardline checkpoint import`"
        )
    if any(directory.glob("*.distcp")) or any(directory.glob("*/*.distcp")):
        raise ValueError(
            f"{where} has torch's distributed checkpoints. Convert one with "
            "`shardline checkpoint import`"
        )
    if files := [name for name in WEIGHT_FILES if (directory / name).exists()]:
        raise ValueError(
            f"{where} has no checkpoint, but the weights {files[0]!r}. Load them with "
            "load_state_dict or zero.load_safetensors, or give a new run its own directory"
        )


def _folders(directory: Path, pattern: str) -> str:
    """The subdirectories that have such a file. An unfinished save's starts with a dot."""
    names = sorted({path.parent.name for path in directory.glob(f"[!.]*/{pattern}")})
    return ", ".join(names[-_MOST_LISTED:])
