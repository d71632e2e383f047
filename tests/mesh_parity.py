"""One training run for every mesh, and the same run in one plain process.

It has a tie, sizes that divide unevenly, accumulation, clipping and a step that must be skipped.
"""

import contextlib
import math

import gpus
import torch
import torch.distributed as dist
from parity import ADAMW, Reference, randint
from plain_loops import loop_config
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.utils import clip_grad_norm_

import shardline
from shardline.utils import safe_get_full_fp32_param

STEPS, MICRO_BATCHES, CLIP = 4, 2, 0.5
SKIPPED = 2  # In this step the loss of one rank's first micro-batch is infinite.
VOCABULARY, WIDTH, LENGTH = 23, 14, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 37)
        self.down = nn.Linear(37, WIDTH)

    def forward(self, hidden):
        return hidden + self.down(self.up(self.norm(hidden)).tanh())


class TinyModel(nn.Module):
    def __init__(self, make_block=Block, layers=2):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(make_block() for _ in range(layers))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden)


def batch(seed):
    """The inputs and the targets of one micro-batch."""
    tokens = randint(seed, VOCABULARY, 2, LENGTH + 1).to("cuda" if gpus.CUDA else "cpu")
    return tokens[:, :-1], tokens[:, 1:]


def token_loss(model, seed):
    inputs, targets = batch(seed)
    return nn.functional.cross_entropy(model(inputs).float().flatten(0, 1), targets.flatten())


def seed_of(step, micro_batch, sample):
    return 1000 * step + 100 * micro_batch + sample


def mesh_of(**sizes):
    device = "cuda" if gpus.CUDA else "cpu"
    return init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def plain_run(samples, make_model=TinyModel, loss_of=token_loss, make_optimizer=ADAMW, bf16=False):
    """Returns the master weights by name, and the norm of each step that was not skipped.

    `samples` is how many different micro-batches the ranks have at a time.
    """
    torch.manual_seed(0)
    model = make_model().to("cuda" if gpus.CUDA else "cpu", torch.bfloat16 if bf16 else None)
    reference, norms = Reference(model, make_optimizer, CLIP), []
    for step in (step for step in range(STEPS) if step != SKIPPED):
        for micro_batch in range(MICRO_BATCHES):
            for sample in range(samples):
                loss = loss_of(model, seed_of(step, micro_batch, sample)) / MICRO_BATCHES
                reference.backward(loss, samples)
        norms.append(reference.step())
    names = [name for name, _ in model.named_parameters()]
    return dict(zip(names, reference.masters, strict=True)), norms


def _loss(loss_of, model, step, micro_batch, sample, overflows):
    loss = loss_of(model, seed_of(step, micro_batch, sample))
    return loss * math.inf if overflows and (step, micro_batch) == (SKIPPED, 0) else loss


def run_loop(model, optimizer, sample, overflows, loss_of=token_loss, no_sync=False):
    """For a model that `shard` has taken. Returns the norms."""
    norms = []
    for step in range(STEPS):
        for micro_batch in range(MICRO_BATCHES):
            is_early = no_sync and micro_batch < MICRO_BATCHES - 1
            with model.no_sync() if is_early else contextlib.nullcontext():
                loss = _loss(loss_of, model, step, micro_batch, sample, overflows)
                (loss / MICRO_BATCHES).backward()
        norms.append(clip_grad_norm_(model.parameters(), CLIP).item())
        optimizer.step()
        optimizer.zero_grad()
    assert not math.isfinite(norms.pop(SKIPPED))
    return norms


def run_engine(engine, sample, overflows, loss_of=token_loss):
    """Returns the norms."""
    norms = []
    for step in range(STEPS):
        for micro_batch in range(MICRO_BATCHES):
            engine.backward(_loss(loss_of, engine, step, micro_batch, sample, overflows))
            engine.step()
        norms.append(engine.get_global_grad_norm())
    assert engine.skipped_steps == 1
    del norms[SKIPPED]
    return norms


def config_of(setup, route, own=None, **extra):
    """For the route "shard" or "initialize". `own` has further keys of the section "shardline"."""
    window = {"gradient_accumulation_steps": MICRO_BATCHES, "gradient_clipping": CLIP}
    config = loop_config(setup, **extra) if route == "shard" else setup.config(**window, **extra)
    config["shardline"] |= own or {}
    return config


def train(model, route, config, sample, mesh=None, loss_of=token_loss, make_optimizer=ADAMW):
    """Returns the norms, and the engine or the optimizer. The job's last rank has the overflow."""
    optimizer = make_optimizer(list(model.parameters()))
    overflows = dist.get_rank() == dist.get_world_size() - 1
    if route == "shard":
        shardline.shard(model, optimizer, mesh=mesh, config=config)
        return run_loop(model, optimizer, sample, overflows, loss_of), optimizer
    engine, *_ = shardline.initialize(model=model, optimizer=optimizer, config=config, mesh=mesh)
    return run_engine(engine, sample, overflows, loss_of), engine


def assert_same_run(model, norms, expected, whole=safe_get_full_fp32_param, tolerance=2e-6):
    """`expected` is what `plain_run` returned. `whole` gives all of a parameter's master weight."""
    masters, expected_norms = expected
    torch.testing.assert_close(norms, expected_norms, atol=0, rtol=10 * tolerance)
    for name, param in model.named_parameters():
        torch.testing.assert_close(
            whole(param), masters[name].detach(), atol=tolerance, rtol=0, msg=f"{name}: {{}}".format
        )
