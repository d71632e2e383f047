"""The backend for `torch.compile`: Inductor with our passes."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._inductor
from torch import fx

from shardline._compile.passes import Partitioner, PostGradPasses, UserPass
from shardline._options import GRAPH_PASSES
from shardline._params.handle import find_handle
from shardline._params.tied_rows import only_we_watch
from shardline._runtime.runtime import Runtime


class InductorBackend:
    """Dynamo's cache keeps it for good, so it holds the engine weakly."""

    __name__ = "shardline"

    def __init__(self, runtime: Runtime, options: dict[str, Any], added: list[UserPass]) -> None:
        self._runtime = weakref.ref(runtime)
        self._options = options
        # The others change no graph, so they must not change a key of Inductor's caches.
        disabled = runtime.options.disabled_passes
        self._disabled = tuple(name for name in disabled if name in (*GRAPH_PASSES, "prefetch"))
        self._added = added
        self._offload = (
            (runtime.port.register_port(), runtime.device) if runtime.offloads_activations else None
        )

    def __call__(self, gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        handles = {
            i: handle for i, given in enumerate(inputs) if (handle := find_handle(id(given)))
        }
        whole = [i for i, handle in handles.items() if not handle.sharded]
        reduced = [
            i for i, h in handles.items() if (o := h.owner()) and o.trains(h) and only_we_watch(h)
        ]
        offload = self._offload if self._runtime() is not None else None
        options = self._options | {
            "custom_partitioner_fn": Partitioner(self._disabled, whole, reduced, offload),
            "post_grad_custom_post_pass": PostGradPasses(self._disabled, self._added),
        }
        if offload is None:
            return torch._inductor.compile(gm, list(inputs), options)  # type: ignore[no-any-return]
        compiled = torch._inductor.compile(gm, list(inputs), options | {"inplace_buffers": False})
        return _with_tickets(compiled, self._runtime)


class _Tickets:
    """Lives as long as the autograd nodes that may ask for the activations."""

    def __init__(self, runtime: Callable[[], Runtime | None], tickets: list[int]) -> None:
        self._runtime = runtime
        self._tickets = tickets

    def __del__(self) -> None:
        if (runtime := self._runtime()) is not None:
            runtime.port.forget(self._tickets)


def _with_tickets(
    compiled: Callable[..., Any], runtime: Callable[[], Runtime | None]
) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        first = torch.autograd._get_sequence_nr()
        try:
            results = compiled(*arguments)
        finally:
            alive = runtime()
            tickets = _Tickets(runtime, alive.port.take_tickets() if alive else [])
        # The call's new nodes lie behind its results, and behind the inputs that it has written.
        nodes = [getattr(tensor, "grad_fn", None) for tensor in (*results, *arguments)]
        for node in nodes:
            is_new = node is not None and node.next_functions and node._sequence_nr() >= first
            if node is not None and is_new and "shardline" not in node.metadata:
                node.metadata["shardline"] = tickets
                nodes.extend(source for source, _ in node.next_functions)
        return results

    return run
