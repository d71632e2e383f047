"""Has transformers' `generate` gather each weight once, and lets ranks' texts differ in length."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import nn

from shardline._params.scopes import Scopes
from shardline._params.serving import Serving
from shardline._runtime.runtime import Runtime

# The rest of the free memory is left for the cache of keys and values.
_SHARE_OF_FREE = 0.5


class _Generate:
    def __init__(
        self, module: nn.Module, scopes: Scopes, serving: Serving, runtime: Runtime
    ) -> None:
        self._module = weakref.ref(module)
        self._scopes = scopes
        self._serving = serving
        self._runtime = runtime

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        scopes = self._scopes
        if _is_on_subgroup(self._runtime):  # Or transformers may ask the whole job who is done.
            kwargs.setdefault("synced_gpus", False)
        if not _gathers(scopes, self._runtime):
            return type(module).generate(module, *args, **kwargs)
        # Inside GatheredParameters, and while the others serve it, one rank may generate alone.
        alone = scopes.is_served or not scopes.is_idle or scopes.needs_no_gather(module)
        with contextlib.nullcontext() if alone else self._together():
            return type(module).generate(module, *args, **kwargs)

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """A rank whose text has ended takes part in the gathers of the units that did not fit."""
        native = self._runtime.native
        self._scopes.release()
        try:
            native.keep_within(int(_SHARE_OF_FREE * self._runtime.free_bytes()))
        except RuntimeError as error:
            error.add_note(
                "Every rank takes part in `generate`. To generate on one rank, enter "
                "zero.GatheredParameters on all ranks first."
            )
            raise
        try:
            with self._serving():
                yield
        finally:
            native.end_keeping()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is not sharded."""
        module: Any = self._module()
        return functools.partial, (type(module).generate, module)


def _gathers(scopes: Scopes, runtime: Runtime) -> bool:
    return not scopes.is_empty and not runtime.shares_memory


def _is_on_subgroup(runtime: Runtime) -> bool:
    return dist.is_initialized() and runtime.mesh.size < dist.get_world_size()


def take_over_generate(
    model: nn.Module, scopes: Scopes, serving: Serving, runtime: Runtime
) -> None:
    needed = _gathers(scopes, runtime) or _is_on_subgroup(runtime)
    for module in model.modules():
        if isinstance(vars(module).get("generate"), _Generate):
            del vars(module)["generate"]
        if needed and any(kind.__name__ == "GenerationMixin" for kind in type(module).__mro__):
            vars(module).setdefault("generate", _Generate(module, scopes, serving, runtime))
