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
        self.make_model, self.make_optimizer, self.loss_of = make_model, make_optimizer, loss_of
        self.model = make_model()
        self.plain = copy.deepcopy(self.model)
        self.plain_optimizer = make_optimizer(list(self.plain.parameters()))
        self._start(config)
        self.window = self.engine.gradient_accumulation_steps()
        self.clip = config["gradient_clipping"]
        self.batches = 0

    def _start(self, config):
        optimizer = self.make_optimizer(list(self.model.parameters()))
        self.engine, self.optimizer, _, _ = shardline.initialize(
            model=self.model, optimizer=optimizer, config=config
        )

    def optimizer_of(self, model):
        return self.plain_optimizer if model is self.plain else self.optimizer

    def resume(self, directory, config):
        """The engine's side goes through a checkpoint, into a new model with other weights."""
        self.engine.save_checkpoint(directory)
        self.engine.destroy()
        self.model = self.make_model()
        for new, old in zip(self.model.parameters(), self.plain.parameters(), strict=True):
            new.requires_grad_(old.requires_grad)
        self._start(config)
        self.engine.load_checkpoint(directory)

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
            atol=2e-6,
            rtol=1e-5,
            msg=f"{name}: {{}}".format,
        )

    def step(self):
        if self.engine.is_gradient_accumulation_boundary():
            if self.clip:
                torch.nn.utils.clip_grad_norm_(self.plain.parameters(), self.clip)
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
