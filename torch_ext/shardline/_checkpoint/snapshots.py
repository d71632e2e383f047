"""Keeps a session's state in memory that outlives its ranks, on their own hosts and on others.

A snapshot is a checkpoint in one of two *generations* of that memory. It goes through these steps:

1. At the end of an update the ranks begin it, and a thread writes it beside the next step.
2. When that step's backward pass begins, each rank adds it to its notes, with the settings of that
   moment. So whatever the loop does after an update, as to step a scheduler or to save, is not
   skipped by a job that goes on from there.
3. The next update waits for the thread. Only then may a later one overwrite the other generation.

A restarted job takes a snapshot that is in some rank's notes and of which every file has a copy.
"""

import copy
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from shardline import _native
from shardline._checkpoint import recovery, save
from shardline._checkpoint.all_ranks import AllRanks
from shardline._checkpoint.job_notes import NotesFile, RendezvousNotes
from shardline._checkpoint.snapshot_schedule import Schedule
from shardline._checkpoint.source import CheckpointSource, Stateful
from shardline._job.kept_memory import KeptMemory
from shardline._job.mesh import Mesh
from shardline._optim import random_state
from shardline._options import Options
from shardline._params.weight_marks import WeightMarks
from shardline._util.logging import logger
from shardline._util.profiling import in_range

_LABEL = "the start of a snapshot"


def check_snapshots(options: Options, optimizer: Optimizer | None, mesh: Mesh) -> None:
    """Raises ValueError if a session would need snapshots and cannot have them."""
    if options.snapshot_steps is None or optimizer is None:
        return
    name = options.name("snapshot_steps")
    if KeptMemory.find() is None:
        raise ValueError(
            f"{name} needs a job that `shardline run` has started, since that command keeps the "
            "snapshots while the ranks restart"
        )
    if Snapshots.are_in_use or mesh.size != int(os.environ.get("WORLD_SIZE", mesh.size)):
        raise ValueError(f"{name} is for a job that trains one model, once and on all its ranks")


def start_snapshots(source: CheckpointSource, progress: Stateful) -> "Snapshots | None":
    """Collective. A model that does not train has none."""
    wanted = source.runtime.options.snapshot_steps is not None and source.optimizer is not None
    return Snapshots(source, progress) if wanted else None


