"""Keeps autocast's copies of sharded weights from staying whole until the backward pass.

Autograd and autocast's cache both keep such a copy, which would add up to the whole model on every
rank. So the copy is a sharded tensor too, which is made anew from the weight whenever it is needed.

A loss's own cast of a weight that travels as codes is one too. Each use of it then chooses between
the decoded and the exact values, as a use of the weight does.
"""

from typing import Any, NoReturn

import torch

from shardline._params.base_handle import BaseHandle
from shardline._params.handle import ParamHandle


class CastHandle(BaseHandle):
    """A cast takes memory of its own for good when it is written, or its weight is."""

    reads_alone = False

    def __init__(self, weight: ParamHandle, source: Any, dtype: torch.dtype) -> None:
        """`source` is a view of the weight, which no graph refers to."""
        super().__init__(
            weight.connection, weight.mesh, -1, weight.name, dtype, weight.device, key=id(self)
        )
        self.weight, self.coded = weight, weight.coded
        self._source = source
        self._version = weight.param._version
        self._next_node = torch._C._autograd._get_sequence_nr()
        self.register()

    def is_current(self) -> bool:
        return self.weight.param._version == self._version

    def may_serve(self, nodes: range) -> bool:
        """Whether these nodes of autograd may use it. Autocast reuses a trained weight's cast."""
        return self._next_node in nodes or self.weight.param.requires_grad

    def compute(self, decoded: bool = True) -> torch.Tensor:
        """Collective, as that read of the weight is. The cast, with the source's shape."""
        if not self.is_current():
            raise RuntimeError(
                f"the cast of {self.label} is from before the weight's last update, and was "
                "not kept. Leave the autocast block before the step, and run the forward pass "
                "again. To keep a cast of your own, clone it"
            )
        with torch.no_grad():
            cast = torch.empty_like(self._source, dtype=self.dtype)
            if not self.coded or self._source._snapshot is not None:
                return cast.copy_(self._source)
            with self.weight.held(decoded) as whole:
                return cast.copy_(self._source._within(whole))

    def acquire(self) -> torch.Tensor:
        return flat(self.compute(decoded=False)) if self.coded else self.acquire_decoded()

    def acquire_decoded(self) -> torch.Tensor:
        return self.binding.memory if self.binding.memory is not None else flat(self.compute())

    def release(self) -> None:
        pass

    def attach(self) -> None:
        if self.binding.memory is None and self.is_current():
            self.binding.attach(self.acquire_decoded(), True, None)

    def keep(self) -> None:
        """Collective, unless the weight's unit is held or a write to it is open."""
        binding = self.binding
        if binding.snapshot is None and self.is_current():
            binding.snapshot = self.acquire_decoded()
            binding.attach(binding.snapshot, True, None)

    def begin_write(self) -> torch.Tensor:
        self.binding.snapshot = whole = self.acquire()
        self.binding.attach(whole, True, None)
        return whole

    def end_write(self, written: bool) -> None:
        pass

    def broadcast(self, tensor: torch.Tensor, root: int, label: str) -> NoReturn:
        raise RuntimeError(f"the cast of {self.label} is no parameter")

    def commit_writes(self) -> None:
        pass


def flat(dense: torch.Tensor) -> torch.Tensor:
    return dense.as_strided((dense.numel(),), (1,))
