"""Stages of `torch.distributed.pipelining` train as one plain process does."""

import functools
import logging
import math
import os
import types
from unittest import mock

import gpus
import plain_loops
import pytest
import torch
import torch.distributed as dist
from mesh_parity import CLIP, SKIPPED, STEPS, VOCABULARY, WIDTH, Block, mesh_of
from parity import ADAMW
from pipelines import (
    MICRO_BATCHES,
    Counting,
    Model,
    Run,
    assert_same_run,
    compare,
    cross_entropy,
    cut,
    device,
    feed,
    micro_batches,
    overflowing,
    plain_run,
    samples_of,
    stage_of,
    torchtitans,
    train,
)
from ranks import Setup, on_ranks
from torch import nn
from torch.distributed import pipelining
from torch.distributed.pipelining import ScheduleGPipe
from torch.distributed.tensor import Replicate, parallel
from torch.utils.checkpoint import checkpoint

import shardline
from shardline._plain.loop import find_loop
from shardline._session.gradient_values import EngineGradient
from shardline.utils import safe_get_full_fp32_param

RMSPROP = functools.partial(torch.optim.RMSprop, lr=0.01, eps=1e-2)
OFFLOADED = ("cpu" if gpus.MODE else "nvme", "none")


class Recomputed(Block):
    def forward(self, hidden):
        return checkpoint(super().forward, hidden, use_reentrant=False)


def test_two_stages_of_two_data_ranks():
    @on_ranks(4)
    def _(rank):
        mesh = mesh_of(pp=2, dp=2)
        for run in (
            Run(0, ScheduleGPipe, calls=2),
            Run(0, bf16=True, clip=torchtitans),
            Run(1, ScheduleGPipe, bf16=True, tiers=OFFLOADED, path="shared"),
            Run(1, calls=2, no_sync=1, scale_grads=False, make_block=Recomputed),
            Run(1, calls=2, no_sync=2, scale_grads=False, clip=torchtitans),
            Run(2, ScheduleGPipe, tied=False, clip=torchtitans, path="gloo"),
            Run(2, calls=2, no_sync=1, make_optimizer=RMSPROP, tiers=OFFLOADED),
        ):
            compare(run, mesh)
        compare(Run(2, bf16=True), mesh_of(dp=2, pp=2))


def test_four_stages_and_replicas():
    @on_ranks(4)
    def _(rank):
        compare(Run(1, calls=2), mesh_of(pp=4, dp=1))
        compare(Run(2, ScheduleGPipe, bf16=True, clip=torchtitans), mesh_of(pp=4))
        compare(Run(2), mesh_of(pp=2, dp_replicate=2, dp_shard=1))
        for mesh in (mesh_of(pp=4), mesh_of(pp=2, dp=2)):
            run, module = Run(2, tied=False), cut(with_one_bias(), mesh)
            optimizer = run.shard(module, mesh)
            norms = train(run, module, optimizer, run.schedule_of(stage_of(module, mesh)), mesh)
            assert_same_run(module, norms, plain_run(run, samples_of(mesh)[1], with_one_bias()))


def with_one_bias():
    """Three layers have it, and it is so small that only one data rank has a shard."""
    model = Run(tied=False).whole()
    for number in (0, 1, 3):
        model.layers[number].norm.bias = model.layers[0].norm.bias
        shardline.tie_across_stages(model.layers[number].norm, "shift", "bias")
    return model


def test_with_tensor_parallelism():
    @on_ranks(4)
    def _(rank):
        mesh, run = mesh_of(pp=2, dp=1, tp=2), Run(1)
        module = run.module(mesh)
        plan = {
            "up": parallel.ColwiseParallel(use_local_output=False),
            "down": parallel.RowwiseParallel(),
        }
        for layer in filter(None, module.layers):
            parallel.parallelize_module(layer, mesh["tp"], plan)
        if module.head is None:
            style = parallel.RowwiseParallel(input_layouts=Replicate())
        else:
            style = parallel.ColwiseParallel(output_layouts=Replicate())
            # Uneven shards give the logits padded strides, which a stage refuses.
            module.register_forward_hook(lambda _module, _inputs, logits: logits.contiguous())
        parallel.parallelize_module(module.head or module.embed, mesh["tp"], style)
        optimizer = run.shard(module, mesh)
        norms = train(run, module, optimizer, run.schedule_of(stage_of(module, mesh)), mesh)
        assert_same_run(module, norms, plain_run(run, 1))


@pytest.mark.cpu_only
def test_over_our_own_backend(tmp_path):
    @on_ranks(4)
    def _(rank):
        dist.barrier()  # Another rank may still be connecting.
        dist.destroy_process_group()
        store = dist.FileStore(str(tmp_path / "store"), 4)
        dist.init_process_group("shardline", store=store, rank=rank, world_size=4)
        mesh = mesh_of(pp=2, dp=2)
        assert dist.get_backend(mesh["pp"].get_group()) == "shardline"
        compare(Run(2), mesh)
        compare(Run(1, ScheduleGPipe), mesh)


