"""The names that transformers, Accelerate and Lightning import from DeepSpeed's inner modules."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from shardline._deepspeed import schedulers


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """A copy in which no tensor is a view of a larger buffer. Tied tensors stay tied."""
    clones: dict[tuple[Any, ...], torch.Tensor] = {}

    def clone(tensor: torch.Tensor) -> torch.Tensor:
        plain = (
            type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
        )
        place = (tensor.device, tensor.data_ptr(), tensor.stride()) if plain else (id(tensor),)
        if (key := (*place, tensor.dtype, tensor.shape)) not in clones:
            clones[key] = tensor.detach().to(device, copy=True)
        return clones[key]

    cloned = pytree.tree_map_only(torch.Tensor, clone, item)
    if hasattr(item, "_metadata"):
        cloned._metadata = copy.deepcopy(item._metadata)
    return cloned


def zero_wrapper_for_fp_tensor_constructor(fn: Callable[..., Any], *_: Any, **__: Any) -> Any:
    """transformers replaces it around `zero.Init`. Ours wraps none of torch's constructors."""
    return fn


# By module. `paths` adds them to its own.
MEMBERS: dict[str, dict[str, Any]] = {
    "checkpoint": {},
    "checkpoint.utils": {"clone_tensors_for_torch_save": clone_tensors_for_torch_save},
    "launcher": {},
    "launcher.runner": {"DEEPSPEED_ENVIRONMENT_NAME": ".deepspeed_env"},
    "runtime.base_optimizer": {"DeepSpeedOptimizer": Optimizer},
    "runtime.lr_schedules": {"VALID_LR_SCHEDULES": list(schedulers.SCHEDULES)},
    "runtime.zero.partition_parameters": {
        "zero_wrapper_for_fp_tensor_constructor": zero_wrapper_for_fp_tensor_constructor
    },
}
