"""The meshes' small model, split over tensor ranks in several ways."""

import gpus
import torch
import torch.distributed as dist
from mesh_parity import WIDTH, TinyModel, batch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.distributed.tensor.placement_types import _StridedShard

DEVICE = "cuda" if gpus.CUDA else "cpu"


def fresh(make_model=TinyModel):
    torch.manual_seed(0)
    return make_model().to(DEVICE)


def with_plain_norms(mesh, make_model=TinyModel):
    """Only the MLPs are split. The ranks' plain parameters differ, and the first's must win."""
    model = fresh(make_model)
    plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
    for layer in model.layers:
        parallelize_module(layer, mesh, plan)
    with torch.no_grad():
        for param in model.parameters():
            if not isinstance(param, DTensor) or param.placements == (Replicate(),):
                (param.to_local() if isinstance(param, DTensor) else param).add_(dist.get_rank())
    return model


def by_sequence(mesh, norms=True, split_logits=False):
    """Every parameter is a DTensor, and the tied embedding is split by the vocabulary."""
    model, rows = fresh(), Shard(1)
    logits = {"use_local_output": False} if split_logits else {"output_layouts": Replicate()}
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=rows),
        "layers.*.up": ColwiseParallel(input_layouts=rows, use_local_output=False),
        "layers.*.down": RowwiseParallel(output_layouts=rows),
        "head": ColwiseParallel(input_layouts=rows, **logits),
    }
    if norms:
        plan["layers.*.norm"] = SequenceParallel(use_local_output=True)
    parallelize_module(model, mesh, plan)
    model.head.weight = model.embed.weight
    return model


def split_loss(model, seed):
    """For logits that stay split by the vocabulary."""
    inputs, targets = batch(seed)
    loss = nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
    return loss.to_local()


class NarrowBlock(nn.Module):
    """Four ranks get 2, 2, 1 and none of its five hidden units."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 5)
        self.down = nn.Linear(5, WIDTH)

    def forward(self, hidden):
        return hidden + self.down(self.up(self.norm(hidden)).tanh())


class GatedBlock(nn.Module):
    """Its gate and its values are packed in one matrix. Once split, it computes locally."""

    def __init__(self):
        super().__init__()
        self.packed = nn.Parameter(torch.randn(2 * 12, WIDTH) / 4)
        self.down = nn.Parameter(torch.randn(WIDTH, 12) / 4)
        self.mesh = None

    def forward(self, hidden):
        inner, packed, down = hidden, self.packed, self.down
        if self.mesh is not None:
            inner = DTensor.from_local(hidden, self.mesh).to_local(grad_placements=[Partial()])
        if isinstance(packed, DTensor):
            packed, down = packed.to_local(), down.to_local()
        gate, values = nn.functional.linear(inner, packed).chunk(2, -1)
        result = nn.functional.linear(gate.sigmoid() * values, down)
        if self.mesh is not None:
            result = DTensor.from_local(result, self.mesh, [Partial()]).full_tensor()
        return hidden + result


def gated_model():
    return TinyModel(GatedBlock)


def packed(mesh, marked=False):
    """With `marked`, the shards are plain parameters with Megatron's attributes."""
    model = fresh(gated_model)
    for layer in model.layers:
        layer.mesh = mesh
        for name, placement in (("packed", _StridedShard(0, split_factor=2)), ("down", Shard(1))):
            whole = getattr(layer, name).detach()
            split = distribute_tensor(whole, mesh, [placement], src_data_rank=None)
            setattr(layer, name, param := nn.Parameter(split.to_local() if marked else split))
            if marked:
                param.tensor_model_parallel, param.partition_dim = True, placement.dim
                param.partition_stride = getattr(placement, "split_factor", 1)
    return model