@pytest.mark.parametrize("max_norm", [0.0, 0.05, math.inf])
def test_our_clipping_is_torchs_without_a_pipeline(max_norm):
    def loop(model, optimizer, loss):
        clip = (
            shardline.clip_grad_norm_
            if find_loop(model)
            else lambda m, most: nn.utils.clip_grad_norm_(m.parameters(), most)
        )
        norms = []
        for step in range(2):
            loss(step).backward()
            norms += [clip(model, max_norm), clip(model, max_norm)]
            optimizer.step()
            optimizer.zero_grad()
        return norms

    @on_ranks(2)
    def _(rank):
        plain_loops.compare(Setup(3, 2, "gpu" if gpus.MODE else "copying"), loop)


def test_what_a_step_costs_and_what_else_a_loop_calls(tmp_path):
    @on_ranks(4)
    def _(rank):
        mesh = mesh_of(pp=2, dp=2)
        for check in (one_reduction_and_no_pass, evaluation, grad_scaler, clipping_one_stage):
            check(mesh)
        resuming(mesh, tmp_path)


def one_reduction_and_no_pass(mesh):
    run = Run(1)
    module = run.module(mesh)
    schedule = run.schedule_of(stage_of(module, mesh))  # This time the stage comes first.
    optimizer = run.shard(module, mesh)
    passes = find_loop(module).session.passes
    passes._native = counting = Counting(passes._native)
    read, own_read = set(), EngineGradient.read

    def note_read(values):
        read.add(values.handle.name)
        return own_read(values)

    with (
        mock.patch.object(EngineGradient, "read", note_read),
        mock.patch("shardline._session.gradient_factors.to_capsule", side_effect=AssertionError),
    ):
        norms = train(run, module, optimizer, schedule, mesh)
    assert counting.ends == [False, False, False, True] * STEPS
    assert read <= {"embed.weight", "head.weight"}
    assert_same_run(module, norms, plain_run(run, 2))

    schedule.scale_grads, counting.ends = False, []
    with module.no_sync():
        feed(schedule.step, mesh)
    assert not passes.is_settled
    feed(schedule.step, mesh)
    assert counting.ends == [False] * 7 + [True]
    if module.head is not None:
        assert module.head.weight.grad is None


def evaluation(mesh):
    run = Run(2)
    module = run.module(mesh)
    shardline.shard(module, None, mesh=mesh["dp"], config=run.config())
    with torch.no_grad():  # torch 2.10 cannot train a stage that has evaluated first.
        logits = feed(run.schedule_of(stage_of(module, mesh)).eval, mesh)
    if module.head is not None:
        inputs = torch.cat([pair[0] for pair in micro_batches(0, 0, samples_of(mesh)[0])])
        torch.testing.assert_close(logits, run.whole()(inputs))
    optimizer, schedule = run.shard(module, mesh), run.schedule_of(stage_of(module, mesh))
    norms = []
    for step in range(STEPS):
        norms += train(run, module, optimizer, schedule, mesh, [step])
        feed(schedule.eval, mesh)
    assert_same_run(module, norms, plain_run(run, 2))


def grad_scaler(mesh):
    run, norms = Run(1), []
    module = run.module(mesh)
    optimizer, scaler = run.shard(module, mesh), torch.amp.GradScaler(device().type, 256.0)
    scaler.scale(torch.ones((), device=device()))
    schedule = run.schedule_of(stage_of(module, mesh), lambda *a: scaler.scale(cross_entropy(*a)))
    for step in range(STEPS):
        with overflowing(module, step == SKIPPED and dist.get_rank() == 0):
            feed(schedule.step, mesh, step)
        scaler.unscale_(optimizer)
        norms.append(shardline.clip_grad_norm_(module, CLIP).item())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    del norms[SKIPPED]
    assert scaler.get_scale() == 128
    assert_same_run(module, norms, plain_run(run, 2))


def clipping_one_stage(mesh):
    """torch's function sees only this stage's gradients, and the tied copies still stay equal."""
    run = Run(1)
    module = run.module(mesh)
    optimizer, schedule = run.shard(module, mesh), run.schedule_of(stage_of(module, mesh))
    for step in range(2):
        feed(schedule.step, mesh, step)
        whole = shardline.clip_grad_norm_(module, math.inf)
        squares = nn.utils.clip_grad_norm_(module.parameters(), 0.1).square()
        dist.all_reduce(squares, group=mesh["pp"].get_group())
        torch.testing.assert_close(squares.sqrt(), whole)
        assert shardline.clip_grad_norm_(module, math.inf).item() == pytest.approx(
            0.1 * 2**0.5, 1e-4
        )
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    own = (module.embed or module.head).weight.detach()
    first = own.clone()
    dist.broadcast(first, 0)
    torch.testing.assert_close(own, first, atol=2e-7, rtol=0)


