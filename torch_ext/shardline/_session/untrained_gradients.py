"""The `.grad` of parameters that require a gradient and are not in the engine's optimizer."""

import torch

from shardline._params.handle import ParamHandle
from shardline._runtime.runtime import Runtime
from shardline._session.gradient_values import averaged_on_use, local_gradient
from shardline._session.shown_gradients import set_grad


class UntrainedGradients:
    """Each rank adds up its own, as autograd would. They are averaged only if someone uses them."""

    def __init__(self, runtime: Runtime, handles: list[ParamHandle]) -> None:
        self._runtime = runtime
        self._handles = dict.fromkeys(handles)
        self._arrived: set[ParamHandle] = set()  # Since the last `take_arrivals`.

    def remove(self, handle: ParamHandle) -> None:
        del self._handles[handle]

    def add(self, handle: ParamHandle, gradient: torch.Tensor) -> None:
        """It keeps `gradient`."""
        self._arrived.add(handle)
        old = handle.gradient
        if values := local_gradient(old, handle):
            values.add(gradient)
        else:
            set_grad(handle.param, handle.as_gradient(averaged_on_use(handle, gradient, plus=old)))

    def take_arrivals(self) -> list[int]:
        """Collective, if any requires a gradient. The indices of those that got one on some rank.

        The other ranks add zeros, so that all take part in the average.
        """
        wanted = [handle for handle in self._handles if handle.param.requires_grad]
        if wanted and self._runtime.ranks > 1:
            own = [int(handle in self._arrived) for handle in wanted]
            flags = self._runtime.native.exchange(own, "the gradients outside the optimizer")
            for place, handle in enumerate(wanted):
                if not own[place] and any(flags[place :: len(wanted)]):
                    self.add(handle, torch.zeros_like(handle.local, requires_grad=False))
        arrived, self._arrived = self._arrived, set()
        return [handle.index for handle in arrived]

    def drop(self) -> None:
        self._arrived.clear()
        for handle in self._handles:
            set_grad(handle.param, None)
