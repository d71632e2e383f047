"""What a tracer needs to know about `torch.ops.shardline`. torch_ext/graph_ops.cc has the ops."""

from collections.abc import Callable
from typing import Any

import torch

from shardline import _native  # noqa: F401 - it defines them.

ops = torch.ops.shardline


def _gathered(
    param: torch.Tensor, numel: int, dtype: torch.dtype, device: torch.device, after: Any
) -> torch.Tensor:
    return torch.empty(numel, dtype=dtype, device=device)


def _ticket(value: torch.Tensor, engine: int) -> torch.Tensor:
    return torch.empty_strided(value.shape, [0] * value.ndim, dtype=torch.int64, device="cpu")


def _reloaded(ticket: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(ticket.shape, dtype=dtype, device=device)


def _same(tensor: torch.Tensor, *_: Any) -> torch.Tensor:
    return torch.ops.aten.alias(tensor)  # type: ignore[no-any-return]


def _nothing(*_: Any) -> None:
    return None


_FAKES: dict[str, Callable[..., Any]] = {
    "allgather_param": _gathered,
    "offload_tensor": _ticket,
    "reload_tensor": _reloaded,
    **dict.fromkeys(("wait_allgather", "release_param", "wait_offload", "wait_reload"), _same),
    **dict.fromkeys(("prefetch_params_fused", "reduce_grad", "end_backward"), _nothing),
    **dict.fromkeys(("offload_parameter", "reload_parameter", "free_tensors"), _nothing),
}

_library = torch.library.Library("shardline", "FRAGMENT")
for _name, _fake in _FAKES.items():
    torch.library.register_fake(f"shardline::{_name}", _fake, lib=_library)
    if _fake is _nothing:  # Or the compiler would drop it as dead code.
        torch.fx.node.has_side_effect(getattr(ops, _name).default)
