"""Keeps ranks in step through transformers' `generate`, where each gather needs them all."""

import functools
import weakref
from typing import Any

from torch import nn

from shardline._params.handle import find_handle


class _Generate:
    """A rank whose text has ended goes on with forward passes until all have."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        handles = filter(None, (find_handle(id(param)) for param in module.parameters()))
        # Inside GatheredParameters one rank may generate alone.
        if any(handle.sharded and not handle.contexts for handle in handles):
            kwargs["synced_gpus"] = True
        return type(module).generate(module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is not sharded."""
        module: Any = self._module()
        return functools.partial, (type(module).generate, module)


def keep_in_step(model: nn.Module, needed: bool) -> None:
    for module in model.modules():
        if isinstance(vars(module).get("generate"), _Generate):
            del vars(module)["generate"]
        if needed and any(kind.__name__ == "GenerationMixin" for kind in type(module).__mro__):
            vars(module).setdefault("generate", _Generate(module))
