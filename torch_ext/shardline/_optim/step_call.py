"""Runs the user's hooks on an optimizer's `step`, and the wrappers around it, as torch would."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

_TORCH = str(Path(torch.__file__).parent) + "/"

# It is given the arguments of `step` that are not None.
Region = Callable[[list[Any]], contextlib.AbstractContextManager[object]]


def without_torchs_wrappers(function: Any) -> Any:
    """torch wraps `step` for its hooks, for its schedulers, and to turn gradients off."""
    while hasattr(function, "__wrapped__") and is_torchs(function):
        function = function.__wrapped__
    return function


def is_torchs(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename.startswith(_TORCH)


def has_wrapper(optimizer: Optimizer) -> bool:
    """Whether the user has assigned to this object's `step`."""
    if (step := vars(optimizer).get("step")) is None:
        return False
    own = without_torchs_wrappers(type(optimizer).step)
    return without_torchs_wrappers(getattr(step, "__func__", step)) is not own


def _is_ours(hook: Any) -> bool:
    """Such a hook refuses a `step` that does not come from the engine."""
    return getattr(getattr(hook, "func", hook), "__module__", "").startswith("shardline.")


def has_hooks(optimizer: Optimizer) -> bool:
    """Whether there is any but the engine's."""
    own = [
        *getattr(optimizer, "_optimizer_step_pre_hooks", {}).values(),
        *getattr(optimizer, "_optimizer_step_post_hooks", {}).values(),
    ]
    return not all(map(_is_ours, own)) or bool(
        _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    )


def calls_hooks(optimizer: Optimizer) -> bool:
    """torch arranges that in the base class's constructor, which some wrappers do not call."""
    return hasattr(type(optimizer).step, "hooked") and "_optimizer_step_pre_hooks" in vars(
        optimizer
    )


def body_of_step(optimizer: Optimizer) -> Callable[[Optimizer], object] | None:
    """The class's `step` without the calls of hooks, or None if the two cannot be parted."""
    step: Any = type(optimizer).step
    if not (calls_hooks(optimizer) and is_torchs(step)):
        return None
    body: Callable[[Optimizer], object] = step.__wrapped__
    if hasattr(body, "hooked"):  # The user has put one of torch's decorators around the hooks.
        return None
    # A step that calls its parent's may call the hooks through that.
    inherited = [vars(kind).get("step") for kind in type(optimizer).__mro__]
    hooked = {without_torchs_wrappers(other) for other in inherited if hasattr(other, "hooked")}
    may_call = len(hooked) > 1 and not is_torchs(without_torchs_wrappers(step))
    return None if may_call and has_hooks(optimizer) else body


@contextlib.contextmanager
def around_step(optimizer: Optimizer, region: Region, is_fused: bool) -> Iterator[None]:
    """Inside it, `region` goes around the body of `step`: within its wrappers and its hooks."""
    depth = 0  # A subclass's step may call its parent's.

    def before(_: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        nonlocal depth
        depth += 1
        if depth == 1:
            given = [value for value in (*args[1:], *kwargs.values()) if value is not None]
            entered.enter_context(region(given))

    def after(*_: Any) -> None:
        nonlocal depth
        depth -= 1
        if depth == 0:
            entered.close()

    with (
        contextlib.ExitStack() as entered,
        optimizer.register_step_pre_hook(before),
        optimizer.register_step_post_hook(after),
    ):
        hooks = optimizer._optimizer_step_post_hooks
        for key in list(hooks)[:-1]:  # Ours goes first.
            hooks[key] = hooks.pop(key)
        first = optimizer._optimizer_step_pre_hooks
        guards = [key for key, hook in first.items() if _is_ours(hook) and hook is not before]
        lifted = {key: first.pop(key) for key in guards if is_fused}
        try:
            yield
        finally:
            first.update(lifted)
