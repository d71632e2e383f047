"""Trains the meshes' model as a pipeline, and in one plain process."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable

import gpus
import torch
import torch.distributed as dist
from mesh_parity import CLIP, SKIPPED, STEPS, Block, TinyModel, batch, seed_of
from parity import ADAMW, Reference
from plain_loops import loop_config
from ranks import RESIDENT, Setup
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import shardline
from shardline.utils import safe_get_full_fp32_param

LAYERS = MICRO_BATCHES = 4


def device():
    return torch.device("cuda", torch.cuda.current_device()) if gpus.CUDA else torch.device("cpu")


class Model(TinyModel):
    """Any of its layers may be None."""

    def __init__(self, tied=True, make_block=Block):
        super().__init__(make_block, LAYERS)
        if not tied:
            self.head.weight = nn.Parameter(torch.randn_like(self.embed.weight))

    def forward(self, hidden):
        for layer in filter(None, (self.embed, *self.layers, self.head)):
            hidden = layer(hidden)
        return hidden


def cut(model, mesh):
    stage, stages = mesh["pp"].get_local_rank(), mesh["pp"].size()
    for number in range(LAYERS):
        if number * stages // LAYERS != stage:
            model.layers[number] = None
    if stage > 0:
        model.embed = None
    if stage < stages - 1:
        model.head = None
    return model


def cross_entropy(logits, targets):
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


def ours(model, _mesh):
    return shardline.clip_grad_norm_(model, CLIP)


def torchtitans(model, mesh):
    norm = nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    squares = norm.square()
    dist.all_reduce(squares, group=mesh["pp"].get_group())
    nn.utils.clip_grads_with_norm_(model.parameters(), CLIP, squares.sqrt())
    return squares.sqrt()


@dataclasses.dataclass(frozen=True)
class Run:
    stage: int = 1
    schedule: type = Schedule1F1B
    path: str = "copying"
    tiers: tuple[str, str] = RESIDENT
    bf16: bool = False
    tied: bool = True
    calls: int = 1  # Of the schedule's `step`, for one of the optimizer's.
    no_sync: int = 0  # So many of them are inside it.
    scale_grads: bool = True
    clip: Callable = ours
    make_optimizer: Callable = ADAMW
    make_block: Callable = Block

    def config(self, **extra):
        setup = Setup(self.stage, 4, "gpu" if gpus.MODE else self.path, self.tiers)
        return loop_config(setup, bf16={"enabled": self.bf16}, **extra)

    def whole(self):
        torch.manual_seed(0)
        return Model(self.tied, self.make_block).to(device(), torch.bfloat16 if self.bf16 else None)

    def module(self, mesh):
        """The last stage starts from another tied weight than the first."""
        model = self.whole()
        if self.tied:
            for layer in (model.embed, model.head):
                shardline.tie_across_stages(layer, "words")
        if cut(model, mesh).embed is None and model.head is not None and self.tied:
            nn.init.normal_(model.head.weight)
        return model

    def shard(self, module, mesh, **extra):
        optimizer = self.make_optimizer(list(module.parameters()))
        data = mesh["dp"] if "dp" in mesh.mesh_dim_names else mesh
        return shardline.shard(module, optimizer, mesh=data, config=self.config(**extra))[1]

    def schedule_of(self, stage, loss=cross_entropy):
        return self.schedule(stage, MICRO_BATCHES, loss_fn=loss, scale_grads=self.scale_grads)


def stage_of(module, mesh):
    line = mesh["pp"]
    return PipelineStage(
        module, line.get_local_rank(), line.size(), device(), group=line.get_group()
    )


def samples_of(mesh):
    """This rank's, and how many there are."""
    names = [name for name in mesh.mesh_dim_names if name.startswith("dp")]
    return (mesh[names[0]].get_local_rank(), mesh[names[0]].size()) if names else (0, 1)


def micro_batches(step, call, sample):
    numbers = range(call * MICRO_BATCHES, (call + 1) * MICRO_BATCHES)
    return [batch(seed_of(step, number, sample)) for number in numbers]