def resuming(mesh, directory):
    """On other stages, and with the tie whole again in the export."""
    run, norms = Run(1), []
    for own, steps in ((mesh, range(2)), (mesh_of(pp=4), range(0)), (mesh, range(2, STEPS))):
        module = run.module(own)
        optimizer = run.shard(module, own)
        shardline.load_checkpoint(module, directory)
        norms += train(run, module, optimizer, run.schedule_of(stage_of(module, own)), own, steps)
        shardline.save_checkpoint(module, directory, tag=f"{steps.stop}")
    expected = plain_run(run, 2)
    assert_same_run(module, norms, expected)
    shardline.save_weights(module, directory / "weights.pt")
    whole = Model()
    whole.load_state_dict(torch.load(directory / "weights.pt"))
    assert_same_run(whole.to(device()), norms, expected, torch.Tensor.detach)


class Repeating(Model):
    """One block runs on both stages."""

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for number in (0, 1, 2, 3, 0):
            hidden = self.layers[number](hidden)
        return self.head(hidden)


@pytest.mark.cpu_only
def test_a_traced_model_keeps_its_ties():
    @on_ranks(2)
    def _(rank):
        mesh, run = mesh_of(pp=2), Run(1)
        torch.manual_seed(0)
        expected = plain_run(run, 1, Repeating())
        torch.manual_seed(0)
        split = {"layers.2": pipelining.SplitPoint.BEGINNING}
        pipe = pipelining.pipeline(Repeating(), micro_batches(0, 0, 0)[0][:1], split_spec=split)
        module = pipe.get_stage_module(rank)
        optimizer = run.shard(module, mesh)
        stage = pipe.build_stage(rank, device(), mesh["pp"].get_group())
        norms = train(run, module, optimizer, run.schedule_of(stage), mesh)
        assert_same_run(module, norms, expected)


@pytest.mark.cpu_only
def test_a_transformers_model_keeps_its_tie():
    transformers = pytest.importorskip("transformers")

    class Llama(transformers.LlamaForCausalLM):
        def forward(self, hidden):
            body = self.model
            hidden = hidden if body.embed_tokens is None else body.embed_tokens(hidden)
            positions = body.rotary_emb(hidden, torch.arange(hidden.shape[1])[None])
            for layer in filter(None, body.layers):
                hidden = layer(hidden, position_embeddings=positions)
            return hidden if self.lm_head is None else self.lm_head(body.norm(hidden))

    def make():
        torch.manual_seed(0)
        sizes = {"vocab_size": VOCABULARY, "hidden_size": 8, "intermediate_size": 11}
        sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2}
        return Llama(transformers.LlamaConfig(**sizes, tie_word_embeddings=True))

    @on_ranks(2)
    def _(rank):
        mesh, run, module = mesh_of(pp=2), Run(1), make()
        module.model.layers[1 - rank] = None
        if rank == 0:
            module.lm_head = module.model.norm = None
        else:
            module.model.embed_tokens = None
        optimizer = run.shard(module, mesh)
        norms = train(run, module, optimizer, run.schedule_of(stage_of(module, mesh)), mesh)
        assert_same_run(module, norms, plain_run(run, 1, make()))


def test_equal_names_are_not_a_tie():
    @on_ranks(2)
    def _(rank):
        mesh, run = mesh_of(pp=2), Run(1, tied=False)
        whole = run.whole()
        masters, expected_norms = plain_run(run, 1)
        ends = [whole.embed] if rank == 0 else [whole.head]
        blocks = nn.Sequential(*whole.layers[2 * rank : 2 * rank + 2])
        module = (
            nn.Sequential(*ends, blocks)
            if rank == 0
            else nn.Sequential(nn.Identity(), blocks, *ends)
        )
        with mock.patch.object(logging.getLogger("shardline"), "warning") as warning:
            optimizer = run.shard(module, mesh)
        assert ("both have a parameter '1.0.norm.weight'" in str(warning.mock_calls)) == (rank == 0)
        norms = train(run, module, optimizer, run.schedule_of(stage_of(module, mesh)), mesh)
        torch.testing.assert_close(norms, expected_norms, atol=0, rtol=2e-5)
        names = {param: name for name, param in whole.named_parameters()}
        for param in module.parameters():
            ours, theirs = safe_get_full_fp32_param(param), masters[names[param]].detach()
            torch.testing.assert_close(ours, theirs, atol=2e-6, rtol=0)


