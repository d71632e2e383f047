"""One small run as a replica under torchft, on either route, and in one plain process."""

import dataclasses
import itertools
import multiprocessing
import pickle
import warnings

import gpus
import torch
from torch import nn

import shardline

CLIP = 0.01


class Model(nn.Module):
    def __init__(self, seed=0, width=40):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(nn.Linear(width, width, device="cpu") for _ in range(3))
        self.rare = nn.Parameter(torch.ones(width))
        self.unused = nn.Parameter(torch.ones(3))
        self.to(torch.get_default_device())

    def forward(self, batch, rare=False):
        for layer in self.layers:
            batch = layer(batch).tanh()
        return (batch * self.rare if rare else batch).float().square().mean()


def inputs(step, replica, rank, micro=0):
    """Only replica 1 ever has a gradient for `rare`."""
    seed = ((step * 4 + replica) * 4 + rank) * 4 + micro
    batch = torch.randn(4, 40, generator=torch.Generator().manual_seed(seed), device="cpu")
    return batch.to(torch.get_default_device()), replica == 1 and step % 2 == 1


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)


def rmsprop(model):
    """It runs its own step."""
    return torch.optim.RMSprop(model.parameters(), lr=1e-3, eps=1e-3, momentum=0.5)


def schedule(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def weights(model):
    return {name: param.detach().clone().cpu() for name, param in model.named_parameters()}


def plain(*arguments, **keywords):
    """In a child, since after a backward pass here no rank could add a simulated GPU."""
    with (
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
        multiprocessing.get_context("fork").Pool(1) as pool,
    ):
        return pickle.loads(pool.apply(train_plain, arguments, keywords))


def train_plain(lives, make=adamw, micros=1, size=2, seed=0):
    """`lives` has the replicas of each step. Returns the weights and the norms."""
    model, norms = Model(seed), []
    scheduler = schedule(optimizer := make(model))
    for step, live in enumerate(lives):
        batches = list(itertools.product(live, range(size), range(micros)))
        for batch in batches:
            (model(*inputs(step, *batch)) / len(batches)).backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), CLIP)))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return pickle.dumps((weights(model), norms))


def config_of(setup, torchft=(), **extra):
    config = (dataclasses.replace(setup, path="gpu") if gpus.MODE else setup).config(**extra)
    config["shardline"]["torchft"] = dict(torchft)
    return config


class Looped:
    """A plain loop. Each replica starts from weights of its own."""

    def __init__(self, setup, replica, rank, make=adamw, micros=1, scaled=False, **torchft):
        self.model, self.place, self.micros = Model(seed=replica), (replica, rank), micros
        self.scheduler = schedule(optimizer := make(self.model))
        kind = torch.get_default_device().type
        self.scaler = torch.amp.GradScaler(kind, 256.0, growth_interval=2, enabled=scaled)
        self.optimizer = optimizer
        shardline.shard(self.model, optimizer, config=config_of(setup, torchft))
        self.client = {"batches": 0}
        shardline.resume(self.model, self.scheduler, self.scaler, self.client)

    def step(self, factor=1.0):
        model, step = self.model, shardline.step_count(self.model)
        for micro in range(self.micros):
            loss = model(*inputs(step, *self.place, micro)) * factor / self.micros
            self.scaler.scale(loss).backward()
        self.client["batches"] += 1
        self.scaler.unscale_(self.optimizer)
        norm = float(nn.utils.clip_grad_norm_(model.parameters(), CLIP))
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.scheduler.step()
        return norm

    def state(self):
        rate, scale = self.scheduler.get_last_lr(), self.scaler.get_scale()
        return weights(self.model), (shardline.step_count(self.model), rate, scale, self.client)


class Engined:
    """The same with `initialize`."""

    def __init__(self, setup, replica, rank, make=adamw, micros=1, fp16=False, **torchft):
        extra = {"gradient_clipping": CLIP, "gradient_accumulation_steps": micros}
        extra["fp16"] = {"enabled": fp16, "initial_scale_power": 4, "loss_scale_window": 3}
        self.place, self.micros, model = (replica, rank), micros, Model(seed=replica)
        self.dtype = torch.float16 if fp16 else torch.float32
        self.model, *_ = shardline.initialize(
            model=model,
            optimizer=make(model),
            lr_scheduler=schedule,
            config=config_of(setup, torchft, **extra),
        )

    def step(self, factor=1.0):
        engine, step = self.model, self.model.global_steps
        for micro in range(self.micros):
            batch, rare = inputs(step, *self.place, micro)
            engine.backward(engine(batch.to(engine.device, self.dtype), rare) * factor)
            engine.step()
        return engine.get_global_grad_norm()

    def state(self):
        engine = self.model
        counts = engine.global_steps, engine.skipped_steps, engine.global_samples
        return weights(engine.module), (*counts, engine.get_lr(), engine.optimizer.loss_scale)


def assert_same_bits(one, other):
    torch.testing.assert_close(one[0], other[0], rtol=0, atol=0)
    assert one[1] == other[1]