def feed(method, mesh, step=0, call=0, **arguments):
    """Calls a schedule's `step` or `eval` with what this rank's stage takes."""
    parts = micro_batches(step, call, samples_of(mesh)[0])
    inputs, targets = (torch.cat(column) for column in zip(*parts, strict=True))
    stage, stages = mesh["pp"].get_local_rank(), mesh["pp"].size()
    if stage == stages - 1:
        arguments["target"] = targets
    return method(*[inputs] * (stage == 0), **arguments)


@contextlib.contextmanager
def overflowing(module, overflows):
    """Only one gradient is infinite, so no other stage hears of it through the backward pass."""
    gain = next(param for name, param in module.named_parameters() if "norm" in name)
    with gain.register_hook(lambda gradient: gradient * math.inf if overflows else gradient):
        yield


class Counting:
    """The engine, with a list of whether each backward pass was a window's last."""

    def __init__(self, native):
        self.native, self.ends, self._last = native, [], False

    def __getattr__(self, name):
        return getattr(self.native, name)

    def begin_backward(self, last):
        self._last = last
        self.native.begin_backward(last)

    def end_backward(self):
        self.ends.append(self._last)
        self.native.end_backward()


def train(run, module, optimizer, schedule, mesh, steps=range(STEPS)):
    """Returns the norms of the steps that were not skipped."""
    norms = []
    for step in steps:
        for call in range(run.calls):
            with (
                module.no_sync() if call < run.no_sync else contextlib.nullcontext(),
                overflowing(module, step == SKIPPED and dist.get_rank() == 0),
            ):
                feed(schedule.step, mesh, step, call)
        norm = run.clip(module, mesh).item()
        assert math.isfinite(norm) == (step != SKIPPED)
        norms += [norm] * (step != SKIPPED)
        optimizer.step()
        optimizer.zero_grad()
    return norms


def plain_run(run, samples, model=None, forward=lambda model, inputs: model(inputs)):
    """Returns the master weights under all their names, and the norms."""
    model = run.whole() if model is None else model
    reference, norms = Reference(model, run.make_optimizer, CLIP), []
    by_id = dict(zip(map(id, model.parameters()), reference.masters, strict=True))
    masters = {name: by_id[id(p)] for name, p in model.named_parameters(remove_duplicate=False)}
    for step in (step for step in range(STEPS) if step != SKIPPED):
        for call in range(run.calls):
            for sample in range(samples):
                for inputs, targets in micro_batches(step, call, sample):
                    _backward(run, reference, masters, forward, inputs, targets, samples)
            for master in reference.masters if run.scale_grads else ():
                master.grad /= MICRO_BATCHES  # As torch does, also to what earlier calls have left.
        norms.append(reference.step())
    return masters, norms


def _backward(run, reference, masters, forward, inputs, targets, samples):
    model = reference.model
    if not (run.bf16 and run.tied):
        reference.backward(cross_entropy(forward(model, inputs), targets), samples)
        return
    # Autograd would add the tied weight's two gradients in bf16, where stages add them in fp32.
    apart = model.head.weight = copy.deepcopy(model.embed.weight)
    loss = cross_entropy(forward(model, inputs), targets)
    model.head.weight = model.embed.weight
    reference.backward(loss, samples)
    masters["embed.weight"].grad += apart.grad.float() / samples


def assert_same_run(module, norms, expected, whole=safe_get_full_fp32_param):
    masters, expected_norms = expected
    torch.testing.assert_close(norms, expected_norms, atol=0, rtol=2e-5)
    for name, param in module.named_parameters():
        master = masters[name.replace("@1", "")].detach()
        torch.testing.assert_close(
            whole(param), master, atol=2e-6, rtol=0, msg=functools.partial("{}: {}".format, name)
        )


def compare(run, mesh, **extra):
    module = run.module(mesh)
    optimizer = run.shard(module, mesh, **extra)
    norms = train(run, module, optimizer, run.schedule_of(stage_of(module, mesh)), mesh)
    try:
        assert_same_run(module, norms, plain_run(run, samples_of(mesh)[1]))
    except AssertionError as error:
        error.add_note(f"{run} on {mesh}")
        raise
