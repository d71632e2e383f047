"""Keeps a session's state in memory that outlives its ranks, on their own hosts and on others.

A snapshot is a checkpoint in one of two *generations* of that memory. It goes through these steps:

1. At the end of an update the ranks begin it, and a thread writes it beside the next step.
2. When that step's backward pass begins, each rank adds it to its notes, with the settings of that
   moment. So a job that goes on from there does not skip what the loop does after an update, as
   to step a scheduler or to save. If the loop has written a weight, the snapshot is not noted.
3. The next update waits for the thread. Only then may a later one overwrite the other generation.

A restarted job takes a snapshot that is in some rank's notes and of which every file has a copy.
"""

import copy
import gc
import os
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from shardline import _native
from shardline._checkpoint import recovery, save
from shardline._checkpoint.all_ranks import AllRanks
from shardline._checkpoint.job_notes import NotesFile, RendezvousNotes
from shardline._checkpoint.script_start import ScriptStart
from shardline._checkpoint.snapshot_schedule import Schedule
from shardline._checkpoint.source import CheckpointSource, Load, Stateful
from shardline._job.kept_memory import KeptMemory
from shardline._job.mesh import Mesh
from shardline._options import Options
from shardline._params.weight_marks import WeightMarks
from shardline._util.profiling import in_range

_LABEL = "the start of a snapshot"
_MOST_SPOILT = 3
_ONE_MODEL = "{} is for a job that trains one model, once and on all its ranks"

_live: "weakref.WeakSet[Snapshots]" = weakref.WeakSet()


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
        raise ValueError(_ONE_MODEL.format(name))


def start_snapshots(source: CheckpointSource, progress: Stateful) -> "Snapshots | None":
    """Collective. A model that does not train has none."""
    options = source.runtime.options
    if options.snapshot_steps is None or source.optimizer is None:
        return None
    if _live:
        gc.collect()
    if _live:
        raise ValueError(_ONE_MODEL.format(options.name("snapshot_steps")))
    return Snapshots(source, progress)


