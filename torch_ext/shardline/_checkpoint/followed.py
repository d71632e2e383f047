"""The script's own objects that belong to a run's state, as `resume` registers them."""

import dataclasses
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

from torch.optim import Optimizer

from shardline._checkpoint import document, schedules


@dataclasses.dataclass
class Followed:
    """A loop steps its scheduler and its scaler after the optimizer, and draws its next batch after
    that. So there are two moments at which to read them, and two states.
    """

    is_registered: bool = False
    scheduler: Any = None
    scaler: Any = None
    client_state: MutableMapping[str, Any] | None = None
    # Gives what an adapter will look for in the settings.
    framework: Callable[[], Any] | None = None

    def position(self) -> dict[str, Any] | None:
        """This rank's own. It is read at the end of an update."""
        if self.client_state is None:
            return None
        entries = self.client_state.items()
        return {key: value.state_dict() if _has_state(value) else value for key, value in entries}

    def plain_entries(self) -> dict[str, bytes]:
        """For comparing those that have no state of their own."""
        entries = (self.client_state or {}).items()
        return {key: document.dumps(value) for key, value in entries if not _has_state(value)}

    def load_position(self, position: dict[str, Any] | None, is_same_size: bool = True) -> None:
        """Unless the job `is_same_size`, a rank may get the position of another."""
        if self.client_state is None:
            return
        for key, state in (position or {}).items():
            if _has_state(value := self.client_state.get(key)):
                if not is_same_size and isinstance(value, Iterable):
                    raise ValueError(
                        f"client_state[{key!r}] has one rank's place in the data, which would lose "
                        "or repeat samples now that the number of ranks has changed. Give "
                        "`shardline run` a fixed --num_nodes, or find the place from the step"
                    )
                self.client_state[key].load_state_dict(state)
            else:
                self.client_state[key] = state

    def settings(self, optimizer: Optimizer) -> dict[str, Any]:
        """The same on the ranks of a pipeline stage. They are read once the next step has begun."""
        settings: dict[str, Any] = {"groups": schedules.settings_of_groups(optimizer)}
        if hasattr(self.scheduler, "state_dict"):
            settings["scheduler"] = schedules.scheduler_state(self.scheduler)
        if self.scaler is not None:
            settings["scaler"] = self.scaler.state_dict()
        if self.framework is not None:
            settings["framework"] = self.framework()
        return settings

    def load_settings(self, optimizer: Optimizer, settings: dict[str, Any]) -> None:
        if self.scheduler is not None and "scheduler" in settings:
            schedules.load_scheduler(self.scheduler, settings["scheduler"])
        if self.scaler is not None and "scaler" in settings:
            self.scaler.load_state_dict(settings["scaler"])
        for group, saved in zip(optimizer.param_groups, settings["groups"], strict=True):
            group.update(saved)


def _has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
