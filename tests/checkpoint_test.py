"""Saving and resuming."""

import argparse
import collections
import functools
import random

import numpy
import pytest
import torch
import torch.distributed as dist
from parity import ADAMW, SGD
from ranks import Setup, on_ranks, setups
from resuming import (
    BF16,
    FP16,
    Net,
    assert_same,
    everything,
    optimizer_state,
    start,
    train,
    weights,
)
from safetensors.torch import load_file

import shardline

COSINE = functools.partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=10)
cpu_only = pytest.mark.cpu_only


@setups(ranks=(2,), paths=("shared", "copying"))
def test_six_steps_equal_three_a_restart_and_three_more(setup, tmp_path):
    precision = [FP16, BF16, {}, FP16][setup.stage]
    config = setup.config(gradient_accumulation_steps=2, gradient_clipping=0.5, **precision)
    config["shardline"]["async_save"] = setup.path != "shared"

    @on_ranks(setup.ranks)
    def _(rank):
        engine = train(start(config, scheduler=COSINE, dropout=0.3), 3)
        assert engine.save_checkpoint(tmp_path, client_state={"rank": rank}) is True
        unbroken = everything(train(engine, 3))
        assert 0 < engine.skipped_steps < 5 or precision is not FP16
        engine.destroy()

        engine = start(config, seed=1, scheduler=COSINE, dropout=0.3)
        path, client_state = engine.load_checkpoint(tmp_path)
        assert (path, client_state) == (str(tmp_path / "global_step3"), {"rank": rank})
        assert_same(everything(train(engine, 3)), unbroken)
        assert engine.micro_steps == 12


@cpu_only
@pytest.mark.parametrize("precision", [{}, BF16], ids=["fp32", "bf16"])
def test_it_loads_at_any_world_size_stage_and_tier(precision, tmp_path):
    chain = [
        Setup(3, 3, "shared"),
        Setup(2, 2, "gloo", ("nvme", "none")),
        Setup(3, 1, "copying", ("nvme", "nvme")),
        Setup(0, 2, "shared"),
        Setup(1, 3, "copying"),
    ]
    for number, setup in enumerate(chain):

        @on_ranks(setup.ranks)
        def _(rank, number=number, setup=setup):
            # Its largest weight takes several of the smallest windows.
            engine = start(setup.config(**precision), seed=number, width=301)
            if number > 0:
                engine.load_checkpoint(tmp_path)
                assert_same(everything(engine), torch.load(tmp_path / f"{number - 1}.pt"))
            state = everything(train(engine, 2))
            engine.save_checkpoint(tmp_path)
            if rank == 0:
                torch.save(state, tmp_path / f"{number}.pt")


@setups(stages=[3], ranks=(2,), paths=["copying"], tiers=False)
def test_a_change_of_precision_keeps_the_fp32_values(setup, tmp_path):
    @on_ranks(setup.ranks)
    def _(rank):
        engine = train(start(setup.config(**BF16)), 2)
        expected = optimizer_state(engine)
        for precision in ({}, FP16, BF16):
            engine.save_checkpoint(tmp_path, "tag")
            engine = start(setup.config(**precision), seed=1)
            engine.load_checkpoint(tmp_path)
            assert_same(optimizer_state(engine), expected)


@setups(stages=[1, 3], ranks=(2,), paths=["copying"], tiers=False)
@pytest.mark.parametrize("argument", [{"load_module_only": True}, {"load_optimizer_states": False}])
def test_weights_alone_reset_the_master(setup, argument, tmp_path):
    @on_ranks(setup.ranks)
    def _(rank):
        engine = train(start(setup.config(**BF16)), 1)
        engine.save_checkpoint(tmp_path)
        saved, later = weights(engine), optimizer_state(train(engine, 2))
        engine.load_checkpoint(tmp_path, **argument)
        assert_same(weights(engine), saved)
        masters = {k: saved[k[7:]].float() for k in later if k.startswith("master/")}
        assert_same(optimizer_state(engine), later | masters)
        assert engine.global_steps == (3 if "load_module_only" in argument else 1)


@setups(stages=[3], ranks=(2,), paths=["copying"], tiers=False)
def test_loading_into_a_running_engine_forgets_what_came_after(setup, tmp_path):
    @on_ranks(setup.ranks)
    def _(rank):
        config = setup.config(gradient_accumulation_steps=2)
        engine = start(config, optimizer=functools.partial(SGD, momentum=0.9, dampening=0.5))
        engine.save_checkpoint(tmp_path)
        expected = weights(train(engine, 2))
        engine.backward(engine(99))
        engine.step()
        engine.load_checkpoint(tmp_path)
        assert_same(weights(train(engine, 2)), expected)


