"""The Trainer's checkpoints where each host has a disk of its own.

Every host has its own `checkpoint-N`, with a part of the engine's shards. A host that has joined
since has none, and one may have been killed just before it renamed its own.
"""

from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

from shardline._hf import checkpoints
from shardline._hf.config import timeout_of
from shardline._job.rendezvous import Rendezvous
from shardline._util.paths import expand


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
