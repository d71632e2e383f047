"""Lets a sharded parameter stay an instance of its own subclass of Parameter.

Quantized layers keep their codes' scales on such a class, and PEFT tells it by its name.
"""

import functools
from typing import Any

import torch
from torch import nn

from shardline._params.memoryless import MemorylessTensor

_ORIGINAL = "_unsharded_class"


def own_class(tensor: torch.Tensor) -> type[nn.Parameter] | None:
    """The subclass of Parameter that the tensor has, or had before it was sharded."""
    kind: Any = vars(type(tensor)).get(_ORIGINAL, type(tensor))
    return kind if issubclass(kind, nn.Parameter) and kind is not nn.Parameter else None


def as_parameter(data: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A parameter over `data`, which may be sharded, with the own class of `like`."""
    kind = own_class(like)
    if kind is not None and not isinstance(data, MemorylessTensor):
        return torch.Tensor._make_subclass(kind, data, like.requires_grad)
    param = nn.Parameter(data, like.requires_grad)
    if kind is not None:
        param.__class__ = _sharded_class(type(param), kind)
    return param


@functools.cache
def _sharded_class(sharded: Any, kind: Any) -> Any:
    def detach(self: torch.Tensor) -> torch.Tensor:
        """`Module.to` makes the parameter anew from this, and insists on the class."""
        alias = torch.Tensor.detach(self)
        alias.__class__ = type(self)
        vars(alias).update(vars(self) | vars(alias))
        vars(alias).pop("_is_param", None)
        return alias

    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        """The class's own would build a new parameter around the memory."""
        same = torch.Tensor.to(self.new_empty(0), *args, **kwargs)
        if (same.dtype, same.device) == (self.dtype, self.device) or kind.to is torch.Tensor.to:
            return torch.Tensor.to(self, *args, **kwargs)
        return self._plain_copy().to(*args, **kwargs)

    members = {"detach": detach, "to": to, "__module__": kind.__module__, _ORIGINAL: kind}
    for base in kind.__mro__[: kind.__mro__.index(nn.Parameter)]:
        if function := vars(base).get("__torch_function__"):
            members.setdefault("__torch_function__", function)
    return type(kind)(kind.__name__, (sharded, kind), members)
