"""On import, closes two ways by which torch would follow a `MemorylessTensor`'s null pointer."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardline._params.memoryless import MemorylessTensor

_CAN_TAKE_DATA = torch.ops.aten._has_compatible_shallow_copy_type.default


def _can_take_data(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    if isinstance(data, MemorylessTensor) and type(tensor) is not type(data):
        data._refuse("a tensor with memory of its own cannot take it as its `.data`")
    composite = torch.DispatchKey.CompositeImplicitAutograd
    return bool(_CAN_TAKE_DATA._op_dk(composite, tensor, data))


# `plain.data = memoryless` would copy the null pointer without a call to `__torch_dispatch__`. It
# asks this operator first. Only calls with a tensor subclass or a dispatch mode have this key.
_library = torch.library.Library("aten", "IMPL")
_library.impl(_CAN_TAKE_DATA, _can_take_data, "PythonTLSSnapshot")


def _checking_first(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def wrapper(module: Any, *args: Any, **kwargs: Any) -> Any:
        for tensor in _tensors_in_script(module):
            if isinstance(tensor, MemorylessTensor):
                remedy = "Script or trace a `copy.deepcopy` of the model, made on every rank"
                tensor._refuse("TorchScript cannot save it", remedy)
        return save(module, *args, **kwargs)

    return wrapper


def _tensors_in_script(script: Any) -> Iterator[object]:
    graphs: list[Any] = [] if isinstance(script, torch.nn.Module) else [script.graph]
    for module in () if graphs else script.modules():
        yield from (*module._parameters.values(), *module._buffers.values())
        graphs += [module._c._get_method(name).graph for name in module._c._method_names()]
    for graph in graphs:
        yield from (node.output().toIValue() for node in graph.findAllNodes("prim::Constant"))


# TorchScript's writer reads storages in C++, and calls nothing on the way that could stop it.
for _class_name in ("ScriptModule", "RecursiveScriptModule", "ScriptFunction"):
    _kind = getattr(torch.jit, _class_name, object)  # torch is retiring TorchScript.
    for _name in {"save", "save_to_buffer", "_save_for_lite_interpreter"} & vars(_kind).keys():
        setattr(_kind, _name, _checking_first(getattr(_kind, _name)))
