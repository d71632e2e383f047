"""Puts off the multiplication of gradients by a number, as in clipping and unscaling."""

import torch

from shardline import _native
from shardline._util.bridge import from_capsule, to_capsule

# A factor above 1 could overflow where the norm does not show it, and a tiny one is no fp32 number.
_LEAST, _MOST = 1e-20, 1.0


class GradientFactors:
    """What each of the engine's gradients is yet to be multiplied by, by the parameter's index.

    The update applies one factor to all gradients for free. So the usual case, in which they all
    have the same, never costs a pass over their shards. No call here takes another rank.
    """

    def __init__(self, native: _native.Engine) -> None:
        self._native = native
        self._factors: dict[int, float] = {}
        self._of_update = 1.0

    def __getitem__(self, index: int) -> float:
        return self._factors.get(index, 1.0)

    def multiply(self, index: int, factor: float) -> bool:
        """Returns False if the caller must multiply the values itself."""
        if not _LEAST <= (product := self[index] * factor) <= _MOST:
            return False
        self._factors[index] = product
        return True

    def forget(self, index: int) -> None:
        """For a gradient that has been replaced or dropped."""
        self._factors.pop(index, None)

    def forget_all(self) -> None:
        self._factors.clear()

    def apply(self) -> None:
        """Before a backward pass adds to the gradients."""
        while self._factors:
            self._rewrite(*self._factors.popitem())

    def leave_to_update(self, present: list[int]) -> None:
        """The update takes the largest factor, and the other gradients are shrunk to fit it."""
        common = max(map(self.__getitem__, present), default=1.0)
        for index in present if self._factors else ():
            self._rewrite(index, self[index] / common)
            self._factors[index] = common
        if common != self._of_update:
            self._native.set_gradient_factor(common)
            self._of_update = common

    def _rewrite(self, index: int, factor: float) -> None:
        if factor != 1 and (capsule := self._native.read_gradient(index, False)) is not None:
            own = from_capsule(capsule, torch.float32)
            self._native.write_gradient(index, to_capsule(own.mul_(factor)))
