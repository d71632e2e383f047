"""Which tensors can be sharded, and how a parameter's tensor is exchanged for another."""

from typing import Any

import torch

from shardline._params import memoryless_guards  # noqa: F401 - before any such tensor exists.
from shardline._params.memoryless import MemorylessTensor
from shardline._params.subclasses import as_parameter
from shardline._util.bridge import PARAM_DTYPES

# What a sharded tensor keeps in its `__dict__`. It belongs to the tensor, not to the parameter.
SHARDED_ATTRIBUTES = (
    "_token",
    "_whole",
    "_binding",
    "_block",
    "_marked",
    "_origin",
    "_memory",
    "_absent_storage",
)
# torch's own attribute `.data`. Going through it is not taken for an access by the user.
DATA: Any = torch.Tensor.data


def data_of(tensor: torch.Tensor) -> torch.Tensor:
    """An alias that refers to nothing but the storage, and has a version counter of its own."""
    data: torch.Tensor = DATA.__get__(tensor)
    return data


def is_distributed(tensor: object) -> bool:
    """Whether it is a DTensor. Importing that class would be slow."""
    return hasattr(type(tensor), "_local_tensor")


def local_of(tensor: Any) -> Any:
    """What this rank has of a DTensor. Anything else comes back as it is."""
    return tensor._local_tensor if is_distributed(tensor) else tensor


def address_of(tensor: torch.Tensor) -> tuple[int, int]:
    """An address space, and the address of its first element in that."""
    if isinstance(tensor, MemorylessTensor):
        return id(vars(tensor).get("_binding")), int(tensor.storage_offset()) * tensor.itemsize
    return 0, tensor.data_ptr()


def fits_init_store(tensor: torch.Tensor, recurrent: bool) -> bool:
    """It takes what an engine could shard. cuDNN wants a recurrent layer's memory."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and (tensor.is_cpu or (tensor.is_cuda and not recurrent))
        and tensor.layout == torch.strided
        and tensor.dtype in PARAM_DTYPES
        and tensor.numel() > 0
        and is_dense(tensor)
    )


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill a range of memory, in any order."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def memory_of(tensor: torch.Tensor) -> object:
    """What a tensor has in common with its views, and with no other."""
    tensor = local_of(tensor)
    if (binding := vars(tensor).get("_binding")) is not None:
        return id(binding)
    wrapper = isinstance(tensor, MemorylessTensor) or hasattr(tensor, "__tensor_flatten__")
    plain = tensor.layout == torch.strided and not wrapper
    return tensor.untyped_storage()._cdata if plain else id(tensor)


def users_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    own = (*SHARDED_ATTRIBUTES, "_is_param")
    return {name: value for name, value in vars(tensor).items() if name not in own}


def swap_in(tensor: torch.Tensor, data: torch.Tensor, keep_grad: bool = False) -> None:
    """Like assigning `.data`, but it may change between plain and sharded."""
    if isinstance(tensor, torch.nn.Parameter):
        new = as_parameter(data, tensor)
    else:
        new = data.detach().requires_grad_(tensor.requires_grad)
    vars(new).update(users_attributes(tensor))
    gradient = tensor.grad if keep_grad and tensor.is_leaf else None
    if gradient is not None and (gradient.shape, gradient.dtype) == (new.shape, new.dtype):
        new.grad = gradient.to(new.device)
    if (binding := vars(tensor).get("_binding")) is not None:
        binding.forget(tensor)
    torch.utils.swap_tensors(tensor, new)
    reattach_hooks(tensor)


def reattach_hooks(param: torch.Tensor) -> None:
    """swap_tensors leaves the hooks with the Python object, but their trigger with the tensor."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(param, name)) is not None:
            setattr(param, name, hooks)
