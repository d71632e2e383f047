"""The hooks through which the engine takes a parameter's gradients, and the user's beside them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import unserializable_hook

from shardline._params.handle import ParamHandle

_Hook = Callable[[torch.Tensor], None]
_REDUCERS = ("transformers.distributed.", "transformers.integrations.tensor_parallel")


def plain_gradient(handle: ParamHandle, gradient: torch.Tensor | None) -> torch.Tensor | None:
    """One of autograd's, as the dense local tensor that the engine takes."""
    if gradient is None:
        return None
    if gradient.requires_grad:
        raise RuntimeError(
            f"the gradient of {handle.label} is averaged over the ranks, and cannot keep the "
            "graph that backward(create_graph=True) makes. Take such gradients with "
            "torch.autograd.grad(..., create_graph=True)"
        )
    local: torch.Tensor = handle.to_local(gradient)
    return local if local.layout == torch.strided else local.to_dense()


class _Postponed:
    """Takes the place of a user's post-accumulate hook, so that autograd does not call it."""

    def __init__(self, hook: _Hook) -> None:
        self.hook = hook

    def __call__(self, param: torch.Tensor) -> None:
        pass


class GradientHooks:
    """Calls `before(gradient)` and `after(param)` around autograd's writing of `param.grad`.

    The user's own post-accumulate hooks expect the averaged gradient, which exists only after the
    pass. So they wait for `run_users`. But transformers' tensor parallelism has one that sums the
    gradient over its ranks, which `run_reducers` calls for each of autograd's gradients.
    """

    def __init__(self, param: torch.Tensor, before: _Hook, after: _Hook) -> None:
        self._param = param
        self._reducers: dict[int, _Hook] = {}
        # A frozen parameter takes no hook, but keeps one, ready for when it is unfrozen.
        requires_grad = param.requires_grad
        param.requires_grad_()
        self._before = param.register_hook(unserializable_hook(before))
        self._after = param.register_post_accumulate_grad_hook(after)
        param.requires_grad_(requires_grad)
        # Ours, and any of the user's.
        self.before_hooks: Any = param._backward_hooks
        self.after_hooks: dict[int, Any] = param._post_accumulate_grad_hooks

    def put_ours_last(self) -> None:
        """So that the user's hooks see `param.grad`. Autograd does not heed `move_to_end`."""
        self.before_hooks[self._before.id] = self.before_hooks.pop(self._before.id)

    def postpone_users(self) -> None:
        for key, hook in list(self.after_hooks.items()):
            if (getattr(hook, "__module__", None) or "").startswith(_REDUCERS):
                self._reducers[key] = self.after_hooks.pop(key)
            elif key != self._after.id and not isinstance(hook, _Postponed):
                self.after_hooks[key] = _Postponed(hook)

    def run_reducers(self) -> None:
        for hook in self._reducers.values():
            hook(self._param)

    def run_users(self) -> None:
        self.postpone_users()
        for key, postponed in list(self.after_hooks.items()):
            if key != self._after.id:
                with torch.no_grad():
                    postponed.hook(self._param)

    def remove(self) -> None:
        self._before.remove()
        self._after.remove()
        for key, hook in self.after_hooks.items():
            self.after_hooks[key] = hook.hook if isinstance(hook, _Postponed) else hook
        self.after_hooks.update(self._reducers)
