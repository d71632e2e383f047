"""Trains with zero_quantized_weights, beside a plain model that has the decoded weights."""

import contextlib
import re

import gpus
import torch
from mesh_parity import TinyModel, token_loss
from parity import SGD, Pair
from ranks import Setup
from torch import nn
from torch.profiler import ProfilerActivity, profile

from shardline.utils import safe_get_full_fp32_param

PATH = "gpu" if gpus.MODE else "copying"
TWO = Setup(3, 2, PATH)
WHOLE_UP_TO = 30  # As `Setup.config` has it.
BF16 = {"bf16": {"enabled": True}}


def decoded(weight):
    """The rule of kInt8 for finite values, in blocks of 64 from the start of the weight."""
    if weight.numel() <= WHOLE_UP_TO:
        return weight
    flat = weight.detach().float().flatten()
    blocks = nn.functional.pad(flat, (0, -len(flat) % 64)).view(-1, 64)
    scale = (blocks.abs().amax(1, keepdim=True) / 127).clamp(min=2.0**-126)
    values = (blocks * (1 / scale)).round() * scale
    return values.flatten()[: len(flat)].view(weight.shape).to(weight.dtype)


def config_of(setup, zero=None, **extra):
    config = setup.config({"zero_quantized_weights": True, **(zero or {})}, **extra)
    config["shardline"]["share_memory"] = False
    return config


class Quantized(Pair):
    """The reference computes with decoded weights, and updates exact ones."""

    def __init__(self, setup, make=TinyModel, optimizer=SGD, zero=None, **extra):
        super().__init__(config_of(setup, zero, **extra), make, optimizer)
        self.check()

    def exact(self):
        named = zip(self.model.named_parameters(), self.reference.masters, strict=True)
        return {name: master.detach().to(param.dtype) for (name, param), master in named}

    @torch.no_grad()
    def check(self):
        super().check()
        plain = self.reference.model.parameters()
        for ours, theirs, master in zip(
            self.model.parameters(), plain, self.reference.masters, strict=True
        ):
            master.copy_(safe_get_full_fp32_param(ours))  # Or the last bit could change a code.
            theirs.copy_(decoded(master.to(theirs.dtype)))

    def step(self, loss_of=token_loss, between=lambda: None, after=lambda: None):
        """Unlike `train`, it reads no weight."""
        loss = loss_of(self.engine, self.seed(self.rank))
        between()
        self.engine.backward(loss)
        after()
        self.engine.step()

    def settle(self):
        """Afterwards the ranks follow an order, and no longer ask for each unit."""
        for _ in range(4):
            self.engine.backward(token_loss(self.engine, 0) * 0)  # Plain SGD changes nothing.
            self.engine.step()


@contextlib.contextmanager
def gathers():
    """Gives the bytes of the gathers of weights, by their kind."""
    found = {"": [], "exact ": [], "secondary ": []}
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        yield found
    for event in profiler.events():
        if match := re.match(r"shardline::all_gather (\d+) B, the (\w* ?)gather of", event.name):
            found[match[2]].append(int(match[1]))
