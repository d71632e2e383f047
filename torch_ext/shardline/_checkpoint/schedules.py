"""Reads and sets the state of a scheduler, and of the parameter groups that it changes."""

from typing import Any

from torch.optim import Optimizer

from shardline._checkpoint.optimizer_state import is_plain


def settings_of_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        {k: v for k, v in group.items() if k not in ("params", "param_names") and is_plain(v)}
        for group in optimizer.param_groups
    ]


def _is_scheduler(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "optimizer")


def scheduler_state(scheduler: Any) -> Any:
    """A warm-up may have the scheduler that follows it in its state, and either the optimizer."""
    if not isinstance(state := scheduler.state_dict(), dict):
        return state
    return {
        key: scheduler_state(value) if _is_scheduler(value) else value
        for key, value in state.items()
        if not isinstance(value, Optimizer)
    }


def load_scheduler(scheduler: Any, state: Any) -> None:
    for key, value in scheduler.state_dict().items() if isinstance(state, dict) else ():
        if isinstance(value, Optimizer):
            state = state | {key: value}
        elif _is_scheduler(value) and key in state:
            load_scheduler(value, state[key])
            state = state | {key: value}
    scheduler.load_state_dict(state)
