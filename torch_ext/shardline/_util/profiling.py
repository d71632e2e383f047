"""Names our work for torch.profiler and emit_nvtx. zero/state/ranges.h does so for the engine's."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.autograd import profiler

from shardline import _native

_P = ParamSpec("_P")
_R = TypeVar("_R")
_NO_RANGE = contextlib.nullcontext()


def is_profiling() -> bool:
    """False for Dynamo, which would otherwise compile again whenever a profiler starts."""
    return not torch.compiler.is_compiling() and profiler._is_profiler_enabled


def named_range(name: str) -> contextlib.AbstractContextManager[Any]:
    return profiler.record_function(f"shardline::{name}") if is_profiling() else _NO_RANGE


def in_range(name: str) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Puts each call of a function in a `named_range`."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with named_range(name):
                return function(*args, **kwargs)

        return call

    return decorate


def range_until_graph_ends(name: str, engine: _native.Engine) -> None:
    """Within a backward pass that the user has started, and for the rest of it.

    It begins inside the range of one of autograd's nodes, so it needs a lane of its own.
    """
    if not is_profiling():
        return
    start = time.monotonic()

    def end() -> None:
        if torch._C._current_autograd_node() is None:  # Or it is a checkpoint's inner graph.
            engine.add_ended_range(name, time.monotonic() - start)

    torch.autograd.Variable._execution_engine.queue_callback(end)
