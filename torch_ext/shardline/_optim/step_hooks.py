"""Calls the user's hooks on an optimizer whose own `step` does not run."""

import contextlib
from collections.abc import Iterator

from torch.optim import Optimizer


@contextlib.contextmanager
def step_hooks(optimizer: Optimizer | None) -> Iterator[None]:
    """Calls them around the block, which stands for the step."""
    _call(optimizer, "_optimizer_step_pre_hooks")
    yield
    _call(optimizer, "_optimizer_step_post_hooks")


def _call(optimizer: Optimizer | None, hooks: str) -> None:
    for hook in list(getattr(optimizer, hooks).values()) if optimizer else ():
        if not getattr(getattr(hook, "func", hook), "__module__", "").startswith("shardline."):
            hook(optimizer, (optimizer,), {})
