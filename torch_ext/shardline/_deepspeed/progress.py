"""How far training has come, as DeepSpeed counts it."""

import dataclasses
from collections.abc import Callable
from typing import Any

from shardline._deepspeed.data_loader import DeepSpeedDataLoader
from shardline._session.session import Session

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")


@dataclasses.dataclass
class MicroSteps:
    """Counts micro-batches, and so tells a session where its accumulation windows end."""

    window: int
    managed: bool = True  # Otherwise each call of `step` ends a window.
    count: int = 0
    origin: int = 0  # The count at which a window of the present length has begun.
    updates: int = 0
    passes: int = 0  # The calls of `backward` since the last update.
    forced_boundary: bool | None = None
    syncs: bool = True  # It is false inside `no_sync`.
    # From a framework that ends the windows itself, with or without a backward pass.
    framework_boundary: Callable[[], bool] | None = None

    def is_boundary(self) -> bool:
        """Whether a `step` now would update."""
        if self.forced_boundary is not None:
            return self.forced_boundary
        if self.framework_boundary is not None:
            return self.framework_boundary()
        return not self.managed or self.unfinished() + 1 == self.window

    def is_last_pass(self) -> bool:
        return self.syncs and self.managed and self.is_boundary()

    def restart(self) -> None:
        self.count, self.passes = self.count_at_start(), 0

    def unfinished(self) -> int:
        """The micro-batches that the open window has had."""
        return (self.count - self.origin) % self.window if self.managed else self.passes

    def count_at_start(self) -> int:
        return self.count - self.unfinished() if self.managed else self.count

    def end(self) -> int:
        """After an update. Returns the micro-batches that count for it."""
        micro_batches = self.window if self.managed else self.passes or self.window
        self.count, self.passes = self.count + 1, 0
        self.updates += 1
        return micro_batches

    def resize(self, window: int) -> None:
        self.window, self.origin = window, self.count


@dataclasses.dataclass
class Progress:
    """What a checkpoint holds of an engine's counters and its place in the data.

    A checkpoint holds no gradients, so both are those of the start of the accumulation window.
    """

    engine: Any  # It has the counters and `training_dataloader`, which scripts may assign.
    micro_steps: MicroSteps

    def state_dict(self) -> dict[str, Any]:
        steps = self.micro_steps
        state = {name: getattr(self.engine, name) for name in _COUNTERS}
        state |= {"micro_steps": steps.count_at_start(), "accumulation_steps": steps.window}
        if (loader := self.engine.training_dataloader) is not None:
            state["data"] = loader._position(unfinished_batches=steps.unfinished())
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "global_steps" in state:
            for name in _COUNTERS:
                setattr(self.engine, name, state[name])
            window = self.micro_steps.window
            same = state.get("accumulation_steps") == window
            count = state["micro_steps"] if same else window * state["global_steps"]
            self.micro_steps.count = self.micro_steps.origin = count
        if self.engine.training_dataloader is not None and "data" in state:
            self.engine.training_dataloader._resume(**state["data"])


def follow_assignment(session: Session[MicroSteps], name: str, value: Any) -> None:
    """A scheduler or a loader that a script gives its engine gets what a restart has restored."""
    start = session.snapshots.start if session.snapshots else None
    if name == "lr_scheduler":
        session.followed.scheduler = value
        if start is not None:
            start.apply_settings(session)
    elif name == "training_dataloader" and isinstance(value, DeepSpeedDataLoader):
        if start is not None and start.resumed is not None and "data" in start.resumed.common:
            value._resume(**start.resumed.common["data"])
