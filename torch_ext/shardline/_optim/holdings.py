"""An optimizer together with those that it wraps, and what they hold besides parameters."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardline._optim.classes import Classes
from shardline._optim.object_graph import Encoder, Graph, attributes
from shardline._params.partitioned_tensor import PartitionedTensor
from shardline._params.sharded_tensor import ShardedTensor
from shardline._params.tensors import is_distributed, memory_of
from shardline._runtime.edits import digest_of


def with_wrapped(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, and then all that it holds which train some of its parameters."""
    params = {id(param) for group in optimizer.param_groups for param in group["params"]}
    encoder = Encoder(Classes([optimizer]), lambda value: torch.is_tensor(value) or None)
    encoder.add({k: v for k, v in attributes(optimizer).items() if k != "state"})
    return [optimizer] + [
        other
        for other in encoder.optimizers
        if other is not optimizer
        and any(id(param) in params for group in other.param_groups for param in group["params"])
    ]


class Holdings:
    """The tensors that an optimizer has before `initialize`, in its state or anywhere else."""

    def __init__(self, optimizer: Optimizer, model: nn.Module) -> None:
        self._names = {id(param): name for name, param in model.named_parameters()}
        self._sharded: list[ShardedTensor] = []
        encoder = Encoder(Classes(with_wrapped(optimizer)), self._outside)
        self.graph: Graph = encoder.graph(optimizer)
        self.tensors = encoder.tensors
        self._model = model

    def _outside(self, value: Any) -> Any:
        if isinstance(value, ShardedTensor) and id(value) not in self._names:
            self._sharded.append(value)
        if isinstance(value, PartitionedTensor | ShardedTensor):  # Also an earlier engine's state.
            return True
        if is_distributed(value):  # Each rank's own counts.
            return True
        return self._names.get(id(value))

    def aliased_parameter(self) -> str | None:
        """The name of a parameter whose memory it holds in another tensor."""
        own = {memory_of(tensor) for tensor in (*self.tensors, *self._sharded) if tensor.numel()}
        named = self._model.named_parameters() if own else ()
        return next((name for name, param in named if memory_of(param) in own), None)

    def summary(self) -> str:
        """It is the same on ranks whose tensors can be replaced by rank 0's."""
        sizes = [raw.numel() for raw in self.graph.storages]
        if not sizes:
            return "none"
        return f"{len(sizes)} of {sum(sizes)} bytes in all ({digest_of(sizes):08x})"
