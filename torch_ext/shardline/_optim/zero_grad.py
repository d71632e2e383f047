"""The `zero_grad` of a model or an optimizer, which the session has to know of."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

# As `Session.zero_grad`.
_Runner = Callable[[Callable[[bool], None], bool], None]


class ZeroGrad:
    """Stands in for `owner.zero_grad` until it is removed, as a hook's handle is."""

    def __init__(self, owner: nn.Module | Optimizer, run: _Runner) -> None:
        self._owner: Callable[[], Any] = weakref.ref(owner)
        self._run = weakref.WeakMethod(run)
        vars(owner)["zero_grad"] = self

    def __call__(self, set_to_none: bool = True) -> None:
        if (owner := self._owner()) is not None:
            own_method = functools.partial(type(owner).zero_grad, owner)
            run = self._run()
            run(own_method, set_to_none) if run else own_method(set_to_none)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the owner has no engine."""
        owner = self._owner()
        return functools.partial, (type(owner).zero_grad, owner)

    def remove(self) -> None:
        if (owner := self._owner()) is not None and vars(owner).get("zero_grad") is self:
            del vars(owner)["zero_grad"]
