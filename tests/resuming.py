"""A small run with one of everything that a checkpoint holds."""

import torch
import torch.distributed as dist
from parity import ADAMW, randn
from torch import nn

import shardline
from shardline.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

BF16 = {"bf16": {"enabled": True}}
# The scale is too large at first, and grows again soon.
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 19, "loss_scale_window": 2}}


class Net(nn.Module):
    def __init__(self, width=37, dropout=0.0):
        super().__init__()
        self.frozen = nn.Linear(13, width).requires_grad_(False)
        self.first = nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout)
        self.tied = nn.Linear(width, width, bias=False)
        self.tied.weight = self.first.weight
        self.last = nn.Linear(width, 3)
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("shift", torch.randn(3))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, seed):
        self.calls += 1
        hidden = self.frozen(randn(seed, 4, 13).to(self.gain.dtype))
        hidden = self.tied(self.dropout(self.first(hidden).tanh())).tanh()
        output = self.gain * self.last(hidden) + self.shift
        return (output.float() - randn(seed + 1, 4, 3)).square().mean()


def start(config, seed=0, optimizer=ADAMW, scheduler=None, make_model=Net, **arguments):
    torch.manual_seed(seed)
    model = make_model(**arguments)
    torch.manual_seed(100 * seed + dist.get_rank())
    built = optimizer([param for param in model.parameters() if param.requires_grad])
    return shardline.initialize(
        model=model, optimizer=built, config=config, lr_scheduler=scheduler and scheduler(built)
    )[0]


def train(engine, steps):
    """The data follows from the engine's count of samples, and not from the world size."""
    for _ in range(steps):
        first = engine.global_samples
        for micro_step in range(engine.gradient_accumulation_steps()):
            number = first + micro_step * engine.world_size + engine.global_rank
            engine.backward(engine(2 * number))
            engine.step()
    return engine


def weights(engine):
    state = {}
    for name, value in engine.module.state_dict(keep_vars=True).items():
        state[name] = value.detach().clone().cpu()
    return state


def optimizer_state(engine, keys=("exp_avg", "exp_avg_sq", "step")):
    state = {}
    for name, param in engine.module.named_parameters():
        if param.requires_grad:
            state[f"master/{name}"] = safe_get_full_fp32_param(param).cpu()
            for key in keys:
                state[f"{key}/{name}"] = safe_get_full_optimizer_state(param, key).cpu()
    return state


def everything(engine):
    counters = ("global_steps", "global_samples", "skipped_steps")
    numbers = {name: getattr(engine, name) for name in counters}
    numbers |= {"lr": engine.get_lr()[0], "loss_scale": engine.optimizer.loss_scale}
    return weights(engine) | optimizer_state(engine) | numbers


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
