"""Which parameters have been trained. Freezing one later does not undo that."""

from collections.abc import Iterable

from shardline._params.handle import ParamHandle

# An attribute of the parameter, which tells the model's next engine.
_MARK = "_shardline_trained"


class Trained:
    """The parameters whose values the script cannot rebuild. It is the same on all ranks."""

    def __init__(self, handles: Iterable[ParamHandle]) -> None:
        self._handles = {handle for handle in handles if _MARK in vars(handle.param)}

    def __contains__(self, handle: object) -> bool:
        return handle in self._handles

    def add(self, handles: Iterable[ParamHandle]) -> None:
        for handle in set(handles) - self._handles:
            self._handles.add(handle)
            vars(handle.param)[_MARK] = True
