"""The `checkpoint-N` directories. One is written under another name, and renamed when whole."""

import os
import re
import shutil
from pathlib import Path

from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from shardline._util.logging import logger

HINT = (
    ". One that was saved with save_only_model cannot be resumed, since it has no state of the "
    "optimizer: start from its weights with from_pretrained"
)
# A pickle of a name that does not exist, which the error of `torch.load` quotes.
_SIGNPOST = b"\x80\x02cshardline\nthis_checkpoint_needs_shardline_hf_Trainer\n."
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


def final_path(staged: Path) -> Path:
    """Where a checkpoint that is being written will be."""
    return staged.parent.parent / staged.name if staged.parent.name == _STAGING else staged


def sync_staged(run: Path, name: str) -> None:
    """It comes before `commit`."""
    for path in (*(staging_of(run) / name).rglob("*"), staging_of(run) / name):
        _sync(path)


def finish_commit(checkpoint: Path) -> None:
    """For one that another host has committed, which it did only once all had synced theirs."""
    run = checkpoint.parent
    if not checkpoint.exists() and (staging_of(run) / checkpoint.name).exists():
        commit(run, checkpoint.name)
    clear_staging(run)


def commit(run: Path, name: str) -> None:
    staging = staging_of(run)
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


def stop_other_trainers(checkpoint: Path) -> None:
    """Where either file is absent, a Trainer without DeepSpeed starts both anew without a word."""
    for name in (OPTIMIZER_NAME, SCHEDULER_NAME):
        if not (checkpoint / name).exists():
            (checkpoint / name).write_bytes(_SIGNPOST)


def lacking(checkpoint: Path) -> str | None:
    """The first file that it needs and does not have."""
    optimizer = checkpoint / OPTIMIZER_NAME
    is_plain = optimizer.is_file() and optimizer.stat().st_size != len(_SIGNPOST)
    state = (OPTIMIZER_NAME, SCHEDULER_NAME) if is_plain else ("latest",)
    return next((n for n in (TRAINER_STATE_NAME, *state) if not (checkpoint / n).is_file()), None)


def step_of(checkpoint: Path) -> int:
    """-1 for a name that is not the Trainer's."""
    match = re.fullmatch(r"checkpoint-(\d+)", checkpoint.name)
    return int(match[1]) if match else -1


def _numbered(run: Path) -> list[Path]:
    """The newest first."""
    found = [path for path in run.glob("checkpoint-*") if step_of(path) >= 0]
    return sorted(found, key=step_of, reverse=True)


def newest_complete(run: Path) -> str | None:
    for checkpoint in _numbered(run):
        if not (name := lacking(checkpoint)):
            return str(checkpoint)
        logger.warning("skipping %s, which has no file %r", checkpoint, name)
    return None


def none_complete(run: Path) -> ValueError:
    hint = HINT * bool(_numbered(run))
    return ValueError(f"{str(run)!r} has no complete checkpoint to resume from{hint}")
