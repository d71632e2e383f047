"""What a script does between the start of its engine and its first update.

A restarted script does all that again, after its state has been restored: it makes a scheduler,
seeds its generators, and loads what the job once began from. None of it may undo that state.
"""

import copy
from typing import Any

from shardline._checkpoint.job_notes import Notes
from shardline._checkpoint.recovery import Resumed, lost_state
from shardline._checkpoint.source import CheckpointSource, Load
from shardline._optim import random_state
from shardline._util.logging import logger

_NO_STATE = (
    "A snapshot lacks the client_state that this script saves. To keep that there too, pass it to "
    "shardline.resume"
)


class ScriptStart:
    def __init__(self, notes: Notes, resumed: Resumed | None) -> None:
        self.resumed = resumed
        # A job that has lost its state may still go on from what its script loads by itself.
        self.awaits_load = resumed is None and bool(notes.trained)
        self._notes = notes

    def apply(self, source: CheckpointSource) -> None:
        """Gives the followed objects and the generators what they had. It may come again."""
        if (resumed := self.resumed) is None:
            return
        self.apply_settings(source)
        position = resumed.document["followed"]["position"]
        source.followed.load_position(
            position, resumed.common["world_size"] == source.runtime.mesh.size
        )
        random_state.restore(resumed.document.get("random", {}), source.runtime.device)

    def apply_settings(self, source: CheckpointSource) -> None:
        """The part of `apply` that a new scheduler needs."""
        if self.resumed is not None:
            assert source.optimizer is not None
            source.followed.load_settings(source.optimizer, copy.deepcopy(self.resumed.settings))

    def instead_of(self, source: CheckpointSource, load: Load) -> tuple[str, dict[str, Any]] | None:
        """What `load_checkpoint` returns if it must leave the restored state as it is."""
        if (resumed := self.resumed) is None:
            if load.key not in self._notes.first_loads:
                self._notes.first_loads.append(load.key)
            return None
        # After a snapshot there is always a step to come. After a checkpoint the loop may be over,
        # and a load that the job did not begin with is then one that the script means.
        if resumed.snapshot is None and load.key not in self._notes.first_loads:
            return None
        state = resumed.document.get("client_state", resumed.document["followed"]["position"])
        if load.with_progress and state is None and self._notes.uses_client_state:
            if source.runtime.mesh.rank == 0:
                logger.warning("loading the checkpoint in place of %s. %s", resumed.path, _NO_STATE)
            return None
        self.apply(source)
        return resumed.path, state or {}

    def after(self, load: Load, path: str | None) -> None:
        """`path` is None if the load has found nothing."""
        if path is not None:
            self._notes.began_from = path
            if load.with_progress:
                self.resumed, self.awaits_load = None, False
        elif self.resumed is not None and self.resumed.snapshot is not None:
            raise RuntimeError(f"there is no checkpoint, only {self.resumed.path}. {_NO_STATE}")

    def end(self, source: CheckpointSource) -> None:
        """Before the first update."""
        if self.awaits_load:
            raise lost_state(self._notes, [f"{self._notes.began_from!r} was not resumed from"])
        assert source.optimizer is not None
        # torch's schedulers leave this key in the groups.
        is_scheduled = any("initial_lr" in group for group in source.optimizer.param_groups)
        if is_scheduled and source.followed.scheduler is None:
            raise RuntimeError(
                "the optimizer has a scheduler that the snapshots do not know, and which would "
                "start anew after a restart. Pass it to shardline.resume before the first step"
            )
