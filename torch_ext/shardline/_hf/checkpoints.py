"""The `checkpoint-N` directories. One is written under another name, and renamed when whole."""

import os
import re
import shutil
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME

from shardline._util.logging import logger

HINT = (
    ". One of save_only_model, or of a Trainer without Shardline, has none of the engine's state: "
    "start from its weights with from_pretrained"
)
_STAGING = ".checkpoint.partial"


def staging_of(run: Path) -> Path:
    return run / _STAGING


def clear_staging(run: Path) -> None:
    """Removes what a crash has left, but puts back a checkpoint that was being replaced."""
    for old in staging_of(run).glob("old/*"):
        if not (run / old.name).exists():
            old.rename(run / old.name)
    if staging_of(run).exists():
        shutil.rmtree(staging_of(run))


def commit(run: Path, name: str) -> None:
    staging = staging_of(run)
    for path in (*(staging / name).rglob("*"), staging / name):
        _sync(path)
    if (run / name).exists():
        (staging / "old").mkdir()
        (run / name).rename(staging / "old" / name)
    (staging / name).rename(run / name)
    _sync(run)
    shutil.rmtree(staging)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)


def has_engine_state(checkpoint: Path) -> bool:
    return (checkpoint / "latest").is_file()


def lacking(checkpoint: Path, weights_suffice: bool) -> str | None:
    """The first file that it needs and does not have."""
    if not (checkpoint / TRAINER_STATE_NAME).is_file():
        return str(TRAINER_STATE_NAME)
    return None if weights_suffice or has_engine_state(checkpoint) else "latest"


def newest_complete(run: Path, weights_suffice: bool) -> str:
    clear_staging(run)
    found = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"\d+", path.name[11:])]
    for checkpoint in sorted(found, key=lambda path: -int(path.name[11:])):
        if not (name := lacking(checkpoint, weights_suffice)):
            return str(checkpoint)
        logger.warning("skipping %s, which has no file %r", checkpoint, name)
    raise ValueError(f"{str(run)!r} has no complete checkpoint to resume from{HINT * bool(found)}")
