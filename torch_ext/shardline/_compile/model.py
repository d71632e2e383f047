"""Applies `torch.compile` to a sharded model."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardline._params.handle import find_handle
from shardline._runtime.runtime import Runtime


def compile_model(
    model: nn.Module,
    runtime: Runtime,
    arguments: dict[str, Any],
    passes: list[Callable[[torch.fx.Graph, str], None]],
) -> None:
    """Takes `torch.compile`'s arguments, and the user's passes, which run after ours."""
    if runtime.options.graph_passes and arguments["backend"] != "inductor":
        raise ValueError(f"{runtime.options.name('graph_passes')} needs the backend 'inductor'")
    if arguments["backend"] == "inductor":
        arguments = _for_inductor(model, runtime, dict(arguments), passes)
    if inspect.getattr_static(type(model), "forward").__module__.startswith("torch."):
        # Dynamo starts a graph in torch's own code, as in nn.Sequential, only below a caller's.
        model._compiled_call_impl = torch.compile(_calling(model), **arguments)
    else:
        type(model).compile(model, **arguments)


def _calling(model: nn.Module) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return model._call_impl(*args, **kwargs)

    return call


def _for_inductor(
    model: nn.Module,
    runtime: Runtime,
    arguments: dict[str, Any],
    passes: list[Callable[[torch.fx.Graph, str], None]],
) -> dict[str, Any]:
    from shardline._compile import alignment, backend, inductor_options  # Slow imports.

    gathers = any((h := find_handle(id(param))) and h.sharded for param in model.parameters())
    if not gathers and not runtime.options.graph_passes:
        return arguments
    alignment.register()
    given = arguments.pop("mode", None), arguments.pop("options", None)
    if not runtime.options.graph_passes:
        return arguments | {"options": inductor_options.for_gathers(*given)}
    options = inductor_options.for_passes(*given)
    return arguments | {"backend": backend.InductorBackend(runtime, options, passes)}