@cpu_only
def test_frozen_parameters_can_stay_out(tmp_path):
    @on_ranks(2)
    def _(rank):
        config = Setup(3, 2, "shared").config()
        engine = train(start(config), 1)
        engine.save_checkpoint(tmp_path, "small", exclude_frozen_parameters=True)
        other = start(config, seed=1)
        own = {k: v for k, v in weights(other).items() if k.startswith("frozen")}
        other.load_checkpoint(tmp_path)
        assert_same(everything(other), everything(engine) | own)

    keys = {key for file in tmp_path.glob("small/*.safetensors") for key in load_file(file)}
    assert "weight/first.weight" in keys
    assert not [key for key in keys if "frozen" in key]


@cpu_only
def test_client_state_and_each_ranks_random_state_and_buffers_come_back(tmp_path):
    state = {
        "numbers": [1, 2**70, -0.5, float("inf"), None, True, "é\0"],
        (1, "key"): collections.OrderedDict({"$": {3}}),
        "args": argparse.Namespace(path=tmp_path, dtype=torch.bfloat16),
        "bytes": b"\xff",
    }
    arrays = {"tensor": torch.arange(6).view(2, 3).t().bfloat16(), "array": numpy.eye(2)}

    @on_ranks(2)
    def _(rank):
        engine = start(Setup(2, 2, "shared").config())
        engine.module.shift += rank
        shift = engine.module.shift.clone()
        engine.save_checkpoint(tmp_path, client_state=state | {"arrays": arrays})

        def draw():
            return random.random(), numpy.random.rand(), torch.rand(()).item()

        drawn = draw()
        engine.module.shift.zero_()
        _, loaded = engine.load_checkpoint(tmp_path)
        assert_same(loaded.pop("arrays"), arrays)
        assert loaded == state
        assert draw() == drawn
        assert_same(engine.module.shift, shift)


@cpu_only
def test_tags_and_latest(tmp_path):
    @on_ranks(2)
    def _(rank):
        engine = start(Setup(1, 2, "shared").config())
        assert engine.load_checkpoint(tmp_path / "none") == (None, None)
        engine.save_checkpoint(str(tmp_path), 7)
        train(engine, 1).save_checkpoint(tmp_path, "best", save_latest=False)
        train(engine, 1).save_checkpoint(tmp_path, "best", save_latest=False)
        assert (tmp_path / "latest").read_text() == "7"
        for tag, steps in ((None, 0), ("best", 2), (7, 0)):
            engine.load_checkpoint(tmp_path, tag)
            assert engine.global_steps == steps

    assert sorted(path.name for path in tmp_path.iterdir()) == ["7", "best", "latest"]


@cpu_only
def test_a_save_within_a_window_resumes_at_its_start(tmp_path):
    @on_ranks(2)
    def _(rank):
        engine = train(start(Setup(2, 2, "shared").config(gradient_accumulation_steps=2)), 1)
        engine.backward(engine(0))
        engine.step()
        engine.save_checkpoint(tmp_path)
        engine.backward(engine(2))
        engine.step()
        assert engine.global_steps == 2
        engine.load_checkpoint(tmp_path)
        assert (engine.global_steps, engine.micro_steps) == (1, 2)


@setups(stages=[2, 3], ranks=(2,), paths=["copying"])
@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors"])
def test_save_16bit_model_loads_strictly(setup, name, tmp_path):
    @on_ranks(setup.ranks)
    def _(rank):
        engine = train(start(setup.config(**BF16)), 1)
        assert engine.save_16bit_model(tmp_path / "out", name) is True
        load = torch.load if name.endswith("bin") else load_file
        state = load(tmp_path / "out" / name)
        assert_same(state, weights(engine))
        Net().load_state_dict(state, strict=True)


@cpu_only
def test_a_custom_function_loads_the_weights(tmp_path):
    def doubled(src, dst):
        with shardline.zero.GatheredParameters(dst.parameters(), modifier_rank=0):
            dst.load_state_dict({name: 2 * value for name, value in src.items()})

    @on_ranks(2)
    def _(rank):
        engine = train(start(Setup(3, 2, "copying").config()), 1)
        engine.save_checkpoint(tmp_path)
        expected = {name: 2 * value for name, value in weights(engine).items()}
        train(engine, 1).load_checkpoint(tmp_path, custom_load_fn=doubled)
        assert_same(weights(engine), expected)


@cpu_only
def test_a_budget_bounds_a_save_and_a_load(tmp_path):
    def peak_kib():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

    def wide():
        return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(12)))

    @on_ranks(1, stress=False)
    def _(rank):
        config = Setup(3, 1, "copying", ("nvme", "nvme")).config(zero={"reduce_bucket_size": 1e5})
        config["shardline"]["memory_budget"] = {"host": "64MiB"}
        engine = start(config, optimizer=ADAMW, make_model=wide)
        engine.backward(engine(torch.ones(1024)).sum())
        engine.step()
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
        before = peak_kib()
        engine.save_checkpoint(tmp_path)
        engine.load_checkpoint(tmp_path)
        dist.barrier()
        assert peak_kib() - before < 48 << 10  # A third of the checkpoint.
