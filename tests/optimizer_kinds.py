"""Small optimizers, each with a habit that some published one has, and a plain twin for them."""

import collections
import enum
import functools
import io
import itertools
import logging
import random

import numpy as np
import torch
from parity import Pair, mlp
from torch import optim

from shardline._optim.optimizers import needs

MOMENTUM = functools.partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.3)
NADAM = functools.partial(optim.NAdam, eps=1e-3)


def members(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def pair_of(config, optimizer, make_model=mlp):
    """Also the pairs of a parameter and its master in the plain process."""
    pair = Pair(config, make_model, optimizer)
    return pair, list(zip(pair.model.parameters(), pair.reference.masters, strict=True))


def small():
    return mlp(13, 11, 3)


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def assert_same_state(pair):
    ours, plain = pair.optimizer.state_dict(), pair.reference.optimizer.state_dict()
    torch.testing.assert_close(
        through_a_file(ours)["state"], plain["state"], atol=1e-6, rtol=1e-4, check_device=False
    )
    assert ours["param_groups"] == plain["param_groups"]


class UnfusedAdafactor(optim.Adafactor):
    """Its own step runs on whole tensors, each on one rank."""

    @needs("tensors")
    def step(self):
        super().step()


class Averaging(optim.Optimizer):
    """Schedule-free: it trains at one point, and `eval` moves the weights to another."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.2, "count": 0, "training": True})

    @torch.no_grad()
    def _move(self, training, weight):
        for group in self.param_groups:
            if group["training"] != training:
                group["training"] = training
                for param in group["params"]:
                    if "fast" in self.state[param]:
                        param.lerp_(self.state[param]["fast"].to(param.device), weight)

    def eval(self):
        self._move(False, -0.25)

    def train(self):
        self._move(True, 0.2)

    def rate(self):
        return self.param_groups[0]["lr"], members(self)[0].shape

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for param in group["params"]:
                fast = self.state[param].setdefault("fast", param.clone())
                fast.sub_(param.grad, alpha=group["lr"])
                param.lerp_(fast, 0.2 + 0.8 / group["count"])


class Phase(enum.Enum):
    EARLY = 1
    LATE = 2


class History:
    def __init__(self):
        self.recent = collections.deque(maxlen=2)
        self.phase = Phase.EARLY


def _counter():
    """State that only the optimizer's own `state_dict` can reach."""
    count = 0

    def access(new=None):
        nonlocal count
        count = count if new is None else new
        return count

    return access


class Hoarder(optim.Optimizer):
    """It keeps state in every place that there is."""

    def __init__(self, params, damping=1.0):
        super().__init__(params, {"lr": 0.05, "shape": lambda value: value})
        self.damping, self.steps, self.hidden = damping, 0, _counter()
        self.dice, self.python_dice = torch.Generator("cpu").manual_seed(3), random.Random(4)
        self.by_parameter = {}
        self.ticks, self.late_dice = itertools.count(1, 0.5), None

    def state_dict(self):
        return super().state_dict() | {"hidden": self.hidden()}

    def load_state_dict(self, state_dict):
        self.hidden(state_dict["hidden"])
        saved = {key: {} for key in state_dict["state"]}  # torch cannot cast a History.
        super().load_state_dict(state_dict | {"state": saved})

    @torch.no_grad()
    def step(self):
        self.steps += 1
        self.state["calls"] = self.state.get("calls", 0) + 2
        self.hidden(self.hidden() + 3)
        group = self.param_groups[0]
        group["energy"] = group.get("energy", 0) + group["params"][0].grad.square().sum(0)
        noise = torch.rand((), generator=self.dice, device="cpu").item() + self.python_dice.random()
        if self.late_dice is None:
            self.late_dice = [torch.Generator("cpu").manual_seed(5), random.Random(6)]
            self.late_dice += [np.random.default_rng(7), np.random.RandomState(8)]
        self.last_noise = torch.rand((), generator=self.late_dice[0], device="cpu").item()
        noise += (self.last_noise + sum(dice.random() for dice in self.late_dice[1:])) / 4
        counts = next(self.ticks) + self.steps + self.state["calls"] + self.hidden()
        rate = group["lr"] * (noise + 6 / counts) / (self.damping + group["energy"].sum())
        for param in group["params"]:
            state = self.state[param]
            if not state:
                both = torch.zeros(2, *param.shape, device=param.device)
                state |= {"history": History(), "both": both, "row": both[1], "mask": param > 0}
            history = state["history"]
            history.recent.append(param.grad.clone())
            state["row"].add_(sum(history.recent))
            total = self.by_parameter[param] = self.by_parameter.get(param, 0) + param.grad
            late, history.phase = history.phase is Phase.LATE, Phase.LATE
            param.sub_(rate * (state["both"].sum(0) * ~state["mask"] + late * total))


class Lagging(optim.Optimizer):
    """It wraps another, copies the weights as it is built, and skips its base's constructor."""

    def __init__(self, params):
        self.inner = optim.AdamW(params, lr=0.01, eps=1e-3)
        self.defaults = {"period": 2}
        self.state = {param: {"slow": param.detach().clone()} for param in members(self)}

    @property
    def param_groups(self):
        return self.inner.param_groups

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for param in members(self):
            param.copy_(self.state[param]["slow"].lerp_(param, 0.5))


class Viewing(optim.Optimizer):
    """It takes views of the weights in its first step, and writes through them from then on."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    def step(self):
        for param in members(self):
            flat = self.state[param].setdefault("flat", param.data.view(-1))
            flat.sub_(param.grad.view(-1), alpha=0.1)


class Swapping(optim.Optimizer):
    """It exchanges the weights with their averages, and clears its gradients itself."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.log, self.group = logging.getLogger("swapping"), torch.distributed.group.WORLD

    def zero_grad(self):
        super().zero_grad()

    @torch.no_grad()
    def step(self):
        for param in members(self):
            param.sub_(param.grad, alpha=0.1)
            self.state[param].setdefault("mean", torch.ones_like(param)).lerp_(param, 0.5)
        self.zero_grad()

    def swap(self):
        for param in members(self):
            state = self.state[param]
            param.data, state["mean"] = state["mean"], param.data


class Unsteady(optim.SGD):
    """It rounds differently on each rank but the first, as a GPU's kernels may."""

    def __init__(self, params):
        super().__init__(params, lr=0.1, momentum=0.9)
        self.gain = 1.0

    def step(self):
        for param in members(self):
            param.grad.mul_(self.gain + 1e-3 * torch.distributed.get_rank())
        super().step()


class Noisy(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for param in members(self):
            param.add_(torch.randn_like(param), alpha=0.01 * random.random())


class Sharpness(optim.SGD):
    def step(self, closure=None):
        if closure is None:
            raise ValueError("no closure")


class Curvature(optim.SGD):
    def _probe(self):
        return torch.autograd.grad([p.grad.sum() for p in members(self)], members(self))

    def step(self):
        self._probe()


class Dividing(optim.SGD):
    def step(self):
        for number, param in enumerate(members(self)):
            torch.distributed.broadcast(param.data, number % torch.distributed.get_world_size())


class CouldDivide(optim.SGD):
    def __init__(self, params):
        super().__init__(params)
        self.divides = False

    def step(self):
        if self.divides:
            torch.distributed.broadcast(members(self)[0].data, 0)


class Stepless(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})


class Flattening(optim.SGD):
    def __init__(self, params):
        super().__init__(params)
        self.flat = [param.data.view(-1) for param in members(self)]
