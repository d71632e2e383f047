"""Runs one piece of user code on an engine's model and on its plain twin, in fp32."""

import copy

import torch
import torch.distributed as dist
from parity import SGD, mlp, regression

import shardline


class Twins:
    """The plain model takes the micro-batches of all ranks in one backward pass."""

    def __init__(self, config, make_model=mlp, make_optimizer=SGD, loss_of=regression):
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        torch.manual_seed(0)
        self.model = make_model()
        self.plain = copy.deepcopy(self.model)
        self.plain_optimizer = make_optimizer(list(self.plain.parameters()))
        self.engine, self.optimizer, _, _ = shardline.initialize(
            model=self.model, optimizer=make_optimizer(list(self.model.parameters())), config=config
        )
        self.loss_of = loss_of
        self.window = self.engine.gradient_accumulation_steps()
        self.batches = 0

    def backward(self, backward=None):
        self.batches += 1
        seeds = [100 * self.batches + 2 * rank for rank in range(self.ranks)]
        total = sum(self.loss_of(self.plain, seed) for seed in seeds)
        (total / self.ranks / self.window).backward()
        (backward or self.engine.backward)(self.loss_of(self.engine, seeds[self.rank]))

    def both(self, code):
        """Runs `code(model)` on both, and compares what it returns."""
        results = []
        for model in (self.plain, self.model):
            torch.manual_seed(self.batches)
            results.append(code(model))
        expected, actual = results
        name = getattr(code, "__name__", "")
        torch.testing.assert_close(
            torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, actual),
            expected,
            atol=1e-5,
            rtol=1e-4,
            msg=f"{name}: {{}}".format,
        )

    def step(self):
        if self.engine.is_gradient_accumulation_boundary():
            self.plain_optimizer.step()
            self.plain_optimizer.zero_grad()
        self.engine.step()
        self.both(weights)

    def train(self, between=None, windows=1, backward=None):
        """`between(model)` runs after each backward pass."""
        for _ in range(windows * self.window):
            self.backward(backward)
            if between is not None:
                self.both(between)
                self.both(gradients)
            self.step()


def weights(model):
    return {name: param.detach() for name, param in model.named_parameters()}


def gradients(model):
    return {name: param.grad for name, param in model.named_parameters()}
