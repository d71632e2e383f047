"""Keeps an optimizer from starting anew unasked, after `destroy` has freed its state.

The mark is an entry of `optimizer.state`. So whatever clears or replaces the state removes it, and
a `state_dict` or a checkpoint of the lost state has it too.
"""

from typing import Any

from torch.optim import Optimizer

from shardline._optim.step_call import calls_hooks

_KEY = "shardline_lost_state"


def mark(optimizer: Optimizer) -> None:
    state: Any = optimizer.state
    state[_KEY] = {"freed_by": "engine.destroy()"}
    # For a step that no engine makes.
    if calls_hooks(optimizer) and check not in optimizer._optimizer_step_pre_hooks.values():
        optimizer.register_step_pre_hook(check)


def unmark(optimizer: Optimizer) -> None:
    if isinstance(state := vars(optimizer).get("state"), dict):
        dict.pop(state, _KEY, None)


def check(optimizer: Optimizer, *_: Any) -> None:
    """Raises if it is marked, unless the user has assigned state to its parameters since."""
    state = vars(optimizer).get("state")
    if not isinstance(state, dict) or not dict.__contains__(state, _KEY):
        return
    if not any(state.get(param) for group in optimizer.param_groups for param in group["params"]):
        raise RuntimeError(
            f"engine.destroy() has freed the state of this {type(optimizer).__name__}, so the "
            "update would start it anew. To go on, load a checkpoint, or a state_dict() that was "
            "taken before destroy(). To start anew, call optimizer.state.clear()"
        )
    unmark(optimizer)
