"""Keeps the values of whole weights on the host, while the engine has no memory for them."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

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
        """Collective. The method `on_use` is called before a module or a handle needs one."""
        self._handles, self._native = handles, runtime.native
        copies = [host_copy(data_of(handle.local), pinned) for handle in handles]
        self._native.free_whole_weights()
        hook, self._hooks = _Hook(on_use), contextlib.ExitStack()
        for handle, copy in zip(handles, copies, strict=True):
            DATA.__set__(handle.local, copy)
            handle.unpark = hook
        parked = {id(handle.param) for handle in handles}
        for module in model.modules():
            if any(id(param) in parked for param in module.parameters()):
                self._hooks.enter_context(module.register_forward_pre_hook(hook, prepend=True))
                _precede_compiled_call(module, hook, self._hooks)
                if callable(getattr(type(module), "generate", None)):
                    self._hooks.callback(_Generate(module, hook).remove)
        weakref.finalize(self, self._hooks.close)  # Another engine may get the model.

    def unpark(self) -> None:
        """It needs no other rank. Running out of memory leaves them parked."""
        for handle in self._handles:
            if (handle.local.shape, handle.local.dtype) != (handle.shape, handle.dtype):
                raise RuntimeError(
                    f"{handle.label} was given another shape or dtype while it was offloaded"
                )
        with torch.inference_mode(False):
            self._native.allocate_whole_weights()
            for handle in self._handles:
                handle.unpark = None
                DATA.__set__(handle.local, handle.engine_memory().copy_(data_of(handle.local)))
        self._hooks.close()


def _precede_compiled_call(module: nn.Module, hook: "_Hook", undo: contextlib.ExitStack) -> None:
    """Dynamo takes in the parameters before a module's own hooks could bring them back."""
    place, key = vars(module), "_compiled_call_impl"
    while hasattr(place.get(key), "inner"):  # A scope goes around the compiled call.
        place, key = vars(place[key]), "inner"
    if (compiled := place.get(key)) is None:
        return

    def call(*args: Any, **kwargs: Any) -> Any:
        hook()
        return compiled(*args, **kwargs)

    place[key] = call
    undo.callback(lambda: place.get(key) is call and place.update({key: compiled}))


class _Generate:
    """Transformers' `generate` moves its inputs to the weights' device before any module runs."""

    def __init__(self, module: nn.Module, hook: "_Hook") -> None:
        self._module: Callable[[], Any] = weakref.ref(module)
        self._hook = hook
        self._earlier = vars(module).get("generate")
        vars(module)["generate"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._hook()
        return self._plain()(*args, **kwargs)

    def _plain(self) -> Any:
        return self._earlier or functools.partial(type(self._module()).generate, self._module())

    def remove(self) -> None:
        module = self._module()
        if module is not None and vars(module).get("generate") is self:
            del vars(module)["generate"]
            if self._earlier is not None:
                vars(module)["generate"] = self._earlier

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has no engine."""
        return functools.partial, (self._plain(),)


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
