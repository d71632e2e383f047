"""The functions that other libraries import from DeepSpeed's inner modules."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree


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
