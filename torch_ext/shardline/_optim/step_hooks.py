"""Calls the user's hooks on an optimizer whose own `step` does not run."""

import itertools
from collections.abc import Callable, Iterable

from torch.optim import Optimizer


def call_step_hooks(optimizers: Iterable[Optimizer], when: str) -> None:
    """`when` is "pre" or "post"."""
    for optimizer in optimizers:
        for hook in itertools.filterfalse(_is_ours, _hooks_of(optimizer, when)):
            hook(optimizer, (optimizer,), {})


def _hooks_of(optimizer: Optimizer, when: str) -> list[Callable[..., object]]:
    return list(getattr(optimizer, f"_optimizer_step_{when}_hooks").values())


def _is_ours(hook: object) -> bool:
    return getattr(getattr(hook, "func", hook), "__module__", "").startswith("shardline.")
