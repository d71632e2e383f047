"""The `zero_grad` of a model or an optimizer, whose own would leave the engine's gradients."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer


class ZeroGrad:
    """Stands in for `owner.zero_grad` until it is removed, as a hook's handle is."""

    def __init__(self, owner: nn.Module | Optimizer, discard: Callable[[], None]) -> None:
        self._owner: Callable[[], Any] = weakref.ref(owner)
        self._discard = weakref.WeakMethod(discard)
        vars(owner)["zero_grad"] = self

    def __call__(self, set_to_none: bool = True) -> None:
        if (discard := self._discard()) is not None:
            discard()
        if (owner := self._owner()) is not None:  # For parameters that the engine does not train.
            type(owner).zero_grad(owner, set_to_none)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the owner has no engine."""
        owner = self._owner()
        return functools.partial, (type(owner).zero_grad, owner)

    def remove(self) -> None:
        if (owner := self._owner()) is not None and vars(owner).get("zero_grad") is self:
            del vars(owner)["zero_grad"]
