"""What `data_ptr()` gives for a weight that is not in memory."""

from collections.abc import Callable
from typing import Any, NoReturn

# Every whole weight of an engine starts at a multiple of this.
ALIGNMENT = 16


class Alignment:
    """Only `% 16` works, by which transformers' experts choose a kernel. Any other use raises."""

    def __init__(self, offset: int, refuse: Callable[[], NoReturn]) -> None:
        self._offset = offset
        self._refuse = refuse

    def __mod__(self, divisor: int) -> int:
        if ALIGNMENT % divisor:
            self._refuse()
        return self._offset % divisor

    def _use(self, *_: Any) -> NoReturn:
        self._refuse()

    __index__ = __int__ = __bool__ = __hash__ = __repr__ = __reduce__ = _use
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _use
    __add__ = __radd__ = __sub__ = __rsub__ = __and__ = __floordiv__ = _use
    _as_parameter_ = property(_use)  # For ctypes.
