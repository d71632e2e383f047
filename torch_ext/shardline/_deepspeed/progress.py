"""How far training has come, as DeepSpeed counts it."""

import dataclasses
from collections.abc import Callable
from typing import Any

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")


@dataclasses.dataclass
class MicroSteps:
    """Counts micro-batches, and so tells a session where its accumulation windows end."""

    window: int
    count: int = 0
    forced_boundary: bool | None = None
    syncs: bool = True  # It is false inside `no_sync`.
    # From a framework that ends the windows itself, with or without a backward pass.
    framework_boundary: Callable[[], bool] | None = None

    def is_boundary(self) -> bool:
        if self.forced_boundary is not None:
            return self.forced_boundary
        if self.framework_boundary is not None:
            return self.framework_boundary()
        return (self.count + 1) % self.window == 0

    def is_last_pass(self) -> bool:
        return self.syncs and self.is_boundary()

    def restart(self) -> None:
        self.count -= self.count % self.window


@dataclasses.dataclass
class Progress:
    """What a checkpoint holds of an engine's counters and its place in the data.

    A checkpoint holds no gradients, so both are those of the start of the accumulation window.
    """

    engine: Any  # It has the counters and `training_dataloader`, which scripts may assign.
    micro_steps: MicroSteps

    def state_dict(self) -> dict[str, Any]:
        count, window = self.micro_steps.count, self.micro_steps.window
        state = {name: getattr(self.engine, name) for name in _COUNTERS}
        state |= {"micro_steps": count - count % window, "accumulation_steps": window}
        if (loader := self.engine.training_dataloader) is not None:
            state["data"] = loader._position(unfinished_batches=count % window)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "global_steps" in state:
            for name in _COUNTERS:
                setattr(self.engine, name, state[name])
            window = self.micro_steps.window
            same = state.get("accumulation_steps") == window
            count = state["micro_steps"] if same else window * state["global_steps"]
            self.micro_steps.count = count
        if self.engine.training_dataloader is not None and "data" in state:
            self.engine.training_dataloader._resume(**state["data"])
