"""Runs a model's own `load_state_dict` on entries that are read as it uses them."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardline._checkpoint.deferred import Deferral, Deferred, Recipe, assigns_data
from shardline._checkpoint.model_state import plain_name
from shardline._checkpoint.weights_file import state_dict_of
from shardline._params.base_handle import BaseHandle
from shardline._params.parts import region_of
from shardline._params.sharded_tensor import ShardedTensor
from shardline._params.tensors import is_distributed, local_of, memory_of
from shardline._util.freed_memory import Trimmer

Wrong = tuple[list[str], list[str]]  # The missing names, and the unexpected ones.


def loads_itself(model: nn.Module) -> set[str]:
    """The names of the modules that have a part in loading, by an override or a hook."""

    def overrides(module: nn.Module, method: str) -> bool:
        own = getattr(type(module), method) is not getattr(nn.Module, method)
        return own or method in vars(module)

    return {
        plain_name(path)
        for path, module in model.named_modules(remove_duplicate=False)
        if overrides(module, "_load_from_state_dict")
        or (module is model and overrides(module, "load_state_dict"))
        or module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
    }


def is_usual(name: str, own_loaders: set[str]) -> bool:
    """Whether an entry is below none of the modules that have a part in loading."""
    parts = name.split(".")
    return own_loaders.isdisjoint(".".join(parts[:count]) for count in range(len(parts)))


def takes_extra_state(module: nn.Module) -> bool:
    overrides = type(module).set_extra_state is not nn.Module.set_extra_state
    return overrides and not isinstance(module, torch.jit.ScriptModule)


def usual_targets(model: nn.Module) -> dict[str, torch.Tensor]:
    """The tensors that torch's usual loading fills, by key."""
    return {
        f"{path}.{name}" if path else name: tensor
        for path, module in model.named_modules(remove_duplicate=False)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and name not in module._non_persistent_buffers_set
    }


class Loading(TorchFunctionMode):
    """It sees the copies into parameters. `keys` has the `state_dict`'s key for each plain name.

    Among the entries that it is given, a `Recipe` stands for a tensor.
    """

    def __init__(self, model: nn.Module, keys: dict[str, str], handles: Iterable[Any]) -> None:
        super().__init__()
        self._model, self._keys = model, keys
        self._handles = {memory_of(handle.param): handle for handle in handles}
        self._skipped: dict[int, Recipe] = {}
        self._trimmer = Trimmer()
        self.written: set[Any] = set()
        # For each parameter that was made of one stored array, that array's name.
        self.sources: dict[Any, Any] = {}

    def skip(self, recipe: Recipe) -> None:
        """Its parameter has the value already."""
        self._skipped[id(recipe)] = recipe

    def call(
        self, load: Callable[[Any], Any], entries: dict[str, Any], metadata: dict[str, Any]
    ) -> None:
        """Gives `load` a `state_dict`. The caller's `entries` keep their recipes."""
        deferral = Deferral()
        with deferral.running(), self:
            values = (deferral.tensor(v) if isinstance(v, Recipe) else v for v in entries.values())
            load(state_dict_of(dict(zip(entries, values, strict=True)), metadata))

    def load_state_dict(
        self,
        entries: dict[str, Any],
        metadata: dict[str, Any],
        strict: bool,
        significant: Callable[[list[str], list[str]], Wrong],
    ) -> Wrong | None:
        """Returns the wrong names that `significant` keeps, unless the model overrules `strict`.

        Returns None if torch's own `load_state_dict` was not called on the model.
        """
        model, reports = self._model, []

        def report(module: nn.Module, keys: Any) -> None:
            reports.append(significant(*(list(map(plain_name, names)) for names in keys)))
            for names, kept in zip(keys, reports[-1], strict=True):
                names[:] = kept if strict else []

        paths = {path: plain_name(path) for path, _ in model.named_modules(remove_duplicate=False)}
        metadata = metadata | {path: metadata[n] for path, n in paths.items() if n in metadata}
        takes = inspect.signature(model.load_state_dict).parameters.values()
        takes_strict = any(p.name == "strict" or p.kind is p.VAR_KEYWORD for p in takes)
        options = {"strict": strict} if takes_strict else {}
        # TorchScript refuses the method that registers a hook.
        model._load_state_dict_post_hooks[id(self)] = report
        try:
            keyed = {self._key(name): value for name, value in entries.items()}
            self.call(lambda state: model.load_state_dict(state, **options), keyed, metadata)
        except RuntimeError as error:
            if strict and reports and any(reports[-1]) and "key(s) in state_dict" in str(error):
                return reports[-1]
            if "size mismatch for" in str(error):
                raise ValueError(f"the weights are of another model. {error}") from None
            raise
        finally:
            del model._load_state_dict_post_hooks[id(self)]
        if not reports:
            return None
        return ([], []) if strict else reports[-1]

    def _key(self, name: str) -> str:
        """Puts back what torch.compile adds to a name."""
        if name in self._keys or name != plain_name(name):
            return self._keys.get(name, name)
        module: nn.Module | None = self._model
        parts = []
        for part in name.split("."):
            if module is not None and "_orig_mod" in module._modules:
                parts.append("_orig_mod")
                module = module._modules["_orig_mod"]
            parts.append(part)
            module = (
                module._modules[part] if module is not None and part in module._modules else None
            )
        return ".".join(parts)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if len(args) != 2 or not (func is torch.Tensor.copy_ or assigns_data(func)):
            return func(*args, **(kwargs or {}))
        target, value = args
        recipe = value.recipe() if isinstance(value, Deferred) else None
        if id(recipe) in self._skipped and func is torch.Tensor.copy_:
            return target
        handle = self._handles.get(memory_of(target))
        if recipe is not None:
            self._trimmer.note(recipe.like.nbytes)
            value = recipe.run()
        if is_distributed(target) and not is_distributed(value) and func is torch.Tensor.copy_:
            region, target = region_of(target), local_of(target)  # It takes its part of the whole.
            value = region.cut(value.expand(region.shape)) if region else value
        result = func(target, value, **(kwargs or {}))
        if handle is not None:
            self.written.add(handle)
            if recipe is not None and len(recipe.origins) == 1 and not handle.contexts:
                (self.sources[handle],) = recipe.origins
        local = local_of(target)
        sharded: BaseHandle | None = local._handle if isinstance(local, ShardedTensor) else None
        if sharded is not None and not sharded.contexts:
            sharded.commit_writes()  # Or the copies of all written weights would pile up.
        return args[0] if result is target else result
