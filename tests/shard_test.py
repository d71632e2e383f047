"""`shardline.shard`: what a loop calls means what it means in PyTorch."""

import contextlib
import copy
import functools
import gc
import io
import warnings
import weakref
from unittest import mock

import gpus
import pytest
import torch
from loop_cases import (
    LOOPS,
    accumulated,
    clipped,
    device_of,
    dropped,
    scaled,
    simple,
    without_zero_grad,
)
from parity import ADAMW, SGD, Experts, mlp, randint, regression
from plain_loops import (
    assert_same_weights,
    compare,
    loop_config,
    mean_loss,
    own_loss,
    plain,
    sharded,
)
from ranks import Setup, on_ranks, setups
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.utils import clip_grad_norm_
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import shardline
from shardline._params.partition import Partition
from shardline._plain.checkpoints import loop_of
from shardline._session.gradient_values import EngineGradient

RMSPROP = functools.partial(torch.optim.RMSprop, lr=0.01, eps=1e-2)
FUSED = functools.partial(ADAMW, fused=True)
MAIN = Setup(3, 2, "gpu" if gpus.MODE else "copying")


@setups(ranks=(1, 2, 3))
def test_loops_have_pytorchs_numbers(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        for loop in LOOPS:
            compare(setup, loop)


@setups(stages=(1, 3), ranks=(2,), paths=["copying"])
def test_other_optimizers(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        for loop in (clipped, without_zero_grad, dropped, scaled):
            compare(setup, loop, make_optimizer=RMSPROP)
        compare(setup, clipped, make_optimizer=functools.partial(SGD, momentum=0.9))
        if not gpus.CUDA:
            compare(setup, scaled, make_optimizer=FUSED)


def test_clipping_and_unscaling_make_no_pass_over_the_gradients():
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(MAIN)
        with (
            mock.patch.object(EngineGradient, "read", side_effect=AssertionError),
            mock.patch.object(Partition, "freeze", side_effect=AssertionError),
            mock.patch(
                "shardline._session.gradient_factors.to_capsule", side_effect=AssertionError
            ),
        ):
            assert len(scaled(model, optimizer, own_loss(model))) == 8


def test_ranks_that_clip_differently_get_an_error():
    @on_ranks(2)
    def _(rank):
        model, optimizer = sharded(MAIN)
        own_loss(model)(0).backward()
        clip_grad_norm_(model.parameters(), 0.01 * (1 + rank))
        with pytest.raises(RuntimeError, match="written differently on rank 1"):
            optimizer.step()


class Tied(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 13), nn.Linear(13, 50, bias=False)
        self.layers = nn.ModuleList(mlp(13, 13) for _ in range(2))
        self.head.weight, self.reentrant = self.embed.weight, reentrant

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for layer in self.layers:
            recomputed = self.reentrant is not None
            hidden = (
                checkpoint(layer, hidden, use_reentrant=self.reentrant)
                if recomputed
                else layer(hidden)
            )
        return {"logits": self.head(hidden), "hidden": hidden}


def language(model, seed):
    tokens = randint(seed, 50, 6).to(device_of(model))
    result = model(tokens)
    penalty = result["hidden"].square().mean() + model.embed.weight.square().mean()
    return nn.functional.cross_entropy(result["logits"], tokens.flip(0)) + penalty


def twice(model, seed):
    return language(model, seed) + language(model, seed + 1)


def with_an_inner_graph(model, seed):
    start = torch.ones((), requires_grad=True)
    first = language(model, seed)
    inner = checkpoint(lambda x: x * language(model, seed + 1), start, use_reentrant=True)
    return first + inner + language(model, seed + 2)


def with_penalty(model, seed):
    value = language(model, seed)
    (gradient,) = torch.autograd.grad(value, model.embed.weight, create_graph=True)
    return value + gradient.square().sum()


@setups(stages=(0, 2, 3), ranks=(2,), paths=["copying"], tiers=False)
def test_models(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        for reentrant in (None, False, True):
            compare(setup, clipped, functools.partial(Tied, reentrant), loss_of=language)
        compare(setup, accumulated, Tied, loss_of=twice)
        compare(setup, simple, Tied, loss_of=with_penalty)
        compare(setup, simple, Tied, loss_of=with_an_inner_graph)
        compare(setup, clipped, Experts, loss_of=lambda model, seed: model(seed))


class Weighted(torch.optim.SGD):
    def step(self, closure=None, size=1):
        for param in self.param_groups[0]["params"]:
            param.data.sub_(param.grad, alpha=0.1 * size)


def test_a_step_with_arguments_and_a_parameter_that_changes_optimizer():
    def with_sizes(model, optimizer, loss):
        for step in range(2):
            loss(step).backward()
            with pytest.raises(TypeError, match="typo"):
                optimizer.step(typo=1)
            optimizer.step(size=2 + step)
            optimizer.zero_grad()

    def handed_over(model, optimizer, loss):
        other = SGD([optimizer.param_groups[0]["params"].pop()])
        for step in range(2):
            loss(step).backward()
            for each in (optimizer, other):
                each.step()
                each.zero_grad()

    @on_ranks(2)
    def _(rank):
        compare(MAIN, with_sizes, make_optimizer=Weighted)
        compare(MAIN, handed_over)


def test_a_second_optimizer_whose_parameter_one_rank_uses_without_syncing():
    def loop(model, optimizer, loss):
        other = SGD(model.experts[1].parameters())
        for step in range(2):
            with getattr(model, "no_sync", contextlib.nullcontext)():
                loss(step).backward()
            for each in (optimizer, other):
                each.step()
            model.zero_grad()

    @on_ranks(2)
    def _(rank):
        setup = Setup(1, 2, MAIN.path)
        compare(setup, loop, Experts, lambda params: SGD(params[:6]), lambda m, seed: m(seed))


def test_a_move_that_changes_nothing_before_calls_of_the_parts():
    def moved(model, optimizer, loss):
        model.to(device_of(model))
        return clipped(model, optimizer, loss)

    @on_ranks(2)
    def _(rank):
        compare(MAIN, moved, loss_of=lambda model, seed: regression(model[:], seed))


def test_autocast_and_bf16_weights():
    def in_bf16(model, seed):
        with torch.autocast(device_of(model).type, torch.bfloat16):
            return regression(model, seed)

    @on_ranks(1)
    def _(rank):
        compare(MAIN, clipped, loss_of=in_bf16)

        # Each of these steps is too small for a bf16 weight, but not for its master.
        model, optimizer = sharded(MAIN, lambda: nn.Linear(1, 1), SGD, bf16={"enabled": True})
        nn.init.ones_(model.weight)
        simple(model, optimizer, lambda _: model.weight.sum() / 128, range(20))
        assert model.weight.dtype == torch.bfloat16
        assert model.weight.item() == 1 - 2 / 128


def test_what_was_made_before_the_call_still_works():
    @on_ranks(2)
    def _(rank):
        results = []
        for shards in (False, True):
            model, optimizer = plain()
            schedule = lr_scheduler.ExponentialLR(optimizer, 0.5)
            calls = []
            for place in ("inner", "outer"):
                if shards and place == "outer":
                    pair = shardline.shard(model, optimizer, config=loop_config(MAIN))
                    assert pair[0] is model and pair[1] is optimizer

                def wrapper(step=optimizer.step, place=place, calls=calls):
                    calls.append(place)
                    step()

                optimizer.step = functools.wraps(optimizer.step)(wrapper)
            for step in range(2):
                simple(model, optimizer, (own_loss if shards else mean_loss)(model), [step])
                with warnings.catch_warnings(action="error"):
                    schedule.step()
            assert calls == ["outer", "inner"] * 2
            results.append(model)
        assert_same_weights(*results)


@setups(stages=(2, 3), ranks=(2,), paths=["copying"], tiers=False)
def test_two_models_and_a_second_optimizer(setup):
    def run(shard, loss_for):
        (first, one), (second, two) = plain(lambda: mlp(13, 20, 13)), plain()
        shard(first, one)
        shard(second, two)
        loss = loss_for(nn.Sequential(first, second))
        for step in range(4):
            if step == 2:  # A second phase.
                old, one = one, SGD(first.parameters())
                shard(first, one)
            loss(step).backward()
            for optimizer in (one, two):
                optimizer.step()
                optimizer.zero_grad()
        return nn.Sequential(first, second), old

    @on_ranks(setup.ranks)
    def _(rank):
        shard = functools.partial(shardline.shard, stage=setup.stage, config=loop_config(setup))
        model, old = run(shard, own_loss)
        assert_same_weights(model, run(lambda *_: None, mean_loss)[0])
        with pytest.raises(RuntimeError, match=r"given to shard\(\) again"):
            old.step()


@setups(stages=(1, 3), ranks=(2,), paths=["copying"])
def test_checkpoints(setup, tmp_path):
    def train(model, optimizer, schedule, steps):
        for step in steps:
            simple(model, optimizer, own_loss(model), [step])
            schedule.step()

    def start(setup):
        model, optimizer = sharded(setup)
        return model, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.7)

    @on_ranks(setup.ranks)
    def _(rank):
        model, optimizer, schedule = start(setup)
        assert shardline.load_checkpoint(model, tmp_path / "run") == (None, None)
        train(model, optimizer, schedule, range(2))
        with mock.patch("shardline._checkpoint.save.logger") as logger:
            shardline.save_checkpoint(
                model, tmp_path / "run", client_state={"epoch": 7}, scheduler=schedule
            )
        assert not logger.warning.called
        file = io.BytesIO()
        torch.save([each.state_dict() for each in (model, optimizer, schedule)], file)
        train(model, optimizer, schedule, range(2, 4))

        resumed = start(Setup(4 - setup.stage, setup.ranks, setup.path))
        train(*resumed, [9])
        with pytest.raises(ValueError, match="no scheduler is given"):
            shardline.load_checkpoint(resumed[0], tmp_path / "run")
        path, state = shardline.load_checkpoint(resumed[0], tmp_path / "run", scheduler=resumed[2])
        assert path.endswith("global_step2") and state == {"epoch": 7}
        train(*resumed, range(2, 4))
        assert_same_weights(resumed[0], copy.deepcopy(model))

        file.seek(0)
        for each, state in zip(resumed, torch.load(file), strict=True):
            each.load_state_dict(state)
        train(*resumed, range(2, 4))
        assert_same_weights(resumed[0], copy.deepcopy(model))

        shardline.save_weights(model, tmp_path / "weights.pt")
        reference = plain()[0]
        reference.load_state_dict(torch.load(tmp_path / "weights.pt"))
        assert_same_weights(model, reference, tolerance=0)

        fresh = mlp()
        engine = shardline.initialize(
            model=fresh, optimizer=ADAMW(fresh.parameters()), config=setup.config()
        )[0]
        engine.load_checkpoint(tmp_path / "run", load_lr_scheduler_states=False)
        assert engine.global_steps == 2
        with pytest.raises(ValueError, match=r"a model that shard\(\) has returned"):
            shardline.save_checkpoint(model[0], tmp_path)


@pytest.mark.cpu_only
@pytest.mark.parametrize("way", ["method", "function", "before", "passes"])
def test_compiling(way, warm_inductor):
    @on_ranks(2, stress=False)
    def _(rank):
        counters = torch._dynamo.utils.counters["stats"]
        reference, its_optimizer = plain()
        expected = clipped(reference, its_optimizer, mean_loss(reference))
        model, optimizer = plain()
        backend = "inductor" if way == "passes" else "aot_eager"
        called = torch.compile(model, backend=backend) if way == "before" else model
        config = loop_config(MAIN, compile={"deepcompile": way == "passes"})
        shardline.shard(called, optimizer, config=config)
        if way == "function":
            called = torch.compile(model, backend=backend)
        elif way != "before":
            model.compile(backend=backend)
        with mock.patch.object(
            passes := loop_of(called).session.passes, "_reduce", wraps=passes._reduce
        ):
            torch.testing.assert_close(clipped(called, optimizer, own_loss(called)), expected)
            assert passes._reduce.called == (way != "passes")
        assert counters["unique_graphs"] == 1
        assert_same_weights(model, reference)


def test_the_budget_is_planned_for():
    @on_ranks(2)
    def _(rank):
        own = MAIN.config()["shardline"] | {"memory_budget": {"device": "1GiB"}}
        loop = functools.partial(simple, steps=range(8))
        model, _ = compare(MAIN, loop, shardline=own)
        report = loop_of(model).session.runtime.native.report()
        assert report["forecast"]["memory"] and report["plan"]["kept"]


def test_a_copy_is_plain_and_a_dropped_model_is_freed():
    @on_ranks(2)
    def _(rank):
        model, optimizer = compare(MAIN, simple)
        file = io.BytesIO()
        torch.save(model, file)
        assert b"shardline._" not in file.getvalue()
        twin = copy.deepcopy(model)
        with twin.no_sync():
            regression(twin, 0).backward()
        assert type(twin[0].weight.grad) is torch.Tensor and model[0].weight.grad is not None

        # A container that only served the call may go.
        parts = [nn.Linear(13, 30), nn.Linear(30, 3)]
        together = nn.ModuleList(parts)
        _, other = shardline.shard(together, SGD(together.parameters()), config=loop_config(MAIN))
        del together, _
        gc.collect()
        before = parts[0].weight.clone()
        simple(None, other, own_loss(nn.Sequential(*parts)))
        assert not torch.equal(before, parts[0].weight)

        runtime = weakref.ref(loop_of(model).session.runtime)
        del model, optimizer
        gc.collect()
        gc.collect()
        assert runtime() is None


def test_bad_input_names_its_cause_and_changes_nothing():
    @on_ranks(2)
    def _(rank):
        model, optimizer = plain()
        for arguments, message in [
            ({"config": {"gradient_clipping": 1.0}}, "clip_grad_norm_"),
            ({"config": {"gradient_accumulation_steps": 2}}, "after the last micro-batch"),
            ({"config": {"train_batch_size": 8}}, "chooses its batches"),
            ({"config": {"optimizer": {"type": "Adam"}}}, "as an argument"),
            ({"config": {"fp16": {"enabled": True}}}, "GradScaler"),
            ({"config": {"torch_autocast": {"enabled": True}}}, "Use torch.autocast"),
            ({"stage": 3, "config": {"zero_optimization": {"stage": 2}}}, "has stage=3"),
            ({"config": {"gradient_clipping": 1, "train_batch_size": 2}}, "clipping: .*\n.*size: "),
            ({"config": {"shardline": {"typo": 1}}}, "typo"),
            ({"stage": 4}, "must be 0, 1, 2, 3"),
            ({"stage": 1 + rank}, "stage"),
            ({"mesh": (2,)}, "must be a DeviceMesh"),
        ]:
            with pytest.raises(ValueError, match=message):
                shardline.shard(model, optimizer, **arguments)
        with pytest.raises(ValueError, match="must be a torch optimizer"):
            shardline.shard(model, ADAMW)
        assert type(model[0].weight) is nn.Parameter and "step" not in vars(optimizer)

        mesh = None
        if not gpus.MODE:  # torch would make a group of its own NCCL.
            with pytest.raises(ValueError, match="takes the place of DistributedDataParallel"):
                shardline.shard(nn.parallel.DistributedDataParallel(mlp()), optimizer)
            mesh = init_device_mesh("cpu", (1, 2))
        shardline.shard(model, optimizer, mesh=mesh, config=loop_config(Setup(2, 2, MAIN.path)))
        assert loop_of(model).session.options.stage == 2
        with pytest.raises(ValueError, match="sharded already"):
            shardline.shard(model, optimizer)
        with pytest.raises(ValueError, match="not a parameter of the model"):
            shardline.shard(model, SGD(mlp().parameters()))
        reference, its_optimizer = plain()
        simple(reference, its_optimizer, mean_loss(reference))
        simple(model, optimizer, own_loss(model))
        assert_same_weights(model, reference)
