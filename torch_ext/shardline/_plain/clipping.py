"""Clips and unscales by the engine's own norm, which spans all parts of a mesh."""

import functools
import math
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardline._params.handle import find_handle
from shardline._plain.loop import find_loop
from shardline._session.session import Session


def clip_grad_norm_(model: nn.Module, max_norm: float) -> torch.Tensor:
    """As torch's function, for all parameters that the optimizer trains on any rank of the mesh.

    Every rank calls it with the model that it gave `shard`. It returns the 2-norm from before the
    clipping, in which a tied or a replicated weight counts once. If that is not finite the
    gradients stay as they are, and the optimizer skips its step.
    """
    loop = find_loop(model) if isinstance(model, nn.Module) else None
    if loop is None or loop.session.optimizer is None:
        raise ValueError(
            f"`model` must be a model that shard() has taken with an optimizer, and this "
            f"{type(model).__name__} is none. An engine clips by its config's gradient_clipping"
        )
    if not (max_norm := float(max_norm)) >= 0:
        raise ValueError(f"`max_norm` must be 0 or more, not {max_norm}")
    session = loop.session
    norm = session.preview().gradient_norm
    if math.isfinite(norm) and (factor := max_norm / (norm + 1e-6)) < 1:
        trained = (handle.gradient for handle in session.handles if session.trains(handle))
        if gradients := [gradient for gradient in trained if gradient is not None]:
            torch._foreach_mul_(gradients, factor)
    return torch.tensor(norm, dtype=torch.float32, device=session.runtime.device)


@functools.cache
def share_overflows() -> None:
    """From now on a GradScaler hears of an overflow in another part of a mesh.

    Otherwise only some parts would call the optimizer's `step`, and their scales would come apart.
    """
    own = torch.amp.GradScaler._unscale_grads_

    @functools.wraps(own)
    def unscale(scaler: Any, optimizer: Optimizer, scale: torch.Tensor, *rest: Any) -> Any:
        found = own(scaler, optimizer, scale, *rest)
        if session := _session_of_a_part(optimizer):
            before = found.get(scale.device, torch.zeros_like(scale))
            found[scale.device] = before + bool(session.preview().skipped)
        return found

    torch.amp.GradScaler._unscale_grads_ = unscale  # type: ignore[method-assign, assignment]


def _session_of_a_part(optimizer: Optimizer) -> Session[Any] | None:
    for group in optimizer.param_groups:
        for handle in filter(None, (find_handle(id(param)) for param in group["params"])):
            session = handle.owner()
            if isinstance(session, Session) and session.optimizer is optimizer:
                return session if session.runtime.mesh.parts > 1 else None
    return None
