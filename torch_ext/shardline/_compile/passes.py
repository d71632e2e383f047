"""The order of the passes, behind Inductor's two extension points."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.custom_graph_pass import CustomGraphPass, CustomPartitionerFn

from shardline._compile import activations, gathers, gradients, graphs, recompute
from shardline._compile.graph_ops import ops

UserPass = Callable[[fx.Graph, str], None]


@functools.cache
def _source_digest() -> str:
    """Inductor's caches must not outlive a change to the passes."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


@dataclasses.dataclass
class Partitioner(CustomPartitionerFn):
    """What has to see the forward and the backward pass together."""

    disabled: tuple[str, ...]
    # Places among Dynamo's inputs: unsharded weights, and parameters whose gradients to reduce.
    whole: list[int]
    reduced: list[int]
    # The engine's number and device, if activations may be offloaded.
    offload: tuple[int, torch.device] | None

    def __call__(
        self, gm: fx.GraphModule, joint_inputs: Sequence[object], **kwargs: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        inputs = gradients.inputs_by_index(gm.graph)
        if "recompute" not in self.disabled:
            recompute.mark(gm.graph, [inputs[i] for i in self.whole if i in inputs])
        one_stream = not graphs.switches_streams(gm.graph)
        if "reduce" not in self.disabled and one_stream:
            gradients.insert(gm.graph, {i: inputs[i] for i in self.reduced if i in inputs})
        forward, backward = min_cut_rematerialization_partition(gm, joint_inputs, **kwargs)
        if self.offload is not None and one_stream:
            activations.insert(
                forward.graph, backward.graph, kwargs["num_fwd_outputs"], *self.offload
            )
            forward.recompile()
            backward.recompile()
        return forward, backward

    def uuid(self) -> str:
        return repr((_source_digest(), self, activations.LEAST_BYTES))


@dataclasses.dataclass
class PostGradPasses(CustomGraphPass):
    disabled: tuple[str, ...]
    added: list[UserPass]

    def __call__(self, graph: fx.Graph) -> None:
        gradients.isolate(graph)
        for node in graphs.calls(graph, ops.offload_tensor.default):
            graphs.fix_strides(node)
        one_stream = not graphs.switches_streams(graph)
        if "order" not in self.disabled and one_stream:
            gathers.sink(graph)
            gradients.hoist(graph)
        if "prefetch" not in self.disabled:
            gathers.prefetch(graph)
        if "gather" not in self.disabled and one_stream:
            gathers.insert(graph)
        backward = any("tangents" in node.name for node in graph.find_nodes(op="placeholder"))
        for user_pass in self.added:
            user_pass(graph, "backward" if backward else "forward")

    def uuid(self) -> str | None:
        """Nothing is cached with a user's pass, whose effect could change unseen."""
        return None if self.added else repr((_source_digest(), self.disabled))
