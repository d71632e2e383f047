"""The Trainer's checkpoints where each host has a disk of its own.

Every host has its own `checkpoint-N`, with a part of the engine's shards. A host that has joined
since has none, and one may have been killed just before it renamed its own.
"""

import os
import uuid
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

from shardline._hf import checkpoints
from shardline._hf.config import timeout_of
from shardline._job.rendezvous import Rendezvous
from shardline._util.paths import expand


def have_own_disks(trainer: Any) -> bool:
    """Collective. If all hosts turn out to share one, it leaves the saving to rank 0."""
    args, rendezvous = trainer.args, Rendezvous.of_group(None, "disks")
    run, timeout_s = Path(args.output_dir), timeout_of(args)
    mark = run / f".host-{uuid.uuid4().hex}"
    try:
        if args.should_save:
            run.mkdir(parents=True, exist_ok=True)
            mark.touch()
        marks = {*rendezvous.exchange("marks", args.should_save and mark.name, timeout_s)} - {False}
        seen = len(marks.intersection(os.listdir(run))) if run.is_dir() else 0
        counts = set(rendezvous.exchange("seen", seen, timeout_s))
    finally:
        mark.unlink(missing_ok=True)
    if counts == {len(marks)}:
        args.save_on_each_node = False
    elif counts != {1}:
        rendezvous.leave()
        raise OSError(
            f"some hosts share {str(run)!r} and some do not. Give each its own `output_dir`, "
            "or all the same"
        )
    return bool(args.save_on_each_node)


def find_on_hosts(trainer: Any, given: Any) -> tuple[Path, str] | None:
    """Collective. The newest checkpoint that any host is given, and the Trainer's state in it.

    A script that looks for the last checkpoint by itself gives a new host none.
    """
    args, rendezvous = trainer.args, Rendezvous.of_group(None, "resume")
    run, timeout_s = Path(args.output_dir), timeout_of(args)
    named = expand(given, "`resume_from_checkpoint`") if given and given is not True else None
    own = checkpoints.newest_complete(run) if given is True else named
    offer = own if own and not checkpoints.lacking(Path(own)) else None
    offers, asked = zip(*rendezvous.exchange("path", [offer, bool(given)], timeout_s), strict=True)
    if not any(asked):
        return None
    if not any(offers):
        rendezvous.leave()
        raise ValueError(f"no host has a complete checkpoint in {named or str(run)!r}")
    chosen = max(filter(None, offers), key=lambda path: checkpoints.step_of(Path(path)))
    newest = Path(chosen)
    if args.should_save:
        checkpoints.finish_commit(newest)
    is_first = rendezvous.rank == offers.index(chosen)
    text = (newest / TRAINER_STATE_NAME).read_text() if is_first else None
    return newest, next(filter(None, rendezvous.exchange("state", text, timeout_s)))
