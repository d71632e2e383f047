"""Scales a loss once, however many engines its backward pass goes through.

Each engine wants its gradients multiplied by its own loss scale, and divided by its own number of
micro-batches. The engine that starts a backward pass announces what it has done to the loss, and
each engine that gets a gradient converts from that.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardline._options import Options
from shardline._params.handle import find_handle
from shardline._util.autograd_graph import find_feeders

# Keys in the metadata of autograd's nodes.
_INNER, _UNSCALES = "shardline.mark_as_inner", "shardline.unscales"


@dataclasses.dataclass(eq=False)
class _Announcement:
    """What has been done to the loss of the backward pass that is running."""

    scaler: "LossScaler"
    scale: float
    weight: float = 1.0  # Any further factor.
    averaged: bool = True  # Whether engines are to divide it by their micro-batches.
    by_hook: bool = False  # A tensor from `LossScaler.scale` has announced itself.

    def __call__(self) -> None:
        """Autograd drops its callbacks when the pass ends or fails, and so ends this."""
        _withdraw(self)


# Autograd may run hooks on threads of its own, so this cannot belong to a thread.
_announced: list[Callable[[], _Announcement | None]] = []


def _running() -> list[_Announcement]:
    return [alive for reference in _announced if (alive := reference()) is not None]


def _withdraw(announcement: _Announcement) -> None:
    _announced[:] = [weakref.ref(other) for other in _running() if other is not announcement]


def _unscale_other_leaves(root: Any) -> None:
    """For tensors of no engine, such as an input. The hooks stay on the nodes."""
    for node in find_feeders(root):
        leaf = getattr(node, "variable", None)
        if leaf is not None and find_handle(id(leaf)) is None and _UNSCALES not in node.metadata:
            is_weight = isinstance(leaf, torch.nn.Parameter)
            node.metadata[_UNSCALES] = node.register_prehook(functools.partial(_unscale, is_weight))


def _unscale(is_weight: bool, gradients: tuple[torch.Tensor | None]) -> tuple[torch.Tensor] | None:
    if gradients[0] is None or not (running := _running()):
        return None
    gradient = gradients[0] / running[-1].scale
    return (running[-1].scaler.without_overflow(gradient) if is_weight else gradient,)


class LossScaler:
    """One session's side of that."""

    def __init__(self, options: Options, on_gpu: bool, divisor: int) -> None:
        """The engine divides the sum of the ranks' gradients by `divisor`."""
        self.enabled = options.scales_loss(on_gpu)
        self.loss_scale = options.loss_scale.initial if self.enabled else 1.0
        # A gradient that the engine does not hold has overflowed in this pass.
        self.overflowed = False
        # Whether a backward pass that the user starts is divided by the micro-batches.
        self.averages_users_passes = True
        self.passes = options.passes
        # A further factor on gradients, so that the engine's average over the ranks is their sum.
        self._over_ranks = divisor if options.sums_ranks else 1
        self._sums = options.reproducible  # Then the engine divides only in the update.
        self._own: _Announcement | None = None
        # The others that this one's losses have gone through.
        self._partners: weakref.WeakSet[LossScaler] = weakref.WeakSet()

    def weight(self, averaged: bool) -> float:
        """The factor that the engine wants on a gradient, apart from the loss scale."""
        if self._sums:
            return 1 if averaged else self.passes
        return 1 / self.passes if averaged else 1

    def _common_scale(self) -> float:
        """The smallest. An overflow in a partner lowers only its scale, and that has to help."""
        return min((s.loss_scale for s in (self, *self._partners) if s.enabled), default=1.0)

    def without_overflow(self, gradient: torch.Tensor) -> torch.Tensor:
        """For a parameter of another optimizer, which does not know to skip an overflow.

        It gets zeros then, and the engines that set the scale skip their update and lower it.
        """
        scaling = [scaler for scaler in (self, *self._partners) if scaler.enabled]
        if not scaling or (gradient._values() if gradient.is_sparse else gradient).isfinite().all():
            return gradient
        for scaler in scaling:
            scaler.overflowed = True
        return torch.zeros_like(gradient)

    @contextlib.contextmanager
    def backward(self, loss: torch.Tensor, averaged: bool) -> Iterator[torch.Tensor]:
        """Around the engine's own backward pass, which starts from the tensor that it gives."""
        if self.passes > 1 and self.weight(averaged) != 1:
            loss = loss * self.passes if self._sums else loss / self.passes
        scale = self._common_scale()
        own = self._own = _Announcement(self, scale, self.weight(averaged), averaged)
        _announced.append(weakref.ref(own))
        try:
            if scale != 1:
                _unscale_other_leaves(loss.grad_fn)
            yield loss.float() * scale if self.enabled or scale != 1 else loss
        finally:
            self._own = None
            _withdraw(own)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss times the loss scale, for the user's own `backward()`."""
        scale, inner = self._common_scale(), False

        def mark_as_inner() -> None:
            nonlocal inner
            inner = True

        def announce(gradient: torch.Tensor) -> torch.Tensor:
            if not (running := _running()):
                own = _Announcement(self, scale, averaged=self.averages_users_passes, by_hook=True)
                _announced.append(weakref.ref(own))
                torch.autograd.Variable._execution_engine.queue_callback(own)
                return gradient
            # Another term of a sum comes first, or a loss around this one is scaled already.
            is_term = running[-1].by_hook and not inner
            return gradient * ((running[-1].scale if is_term else 1) / scale)

        scaled = loss.float() * scale if self.enabled or scale != 1 else loss.clone()
        root: Any = scaled.grad_fn
        if root is not None:
            for node in find_feeders(root):
                node.metadata.get(_INNER, bool)()
            root.metadata[_INNER] = mark_as_inner
            _unscale_other_leaves(root if scale != 1 else None)
            scaled.register_hook(announce)
        return scaled

    def conversion(self) -> float:
        """Within a backward pass: what turns its gradients into those that the engine wants."""
        if (running := self._own) is None:
            if not (others := _running()):
                if self.enabled:
                    raise RuntimeError(
                        "fp16 needs the loss scale: call engine.backward(loss), or "
                        "engine.scale(loss).backward()"
                    )
                return self._over_ranks * self.weight(self.averages_users_passes)
            running = others[-1]
            running.scaler._partners.add(self)
        weight = self._over_ranks * self.weight(running.averaged) / running.weight
        return self.loss_scale / running.scale * weight

    def plain_factor(self) -> float:
        """Within a backward pass: what turns its gradients into plain PyTorch's."""
        return self.conversion() / (self.loss_scale * self.weight(averaged=False))
