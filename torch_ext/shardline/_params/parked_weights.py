"""Keeps the values of whole weights on the host, while the engine has no memory for them."""

import weakref
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardline._params.handle import ParamHandle
from shardline._params.tensors import DATA, data_of
from shardline._runtime.runtime import Runtime
from shardline._util.freed_memory import host_copy


class ParkedWeights:
    """The parameters are CPU tensors meanwhile, as after `model.cpu()`."""

    def __init__(
        self,
        model: nn.Module,
        handles: list[ParamHandle],
        runtime: Runtime,
        pinned: bool,
        on_use: Callable[[], None],
    ) -> None:
        """Collective. The method `on_use` is called before a module that needs one of them runs."""
        self._handles, self._native = handles, runtime.native
        copies = [host_copy(data_of(handle.param), pinned) for handle in handles]
        self._native.free_whole_weights()
        for handle, copy in zip(handles, copies, strict=True):
            DATA.__set__(handle.param, copy)
        parked, hook = {id(handle.param) for handle in handles}, _Hook(on_use)
        self._hooks: list[RemovableHandle] = [
            module.register_forward_pre_hook(hook, prepend=True)
            for module in model.modules()
            if any(id(param) in parked for param in module.parameters())
        ]

    def unpark(self) -> None:
        """It needs no other rank. Running out of memory leaves them parked."""
        for handle in self._handles:
            if (handle.param.shape, handle.param.dtype) != (handle.shape, handle.dtype):
                raise RuntimeError(
                    f"{handle.label} was given another shape or dtype while it was offloaded"
                )
        with torch.inference_mode(False):
            self._native.allocate_whole_weights()
            for handle in self._handles:
                DATA.__set__(handle.param, handle.engine_memory().copy_(data_of(handle.param)))
        for hook in self._hooks:
            hook.remove()


class _Hook:
    """It does nothing once the engine is gone, when another may have the model."""

    def __init__(self, method: Callable[[], None] | None) -> None:
        self._method = method and weakref.WeakMethod(method)

    def __call__(self, *_: object) -> None:
        if self._method is not None and (method := self._method()) is not None:
            method()

    def __reduce__(self) -> tuple[type, tuple[None]]:
        """A copy of the model has no engine."""
        return _Hook, (None,)