class Snapshots:
    """Its session passes itself to each method, so that the two form no cycle."""

    are_in_use = False  # Whether any session of this process has taken one.

    def __init__(self, source: CheckpointSource, progress: Stateful) -> None:
        """Collective. Restores the job's newest state, if it has one."""
        kept, every_steps = KeptMemory.find(), source.runtime.options.snapshot_steps
        assert kept is not None and every_steps is not None
        self._schedule = Schedule(every_steps)
        self._name = source.runtime.options.name("snapshot_steps")
        self._host = int(kept.host[:15], 16)
        self._file, self._rendezvous = NotesFile(kept.notes), RendezvousNotes()
        with AllRanks(source.runtime, _LABEL).together():
            self._memory = [_native.MemoryFile(path) for path in kept.generations]
            own = self._file.read()
        self._notes = recovery.gather_notes(source, own, self._rendezvous)
        self._serial = self._notes.last_serial()
        self.resumed = recovery.recover(source, progress, self._notes, self._target_of)

        # The newest that is known to be whole, and one that has been begun since.
        self._whole = self.resumed.snapshot if self.resumed else None
        self._begun: recovery.Entry | None = None
        self._foreground_s = 0.0
        self._notes.snapshots = [self._whole] if self._whole else []
        self._file.write(self._notes)
        self._has_updated = False
        self._awaits_load = self.resumed is None and bool(self._notes.trained)
        # For an adapter that renames the directory of a checkpoint once it is whole.
        self.final_directory: Callable[[Path], Path] = lambda directory: directory
        self._marks: WeightMarks | None = WeightMarks(source.handles)
        self.apply_resumed(source)

    def _target_of(self, entry: recovery.Entry) -> _native.CheckpointTarget:
        memory, tag = self._memory[entry["generation"]], _tag_of(entry)
        return _native.CheckpointTarget(tag=tag, memory=memory, host=self._host)

    def apply_resumed(self, source: CheckpointSource) -> None:
        """Gives the followed objects and the random generators what they had. It may come again."""
        if (resumed := self.resumed) is None or self._has_updated:
            return
        self.apply_settings(source)
        source.followed.load_position(resumed.document["followed"]["position"])
        random_state.restore(resumed.document.get("random", {}), source.runtime.device)

    def apply_settings(self, source: CheckpointSource) -> None:
        """The part of `apply_resumed` that a new scheduler needs."""
        if self.resumed is not None and not self._has_updated:
            assert source.optimizer is not None
            source.followed.load_settings(source.optimizer, copy.deepcopy(self.resumed.settings))

    def before_forward(self) -> None:
        marks, self._marks = self._marks, None
        if marks is not None and (handle := marks.first_written()):
            raise RuntimeError(
                f"{handle.label} was written between the start of the engine and its first step, "
                "which in a restarted job would overwrite the snapshot. With "
                f"{self._name}, set the weights before the "
                "engine starts, or with load_checkpoint"
            )

    def before_backward(self, source: CheckpointSource) -> None:
        if source.runtime.mesh.stages == 1:  # Stages can meet only in an update.
            self._note_settings(source)

    def before_update(self, source: CheckpointSource) -> None:
        """Collective."""
        if self._awaits_load:
            raise recovery.lost_state(self._notes, [f"{self._notes.began_from!r} was not loaded"])
        self._note_settings(source)

    def _note_settings(self, source: CheckpointSource) -> None:
        if (begun := self._begun) is None or "settings" in begun:
            return
        assert source.optimizer is not None
        start, own = time.monotonic(), source.followed.settings(source.optimizer)
        stages = AllRanks(source.runtime, _LABEL).of_stages(own)
        begun["settings"] = copy.deepcopy(stages)
        self._notes.snapshots = [*filter(None, [self._whole]), begun]
        self._file.write(self._notes)
        self._foreground_s += time.monotonic() - start

    def after_update(self, source: CheckpointSource, progress: Stateful, steps: int) -> None:
        """Collective. `steps` is the adapter's count, which `progress` has too."""
        ranks = AllRanks(source.runtime, _LABEL)
        if not self._has_updated:
            _check_scheduler(source)
        self._has_updated = Snapshots.are_in_use = True
        self._serial += 1
        if begun := self._begun:
            self._begun = None
            # A script may have caught its failure.
            if all(ranks.exchange([self._memory[begun["generation"]].tag() == _tag_of(begun)])):
                self._whole = begun
                self._note_trained(source, begun["steps"])
        if self._schedule.is_due(steps, self._cost_s, ranks.exchange):
            self._begin(source, progress, steps)

    def _cost_s(self) -> float:
        whole = self._whole
        return self._foreground_s + (self._memory[whole["generation"]].seconds() if whole else 0)

    @in_range("snapshot")
    def _begin(self, source: CheckpointSource, progress: Stateful, steps: int) -> None:
        self._schedule.begin_snapshot()
        start, generation = time.monotonic(), 1 - self._whole["generation"] if self._whole else 0
        entry = {"serial": self._serial, "steps": steps, "generation": generation}
        own = {"followed": {"serial": self._serial, "position": source.followed.position()}}
        save.write(source, None, progress, self._target_of(entry), own, in_background=True)
        self._begun, self._foreground_s = entry, time.monotonic() - start

    def _note_trained(self, source: CheckpointSource, steps: int) -> None:
        if not self._notes.trained:
            self._notes.trained = max(steps, 1)
            self._publish(source)

    def _publish(self, source: CheckpointSource) -> None:
        self._file.write(self._notes)
        if source.runtime.mesh.rank == 0:
            self._rendezvous.write(self._notes)

    def before_save(
        self,
        source: CheckpointSource,
        directory: bytes,
        tag: bytes,
        client_state: Mapping[str, Any],
    ) -> dict[str, Any]:
        """Notes a checkpoint. Returns what this rank's document needs for a restart from it."""
        if not self._has_updated:  # The script will save it again after a restart.
            return {}
        assert source.optimizer is not None
        final = self.final_directory(Path(os.fsdecode(directory)).absolute())
        place = {"directory": os.fsencode(final), "tag": tag}
        self._notes.add_checkpoint(serial=self._serial, **place)
        self._notes.uses_client_state |= bool(client_state)
        self._publish(source)
        position, settings = source.followed.position(), source.followed.settings(source.optimizer)
        return {"followed": {"serial": self._serial, "position": position, "settings": settings}}

    def instead_of_load(
        self, source: CheckpointSource, with_progress: bool
    ) -> tuple[str, dict[str, Any]] | None:
        """What `load_checkpoint` returns if it must leave a restored state as it is.

        Before its first step, a restarted script makes the loads that the restored state has had.
        """
        if (resumed := self.resumed) is None or self._has_updated:
            return None
        client_state = resumed.document.get(
            "client_state", resumed.document["followed"]["position"]
        )
        if with_progress and client_state is None and self._notes.uses_client_state:
            if source.runtime.mesh.rank == 0:
                logger.warning(
                    "loading the checkpoint in place of %s, which has no client_state for the "
                    "script to go on from. To keep one there, pass it to shardline.resume",
                    resumed.path,
                )
            return None
        self.apply_resumed(source)
        return resumed.path, client_state or {}

    def after_load(self, source: CheckpointSource, path: str, with_progress: bool) -> None:
        """A job that loses its snapshots may start again from what its script loads by itself."""
        self.accept_weights(source)
        if with_progress and not self._has_updated:
            self.resumed, self._awaits_load = None, False
            self._notes.began_from = path

    def accept_weights(self, source: CheckpointSource) -> None:
        """What has been written so far is part of a load."""
        if self._marks is not None:
            self._marks = WeightMarks(source.handles)


def _tag_of(entry: recovery.Entry) -> str:
    return f"the snapshot of step {entry['steps']} (update {entry['serial']} of the job)"


def _check_scheduler(source: CheckpointSource) -> None:
    """torch's schedulers leave this key in the groups."""
    assert source.optimizer is not None
    is_scheduled = any("initial_lr" in group for group in source.optimizer.param_groups)
    if is_scheduled and source.followed.scheduler is None:
        raise RuntimeError(
            "the optimizer has a scheduler that the snapshots do not know, and which would start "
            "anew after a restart. Pass it to shardline.resume before the first step"
        )