class Snapshots:
    """Its session passes itself to each method, so that the two form no cycle."""

    are_in_use = False  # Whether any session of this process has taken one.

    def __init__(self, source: CheckpointSource, progress: Stateful) -> None:
        """Collective. Restores the job's newest state, if it has one."""
        kept, every_steps = KeptMemory.find(), source.runtime.options.snapshot_steps
        assert kept is not None and every_steps is not None
        self._schedule = Schedule(every_steps)
        self._host = int(kept.host[:15], 16)
        self._file, self._rendezvous = NotesFile(kept.notes), RendezvousNotes()
        with AllRanks(source.runtime, _LABEL).together():
            self._memory = [_native.MemoryFile(path) for path in kept.generations]
            own = self._file.read()
        self._notes = recovery.gather_notes(source, own, self._rendezvous)
        self._serial = self._notes.last_serial()
        resumed = recovery.recover(source, progress, self._notes, self._target_of)
        self.start: ScriptStart | None = ScriptStart(self._notes, resumed)  # Until an update.
        self.start.apply(source)

        # The newest that is known to be whole, and one that has been begun since.
        self._whole = resumed.snapshot if resumed else None
        self._begun: recovery.Entry | None = None
        self._spoilt = 0  # How many in a row have missed a write.
        self._foreground_s = 0.0
        self._notes.snapshots = [self._whole] if self._whole else []
        self._file.write(self._notes)
        # The weights as the state that a restart would have has them, until the next pass.
        self._marks: WeightMarks | None = WeightMarks(source.handles)
        self._entries: dict[str, bytes] = {}  # The same for `client_state`.
        # For an adapter that renames the directory of a checkpoint once it is whole.
        self.final_directory: Callable[[Path], Path] = lambda directory: directory
        _live.add(self)

    @property
    def is_under_way(self) -> bool:
        """Whether the last update has begun one."""
        return self._begun is not None

    def _target_of(self, entry: recovery.Entry) -> _native.CheckpointTarget:
        memory, tag = self._memory[entry["generation"]], _tag_of(entry)
        return _native.CheckpointTarget(tag=tag, memory=memory, host=self._host)

    def before_forward(self, source: CheckpointSource) -> None:
        marks, self._marks = self._marks, None
        if marks is None:
            return
        name = source.runtime.options.name("snapshot_steps")
        if (handle := marks.first_written()) and self.start is not None:
            raise RuntimeError(
                f"{handle.label} was written between the start of the engine and its first step, "
                f"which in a restarted job would overwrite the snapshot. With {name}, set "
                "the weights before the engine starts, or with load_checkpoint"
            )
        entries = source.followed.plain_entries() if self.start is None else {}
        changed = [key for key, value in entries.items() if self._entries.get(key) != value]
        if not handle and not changed:
            self._spoilt = 0
            return
        self._spoil()
        self._spoilt += 1
        if self._spoilt == _MOST_SPOILT:
            what = handle.label if handle else f"client_state[{changed[0]!r}]"
            when = "in a post-step hook of the optimizer" if handle else "just before the update"
            raise RuntimeError(
                f"{what} is written after each update, which a snapshot would miss. With "
                f"{name}, write it {when}"
            )

    def _spoil(self) -> None:
        """The state has changed since the snapshot began, which must not count then."""
        if self._begun is not None and "settings" not in self._begun:
            self._begun["is_spoilt"] = True

    def before_backward(self, source: CheckpointSource) -> None:
        if source.runtime.mesh.stages == 1:  # Stages can meet only in an update.
            self._note_settings(source)

    def before_update(self, source: CheckpointSource) -> None:
        """Collective."""
        if self.start is not None:
            self.start.end(source)
        self._note_settings(source)

    def _note_settings(self, source: CheckpointSource) -> None:
        if (begun := self._begun) is None or "settings" in begun:
            return
        assert source.optimizer is not None
        start, own = time.monotonic(), source.followed.settings(source.optimizer)
        stages = AllRanks(source.runtime, _LABEL).of_stages(own)
        begun["settings"] = copy.deepcopy(stages)
        if "is_spoilt" in begun:
            return
        self._notes.snapshots = [*filter(None, [self._whole]), begun]
        self._file.write(self._notes)
        self._foreground_s += time.monotonic() - start

    def after_update(self, source: CheckpointSource, progress: Stateful, steps: int) -> None:
        """Collective. `steps` is the adapter's count, which `progress` has too."""
        ranks = AllRanks(source.runtime, _LABEL)
        self.start, self._marks, Snapshots.are_in_use = None, None, True
        self._serial += 1
        if begun := self._begun:
            self._begun = None
            # A script may have caught its failure.
            is_there = self._memory[begun["generation"]].tag() == _tag_of(begun)
            if all(ranks.exchange([is_there and "is_spoilt" not in begun])):
                self._whole = begun
                self._note_trained(source, begun["steps"])
            else:
                self._schedule.hurry()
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
        self._marks, self._entries = WeightMarks(source.handles), source.followed.plain_entries()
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
        has_state: bool,
        is_whole: bool,
    ) -> dict[str, Any]:
        """Notes a checkpoint. Returns what this rank's document needs for a restart from it.

        It `has_state` if it has a `client_state`, and `is_whole` if it has the frozen parameters.
        """
        self._notes.uses_client_state |= has_state
        is_untrained = self._serial == 0 or (self.start is not None and self.start.awaits_load)
        if is_untrained or (self._notes.began_from and not is_whole):
            return {}  # What it lacks would come from a load, which a restored job leaves out.
        assert source.optimizer is not None
        final = self.final_directory(Path(os.fsdecode(directory)).absolute())
        self._notes.add_checkpoint(serial=self._serial, directory=os.fsencode(final), tag=tag)
        self._publish(source)
        position, settings = source.followed.position(), source.followed.settings(source.optimizer)
        return {"followed": {"serial": self._serial, "position": position, "settings": settings}}

    def instead_of_load(
        self, source: CheckpointSource, load: Load
    ) -> tuple[str, dict[str, Any]] | None:
        """As `ScriptStart.instead_of`."""
        return None if self.start is None else self.start.instead_of(source, load)

    def after_load(self, source: CheckpointSource, load: Load, path: str | None) -> None:
        """`path` is None if it has found nothing."""
        if self.start is not None:
            self.start.after(load, path)
            self.accept_weights(source)
        elif path is not None:  # The run has gone back, and what it saves from now on is newer.
            self._spoil()
            self._schedule.hurry()
            self._serial, self._marks = self._serial + 1, None

    def accept_weights(self, source: CheckpointSource) -> None:
        """What has been written so far is part of a load."""
        if self._marks is not None:
            self._marks = WeightMarks(source.handles)


def _tag_of(entry: recovery.Entry) -> str:
    return f"the snapshot of step {entry['steps']} (update {entry['serial']} of the job)"
