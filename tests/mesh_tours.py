"""A small model that runs on every kind of mesh, and the tours that a run takes through them."""

import dataclasses
import functools

import gpus
import torch
from mesh_parity import VOCABULARY, WIDTH, Block, batch, mesh_of
from plain_loops import loop_config
from ranks import Setup
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

import shardline
from shardline._plain.loop import find_loop

SAMPLES = 4
DEVICE = "cuda" if gpus.CUDA else "cpu"
PATH = "gpu" if gpus.MODE else "copying"
# With their ZeRO stages. There are seven, so that steps of any length visit them all.
MESHES = {
    "one": ({"others": 4, "dp": 1}, 2),
    "flat": ({"dp": 4}, 3),
    "hybrid": ({"dp_replicate": 2, "dp_shard": 2}, 3),
    "data x tensor": ({"dp": 2, "tp": 2}, 3),
    "experts": ({"rest": 2, "ep": 2}, 2),
    "pipeline x data": ({"pp": 2, "dp": 2}, 1),
    "pipeline x tensor": ({"pp": 2, "dp": 1, "tp": 2}, 0),
}


def whole(tensor, summed=False):
    if not isinstance(tensor, DTensor):
        return tensor
    return tensor.full_tensor(grad_placements=[Partial()] if summed else None)


class Layer(Block):
    """Its weights may be DTensors, with any placements."""

    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(4, 5, WIDTH) / 4)
        self.register_buffer("shift", torch.randn(WIDTH) / 4)
        self.note = torch.rand(()).item()

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state

    def forward(self, hidden):
        experts = self.experts
        among_data = isinstance(experts, DTensor) and experts.device_mesh.mesh_dim_names == ("ep",)
        mixed = whole(experts, among_data).flatten(0, 1)
        up = nn.functional.linear(self.norm(hidden), whole(self.up.weight), whole(self.up.bias))
        down = nn.functional.linear(up.tanh(), whole(self.down.weight), self.down.bias)
        shift = whole(self.shift).to(hidden.dtype) * self.note
        return hidden + down + (hidden @ mixed.T).tanh() @ mixed + shift


def make_model(seed):
    torch.manual_seed(seed)
    head = nn.Linear(WIDTH, VOCABULARY, bias=False)
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Layer(), Layer(), head)
    head.weight = model[0].weight
    return model.to(DEVICE)


def distribute(module, name, mesh, dim):
    old = getattr(module, name)
    value = distribute_tensor(old.detach(), mesh, [Shard(dim)], src_data_rank=None)
    setattr(
        module,
        name,
        nn.Parameter(value, old.requires_grad) if name in module._parameters else value,
    )


@functools.cache
def device_mesh(name):
    return mesh_of(**MESHES[name][0])


def split(name, model):
    """This rank's module, and the mesh to shard it on."""
    mesh = device_mesh(name)
    for layer in model[1:3]:
        if "tensor" in name:
            distribute(layer.up, "weight", mesh["tp"], 0)
            distribute(layer.up, "bias", mesh["tp"], 0)
            distribute(layer.down, "weight", mesh["tp"], 1)
            distribute(layer, "experts", mesh["tp"], 1)
            distribute(layer, "shift", mesh["tp"], 0)
        elif name == "experts":
            distribute(layer, "experts", mesh["ep"], 0)
    if "pipeline" in name:
        for layer in (model[0], model[3]):
            shardline.tie_across_stages(layer, "words")
        model = model[:2] if mesh["pp"].get_local_rank() == 0 else model[2:]
    if name == "experts":
        return model, mesh._flatten("dp")
    return model, mesh if name == "hybrid" else mesh["dp"]


def loss_of(logits, targets):
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


def samples(step, first=0, stride=1):
    pairs = [batch(10 * step + sample) for sample in range(first, SAMPLES, stride)]
    return map(torch.cat, zip(*pairs, strict=True))


def train_step(name, module, optimizer, step):
    mesh = find_loop(module).session.runtime.mesh
    inputs, targets = samples(step, mesh.data_rank, mesh.data_ranks)
    if mesh.stages == 1:
        loss_of(module(inputs), targets).backward()
    else:
        group = device_mesh(name)["pp"].get_group()
        stage = PipelineStage(module, mesh.stage, 2, inputs.device, group=group)
        schedule = ScheduleGPipe(stage, 2, loss_fn=loss_of)
        schedule.step(inputs) if mesh.stage == 0 else schedule.step(target=targets)
    optimizer.step()
    optimizer.zero_grad()


@dataclasses.dataclass
class Run:
    stride: int  # From one mesh to the next.
    kind: type = torch.optim.AdamW
    tier: str = "none"
    bf16: bool = False
    in_background: bool = False
    cuts_tensors: bool = True

    def optimize(self, module):
        params = list(module.parameters())
        groups = [
            {"params": [p for p in params if p.dim() > 1], "weight_decay": 0.1},
            {"params": [p for p in params if p.dim() == 1], "lr": 0.02},
        ]
        eps = (1e-3, 1e-3) if self.kind is torch.optim.Adafactor else 1e-3
        optimizer = self.kind(groups, lr=0.01, eps=eps)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def start(self, name, seed, model=None):
        module, mesh = split(name, make_model(seed) if model is None else model)
        optimizer, scheduler = self.optimize(module)
        stage = MESHES[name][1]
        tiers = (self.tier if stage else "none", self.tier if stage == 3 else "none")
        config = loop_config(Setup(stage, 4, PATH, tiers), bf16={"enabled": self.bf16})
        config["shardline"]["async_save"] = self.in_background
        shardline.shard(module, optimizer, mesh=mesh, config=config)
        return module, optimizer, scheduler

    def tour(self):
        names = [[*MESHES][hop * self.stride % len(MESHES)] for hop in range(len(MESHES) + 1)]
        return [n for n in names if self.cuts_tensors or not ("tensor" in n or n == "experts")]
