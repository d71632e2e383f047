"""Runs an adapter's code around each call of a model that the user calls directly."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardline._util.dynamo import hide_from_dynamo

# It goes around the call, and gives the function that is told the result.
Around = Callable[[], contextlib.AbstractContextManager[Callable[[Any], None]]]


class ModelCall:
    """Like a scope, it takes the place that `Module.compile` uses, and Dynamo looks through it."""

    def __init__(self, model: nn.Module, around: Around, inner: Callable[..., Any] | None) -> None:
        self.inner = inner
        self._around = around
        self._model: Callable[[], Any] = weakref.ref(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model()
        if torch.compiler.is_dynamo_compiling():
            return model._call_impl(*args, **kwargs)
        with _Visit(self._around) as visit:
            visit.result = (self.inner or model._call_impl)(*args, **kwargs)
        return visit.result

    def __reduce__(self) -> tuple[Any, ...]:
        """Some modules copy all their attributes. A copy of the model is not sharded."""
        return {}.get, (None,)


class _Visit:
    """One call. Its methods keep Dynamo out of the adapter's code."""

    result: Any = None

    def __init__(self, around: Around) -> None:
        self._context = around()

    def __enter__(self) -> "_Visit":
        self._tell = self._context.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        try:
            self._tell(self.result)
        finally:
            self._context.__exit__(*error)


hide_from_dynamo(ModelCall.__call__, with_callees=False)
for _function in (_Visit.__init__, _Visit.__enter__, _Visit.__exit__):
    hide_from_dynamo(_function)
