"""Gives a job that has been restarted its newest state, from a snapshot or from a checkpoint."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from shardline import _native
from shardline._checkpoint import load
from shardline._checkpoint.all_ranks import AllRanks
from shardline._checkpoint.arguments import directory_target
from shardline._checkpoint.job_notes import Notes, RendezvousNotes
from shardline._checkpoint.open_checkpoint import rank_key
from shardline._checkpoint.source import CheckpointSource, Stateful
from shardline._checkpoint.training_state import Parts
from shardline._util.logging import logger

_LABEL = "the search for the job's state"

Entry = dict[str, Any]  # Of the notes.


@dataclasses.dataclass(frozen=True)
class Resumed:
    path: str
    snapshot: Entry | None  # None for a checkpoint.
    common: dict[str, Any]
    document: dict[str, Any]  # This rank's.
    settings: dict[str, Any]  # As Followed gives them.


def gather_notes(source: CheckpointSource, own: Notes, rendezvous: RendezvousNotes) -> Notes:
    """Collective. A rank keeps its own paths, by which it may know a directory."""
    ranks = AllRanks(source.runtime, _LABEL)
    every = [Notes(**fields) for fields in ranks.distinct(vars(own)).values()]
    with ranks.together():
        kept = vars(rendezvous.read(is_needed=every == [Notes()])) if ranks.is_first else None
    every.append(Notes(**ranks.distinct(kept, among=[0])[0]))
    return Notes.merged([own, *every])


def recover(
    source: CheckpointSource,
    progress: Stateful,
    notes: Notes,
    target_of: Callable[[Entry], _native.CheckpointTarget],
) -> Resumed | None:
    """Collective. `target_of` says where a snapshot is. Raises if the job has lost its state."""
    ranks, options = AllRanks(source.runtime, _LABEL), source.runtime.options
    faults: list[str] = []
    # Of the same update, the snapshot comes first: it is faster.
    for entry in sorted(notes.snapshots + notes.checkpoints[::-1], key=lambda e: -e["serial"]):
        if "generation" in entry:
            target = target_of(entry)
        else:
            target = directory_target(options, entry["directory"], entry["tag"])
        if resumed := _restore(source, progress, target, entry, faults):
            if ranks.is_first:
                steps, reasons = resumed.common["global_steps"], "".join(f". {f}" for f in faults)
                logger.warning("going on after step %d, from %s%s", steps, resumed.path, reasons)
            return resumed

    if notes.trained and not notes.began_from:
        raise lost_state(notes, faults)
    if notes.trained and ranks.is_first:
        logger.warning("%s. It can go on only from what its script loads", _loss(notes, faults))
    return None


def _restore(
    source: CheckpointSource,
    progress: Stateful,
    target: _native.CheckpointTarget,
    entry: Entry,
    faults: list[str],
) -> Resumed | None:
    """Collective. Returns None, and changes nothing, if the entry is absent or not whole."""
    ranks = AllRanks(source.runtime, _LABEL)
    parts = Parts(strict=True, optimizer=True, scheduler=False, progress=True)
    try:
        with load.found(source, target) as checkpoint:
            if checkpoint is None:
                return None
            with ranks.together():
                serial = checkpoint.document(rank_key(0)).get("followed", {}).get("serial")
            if serial != entry["serial"]:
                return None  # The save has not replaced an earlier one of that tag.
            own = load.take(source, None, progress, checkpoint, parts)
    except RuntimeError as error:
        if hasattr(error, "__notes__"):  # It is loaded in part.
            raise
        ranks.exchange([0])  # This raises if it was a rank that has failed.
        faults.append(str(error))
        return None
    snapshot = entry if "generation" in entry else None
    settings = entry["settings"][ranks.mesh.stage] if snapshot else own["followed"]["settings"]
    return Resumed(checkpoint.path, snapshot, checkpoint.common, own, settings)


def _loss(notes: Notes, faults: list[str]) -> str:
    steps = max([notes.trained, *(entry["steps"] for entry in notes.snapshots)])
    saved = [os.fsdecode(os.path.join(e["directory"], e["tag"])) for e in notes.checkpoints]
    checkpoints = f"{saved[-1]!r} is gone or damaged" if saved else "it has saved no checkpoint"
    return (
        f"this job had trained for at least {steps} steps, but no whole snapshot is left, and "
        f"{checkpoints}. A shard is lost when all hosts that had a copy of it are"
    ) + "".join(f". {fault}" for fault in faults)


def lost_state(notes: Notes, faults: list[str]) -> RuntimeError:
    remedy = "To start again, end `shardline run` on all hosts, and give it a new --rdzv_id"
    return RuntimeError(f"{_loss(notes, faults)}. {remedy}")