def test_what_cannot_work_is_refused_on_all_ranks():
    @on_ranks(4, stress=False)
    def _(rank):
        mesh = mesh_of(pp=2, dp=2)
        refused_schedules(mesh)
        refused_ties(mesh)


def refused_schedules(mesh):
    run = Run(1, tied=False)
    module = run.module(mesh)
    with pytest.raises(ValueError, match="Pass stage=0, 1 or 2"):
        Run(3).shard(module, mesh)
    run.shard(module, mesh)
    stage = stage_of(module, mesh)
    for kind in (pipelining.ScheduleInterleaved1F1B, pipelining.ScheduleLoopedBFS):
        with pytest.raises(ValueError, match=f"{kind.__name__} is not supported"):
            feed(kind([stage], MICRO_BATCHES, loss_fn=cross_entropy).step, mesh)
    too_long = pipelining.PipelineStage(module, dist.get_rank(), 4, device())
    with pytest.raises(ValueError, match=r"has 4 stage\(s\) on the ranks \[0, 1, 2, 3\]"):
        feed(run.schedule_of(too_long).step, mesh)

    unnamed = mesh_of(stages=2, dp=2)
    run.shard(module := run.module(mesh), unnamed)
    with pytest.raises(ValueError, match=r"without the pipeline's dimension.* named 'pp'"):
        feed(run.schedule_of(stage_of(module, mesh)).step, mesh)

    config = Setup(1, 2, "gpu" if gpus.MODE else "copying").config(optimizer={"type": "AdamW"})
    engine, *_ = shardline.initialize(model=run.module(mesh), config=config, mesh=unnamed["dp"])
    with pytest.raises(ValueError, match="an engine cannot be a pipeline stage"):
        feed(run.schedule_of(stage_of(engine, mesh)).step, mesh)
    with pytest.raises(ValueError, match="An engine clips by its config"):
        shardline.clip_grad_norm_(engine, 1.0)
    with pytest.raises(ValueError, match="`max_norm` must be 0 or more, not nan"):
        shardline.clip_grad_norm_(module, float("nan"))


def refused_ties(mesh):
    run, is_last = Run(1), mesh["pp"].get_local_rank() == 1

    def refuses(module, message):
        with pytest.raises(ValueError, match=message):
            run.shard(module, mesh)

    module = cut(run.whole(), mesh)
    module.config = types.SimpleNamespace(tie_word_embeddings=True)
    refuses(module, r"nothing ties 'embed.weight' on pipeline stage 0 to 'head.weight' on")
    end = module.head if is_last else module.embed
    shardline.tie_across_stages(end, "wrods" if is_last else "words")
    refuses(module, "only one layer of the pipeline is tied under the name 'words'")
    shardline.tie_across_stages(end, "words")
    end.weight.requires_grad_(is_last)
    refuses(module, r"are tied, but one is \[23, 14\] torch.float32, frozen and the other")
    end.weight.requires_grad_()
    others = [param for param in module.parameters() if param is not end.weight]
    with pytest.raises(ValueError, match="must be in the stages' optimizers, or be frozen"):
        shardline.shard(module, ADAMW(others), mesh=mesh["dp"], config=run.config())
    with pytest.raises(ValueError, match="with a parameter 'weight' of its own"):
        shardline.tie_across_stages(module, "words")

    module = cut(run.whole(), mesh)
    module.embed = nn.Embedding(VOCABULARY, WIDTH)
    refuses(module, "both have an embedding 'embed.weight'")


@pytest.mark.parametrize("change", ["other settings", "other values"])
def test_tied_weights_cannot_come_apart(change):
    @on_ranks(2, stress=False, may_die=[0])
    def _(rank):
        mesh, run = mesh_of(pp=2), Run(1)
        module = run.module(mesh)
        optimizer = run.shard(module, mesh)
        if rank == 1 and change == "other settings":
            optimizer.param_groups[0]["weight_decay"] = 0.0
        elif rank == 1:
            nn.init.normal_(module.head.weight)
        feed(run.schedule_of(stage_of(module, mesh)).step, mesh)
        with pytest.raises(RuntimeError, match=f"tied to 'embed.weight' on rank 0, but.* {change}"):
            optimizer.step()


@pytest.mark.cpu_only
def test_a_dead_stage_is_named():
    @on_ranks(2, stress=False, may_die=[1])
    def _(rank):
        mesh, run = mesh_of(pp=2), Run(1)
        module = run.module(mesh)
        optimizer, schedule = run.shard(module, mesh), run.schedule_of(stage_of(module, mesh))
        train(run, module, optimizer, schedule, mesh, [0])
        if rank == 1:
            os._exit(1)
        with pytest.raises(dist.DistBackendError, match="rank 1 exited"):
            feed(schedule.step, mesh)
