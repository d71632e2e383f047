"""Puts the engine's code around a method of a model or an optimizer."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

# A method of the owner's class, with the owner and the caller's arguments.
Call = functools.partial[Any]


class StandIn:
    """Gives each call to `run`, a bound method, until it is removed as a hook's handle is."""

    def __init__(self, owner: object, name: str, run: Callable[[str, Call], Any]) -> None:
        self._owner: Callable[[], Any] = weakref.ref(owner)
        self._run = weakref.WeakMethod(run)
        self.__name__, self.__doc__ = name, getattr(type(owner), name).__doc__
        vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (owner := self._owner()) is None:
            return None
        call = functools.partial(getattr(type(owner), self.__name__), owner, *args, **kwargs)
        return call() if (run := self._run()) is None else run(self.__name__, call)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the owner has no engine."""
        owner = self._owner()
        return functools.partial, (getattr(type(owner), self.__name__), owner)

    def remove(self) -> None:
        if (owner := self._owner()) is not None and vars(owner).get(self.__name__) is self:
            del vars(owner)[self.__name__]


def sets_to_none(zero_grad: Call) -> bool:
    """A subclass's `zero_grad` may have another default for `set_to_none`, or no such argument."""
    if len(zero_grad.args) > 1:
        return bool(zero_grad.args[1])
    declared = inspect.signature(zero_grad).parameters.get("set_to_none")
    return bool(zero_grad.keywords.get("set_to_none", declared is None or declared.default))
