"""One block of `zero.Init`: moves parameters into an init store as modules register them."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as hooks

from shardline._params.adoption import without_weak_references
from shardline._params.handle import find_handle
from shardline._params.init_store import InitHandle, InitStore
from shardline._params.module_dtypes import cast_companions, uncast_params
from shardline._params.module_references import renewed_views
from shardline._params.sharded_tensor import ShardedTensor, init_handle
from shardline._params.tensors import fits_init_store, swap_in
from shardline._util.freed_memory import return_freed_memory

# Without it, the threads of transformers' loader convert a checkpoint faster than it is sharded.
_SERIAL_LOADING = "HF_DEACTIVATE_ASYNC_LOAD"


class Construction:
    """It keeps no module or parameter alive, and sees only the thread that made it."""

    def __init__(self, init_store: InitStore, dtype: torch.dtype | None) -> None:
        self.init_store = init_store
        self._dtype = dtype
        self._thread = threading.get_ident()
        # By id, since a module need not be hashable.
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        # For parameters on the meta device. transformers replaces those that a checkpoint lacks in
        # the order of a set, which differs between the ranks.
        self._reserved: dict[int, dict[str, int]] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Collective. After an exception it waits for no other rank."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(hooks.register_module_parameter_registration_hook(self._on_param))
            stack.enter_context(hooks.register_module_module_registration_hook(self._on_child))
            if _SERIAL_LOADING not in os.environ:
                os.environ[_SERIAL_LOADING] = "1"
                stack.callback(os.environ.pop, _SERIAL_LOADING, None)
            self.init_store.building = self._on_copy
            stack.callback(setattr, self.init_store, "building", None)
            yield
        self.init_store.close_all()
        self._finish()
        return_freed_memory(torch.device("cpu"))

    def take_all(self, model: nn.Module) -> None:
        """For parameters that no hook has seen."""
        self._see(model)
        for module in model.modules():
            recurrent = isinstance(module, nn.RNNBase)
            plain = [n for n, p in module._parameters.items() if _is_plain(p, recurrent)]
            guard = without_weak_references(module) if plain and recurrent else None
            with guard or contextlib.nullcontext():
                for name in plain:
                    self._on_param(module, name, module._parameters[name])

    def _see(self, module: nn.Module) -> None:
        if id(module) not in self._modules:
            self._modules[id(module)] = module
            self._reserved.pop(id(module), None)  # A dead module's.

    def _on_param(self, module: nn.Module, name: str, param: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        self._see(module)
        if type(param) is nn.Parameter and param.is_meta:
            self._reserved.setdefault(id(module), {})[name] = self.init_store.reserve()
        else:
            index = self._reserved.get(id(module), {}).pop(name, None)
            recurrent = isinstance(module, nn.RNNBase)
            if handle := self._take(param, f"{type(module).__name__}.{name}", recurrent, index):
                handle.recurrent = recurrent

    def _on_child(self, module: nn.Module, name: str, child: nn.Module | None) -> None:
        if threading.get_ident() == self._thread and child is not None:
            self._see(module)
            self.take_all(child)

    def _on_copy(self, copy: torch.Tensor, source: InitHandle, memo: dict[int, Any]) -> None:
        if threading.get_ident() != self._thread:
            return
        model = next((value for value in memo.values() if isinstance(value, nn.Module)), None)
        if model is not None:  # No hook may ever see it.
            self._see(model)
        if handle := self._take(copy, source.name, source.recurrent, None):
            handle.take_after(source)

    def _take(
        self, param: torch.Tensor, name: str, recurrent: bool, index: int | None
    ) -> InitHandle | None:
        """What cannot be swapped now stays whole, and initialize deals with it."""
        if not _is_plain(param, recurrent) or param.grad is not None:
            return None
        if param._use_count() > 1 or weakref.getweakrefcount(param):  # type: ignore[attr-defined]
            return None
        swap_in(param, ShardedTensor.in_init_store(self.init_store, name, param, index))
        return init_handle(param)

    def _finish(self) -> None:
        """Gives the handles their full names, and casts. Some ranks may still see garbage here."""
        modules = [m for m in self._modules.values() if hasattr(m, "_modules")]
        children = {id(child) for module in modules for child in module.children()}
        models = [module for module in modules if id(module) not in children]
        for name, param in (named for model in models for named in model.named_parameters()):
            if handle := init_handle(param):
                handle.name = name
        if self._dtype is not None:
            with contextlib.ExitStack() as stack:
                for model in models:
                    stack.callback(cast_companions, model)
                    stack.enter_context(renewed_views(model))
                self._cast(models)

    def _cast(self, models: list[nn.Module]) -> None:
        sharded: dict[int, list[torch.Tensor]] = {}
        for model in models:
            uncast = uncast_params(model)
            for param in model.parameters():
                if id(param) in uncast or not self._needs_cast(param):
                    continue
                if (handle := init_handle(param)) is None:
                    param.data = param.data.to(self._dtype)
                elif handle.init_store is self.init_store:
                    sharded.setdefault(handle.index, []).append(param)
        for index in self.init_store.on_all_ranks(list(sharded), "the end of zero.Init"):
            for tensor in filter(self._needs_cast, sharded[index]):
                tensor.data = tensor.data.to(self._dtype)

    def _needs_cast(self, param: torch.Tensor) -> bool:
        if self._dtype in (None, param.dtype) or nn.parameter.is_lazy(param):
            return False
        return param.is_floating_point() and find_handle(id(param)) is None


def _is_plain(param: torch.Tensor | None, recurrent: bool) -> bool:
    """Whether it is a whole parameter that an init store can take."""
    return (
        type(param) is nn.Parameter
        and fits_init_store(param, recurrent)
        and not find_handle(id(param))
    )
