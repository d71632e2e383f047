"""Trains a model with Shardline and with one plain PyTorch process, side by side."""

import functools
import itertools

import gpus
import torch
import torch.distributed as dist
from torch import nn

import shardline
from shardline.utils import safe_get_full_fp32_param

SGD = functools.partial(torch.optim.SGD, lr=0.1)
# A large epsilon, or Adam turns the rounding noise of a zero gradient into a full step.
ADAMW = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3, weight_decay=0.1)


def mlp(*widths):
    widths = widths or (13, 37, 29, 3)
    layers = [nn.Linear(a, b) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*(module for layer in layers for module in (layer, nn.Tanh())))


def randn(seed, *shape):
    values = torch.randn(*shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return values.to(torch.get_default_device())


def randint(seed, high, *shape):
    values = torch.randint(high, shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return values.to(torch.get_default_device())


def regression(model, seed):
    """A loss for `mlp()` on the micro-batch that `seed` stands for."""
    weight = next(model.parameters())
    outputs = model(randn(seed, 4, 13).to(weight.device, weight.dtype)).float()
    return (outputs - randn(seed + 1, 4, 3).to(weight.device)).square().mean()


class Experts(nn.Module):
    """Rank 0 uses the first, rank 1 the second, and nobody the third."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(mlp() for _ in range(3))

    def forward(self, seed):
        return regression(self.experts[seed // 2 % 2], seed)


class Reference:
    """Runs all ranks' micro-batches, averages their gradients in fp32, and keeps fp32 masters."""

    def __init__(self, model, make_optimizer, clip):
        self.model = model
        self.clip = clip
        self.masters = [nn.Parameter(p.detach().float().clone()) for p in model.parameters()]
        self.optimizer = make_optimizer(self.masters)

    def backward(self, loss, ranks, loss_scale=1.0):
        (loss * loss_scale).backward()
        for param, master in zip(self.model.parameters(), self.masters, strict=True):
            if param.grad is not None:
                share = param.grad.to_dense().float() / loss_scale / ranks
                master.grad = share if master.grad is None else master.grad + share
                param.grad = None

    def step(self):
        norm = nn.utils.clip_grad_norm_(self.masters, self.clip or float("inf"))
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.write(lambda index, master: None)
        return norm.item()

    @torch.no_grad()
    def write(self, change):
        for index, (param, master) in enumerate(
            zip(self.model.parameters(), self.masters, strict=True)
        ):
            change(index, master)
            param.copy_(master)


class Pair:
    """`make_optimizer` takes a list of parameters. Every rank starts from different weights."""

    def __init__(self, config, make_model=mlp, make_optimizer=SGD, **arguments):
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        torch.manual_seed(0)
        plain = make_model().cuda() if gpus.CUDA else make_model()
        torch.manual_seed(self.rank)
        self.model = make_model()
        self.tolerance = 2e-6
        for key, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
            if config.get(key, {}).get("enabled"):
                for param in plain.parameters():
                    param.data = param.data.to(dtype)
        self.reference = Reference(plain, make_optimizer, config["gradient_clipping"])
        if "optimizer" not in config:
            arguments["optimizer"] = make_optimizer(list(self.model.parameters()))
        self.engine, self.optimizer, _, _ = shardline.initialize(
            model=self.model, config=config, **arguments
        )
        self.steps = 0

    def seed(self, rank, micro_step=0):
        return 1000 * self.steps + 100 * micro_step + 2 * rank

    def reference_backward(self, loss_of, micro_steps=None):
        window = self.engine.gradient_accumulation_steps()
        for micro_step in range(micro_steps or window):
            for rank in range(self.ranks):
                loss = loss_of(self.reference.model, self.seed(rank, micro_step)) / window
                self.reference.backward(loss, self.ranks, self.optimizer.loss_scale)

    def reference_step(self):
        """Call it after the engine's step. Compares the norms and the weights."""
        norm = self.reference.step()
        assert abs(self.engine.get_global_grad_norm() - norm) <= 10 * self.tolerance * (1 + norm)
        self.steps += 1
        self.check()

    def train(self, loss_of=regression, steps=3):
        """`loss_of(model, seed)` gives the loss of one micro-batch."""
        for _ in range(steps):
            self.reference_backward(loss_of)
            for micro_step in range(self.engine.gradient_accumulation_steps()):
                self.engine.backward(loss_of(self.engine, self.seed(self.rank, micro_step)))
                self.engine.step()
            self.reference_step()

    def check(self):
        named = self.model.named_parameters()
        for (name, param), expected in zip(named, self.reference.masters, strict=True):
            master = safe_get_full_fp32_param(param)
            torch.testing.assert_close(
                master, expected.detach(), atol=self.tolerance, rtol=0, msg=f"{name}: {{}}".format
            )
            assert torch.equal(param, master.to(param.dtype)), name
