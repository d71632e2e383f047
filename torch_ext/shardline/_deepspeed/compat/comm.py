"""DeepSpeed's `comm`, which is torch.distributed."""

import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from shardline._deepspeed.compat.helpers import no_effect
from shardline._job.distributed import init_distributed

# By DeepSpeed's name: torch's, and the arguments that torch names differently.
_GATHER = "all_gather_into_tensor", {"tensor": "input_tensor"}
_SCATTER = "reduce_scatter_tensor", {"output_tensor": "output", "tensor": "input"}
_RENAMED: dict[str, tuple[str, dict[str, str]]] = {
    "all_gather_into_tensor": _GATHER,
    "allgather_fn": _GATHER,
    "reduce_scatter_tensor": _SCATTER,
    "reduce_scatter_fn": _SCATTER,
    "all_to_all_single": ("all_to_all_single", {"tensor": "input"}),
    "inference_all_reduce": ("all_reduce", {}),
}
_ALIKE = """
all_gather all_gather_object all_reduce all_reduce_coalesced all_to_all barrier broadcast
broadcast_object_list destroy_process_group gather get_rank irecv is_available is_initialized isend
monitored_barrier new_group recv reduce reduce_scatter scatter send
"""
_CALLS: dict[str, tuple[str, dict[str, str]]] = _RENAMED | {
    name: (name, {}) for name in _ALIKE.split()
}

__all__ = [
    "ReduceOp",
    "get_global_rank",
    "get_local_rank",
    "get_world_group",
    "get_world_size",
    "init_distributed",
    "log_summary",
]
__all__ += list(_CALLS)

ReduceOp = dist.ReduceOp


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in _CALLS:
        raise AttributeError(name)
    target, renamed = _CALLS[name]

    def call(
        *args: Any, prof: bool = False, log_name: str = "", debug: Any = None, **kw: Any
    ) -> Any:
        if prof:
            log_summary()
        return getattr(dist, target)(*args, **{renamed.get(k, k): v for k, v in kw.items()})

    call.__name__ = call.__qualname__ = name
    call.__doc__ = f"torch.distributed.{target}"
    return call


def get_world_size(group: dist.ProcessGroup | None = None) -> int:
    return dist.get_world_size(group) if dist.is_initialized() else 1


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def get_world_group() -> dist.ProcessGroup | None:
    return dist.group.WORLD


def get_global_rank(group: dist.ProcessGroup | None = None, group_rank: int = 0) -> int:
    return group_rank if group is None else dist.get_global_rank(group, group_rank)


def log_summary(show_straggler: bool = False, return_dict: bool = False) -> dict[str, Any] | None:
    no_effect("the log of collectives", "use engine.record_timeline or shardline.dump_trace")
    return {} if return_dict else None
