"""`"optimizer_state": "8bit"`: moments as codes, on every tier and in checkpoints."""

import copy
import functools
import itertools
import math
import re
from pathlib import Path

import gpus
import pytest
import torch
import torch.distributed as dist
from mesh_parity import mesh_of
from mesh_tours import DEVICE, distribute
from parity import ADAMW, SGD, Pair, mlp, randn, regression
from plain_loops import loop_config, sharded
from ranks import Setup, on_ranks
from resuming import BF16, assert_same, everything, optimizer_state, start, train, weights
from safetensors.torch import load_file
from swapping import swap_files
from torch import nn

import shardline
from shardline import utils
from shardline._checkpoint.open_checkpoint import OpenCheckpoint
from shardline._optim.lion import Lion
from shardline._params.region import Region

PATH = "gpu" if gpus.MODE else "copying"
HOST, DISK, ALL_ON_DISK = ("cpu", "none"), ("nvme", "none"), ("nvme", "nvme")
NO_MASTERS = {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True}}
BF16_MOMENTS = {"bf16": NO_MASTERS["bf16"] | {"bf16_optimizer_states": True}}
MOMENTS = ("exp_avg", "exp_avg_sq")
ADAM = functools.partial(torch.optim.Adam, lr=0.01, eps=1e-3, weight_decay=0.01)
MOMENTUM = functools.partial(torch.optim.SGD, lr=0.02, momentum=0.9, dampening=0.1)
LION = functools.partial(Lion, lr=0.001, betas=(0.8, 0.9), weight_decay=0.1)
# A third of its square is more than one chunk of an update on disk, and is no whole blocks.
WIDE = 451


def config_of(setup, precision=None, window=1, state="8bit", **own):
    config = setup.config(
        {"reduce_bucket_size": 100_000}, gradient_accumulation_steps=window, **(precision or {})
    )
    config["shardline"] |= own | ({"optimizer_state": state} if state else {})
    return config


def exact_config(setup, precision=None, **own):
    return config_of(setup, precision, 6 // setup.ranks, reproducible=True, **own)


def state_of(engine):
    return {name: value for name, value in everything(engine).items() if name != "calls"}


def moments_of(engine):
    return {k: v for k, v in optimizer_state(engine).items() if k.startswith("exp_avg")}


def is_coded(moment):
    """Whether all its numbers have three bits of mantissa."""
    return bool(moment.any()) and not (moment.float().view(torch.int32) & 0xFFFFF).any()


def assert_rounded(coded, exact):
    """Within half a step between points, or else too far below the largest to have a code."""
    assert is_coded(coded)
    torch.testing.assert_close(coded, exact, rtol=1 / 16, atol=exact.abs().max().item() / 2**14)


@pytest.mark.parametrize(
    ("optimizer", "keys", "setup"),
    [
        (ADAMW, MOMENTS, Setup(3, 2, PATH)),
        (ADAM, MOMENTS, Setup(2, 3, PATH, DISK)),
        (MOMENTUM, ("momentum_buffer",), Setup(1, 2, PATH, HOST)),
        (LION, ("exp_avg",), Setup(3, 2, PATH, DISK)),
    ],
    ids=["adamw", "adam", "sgd", "lion"],
)
def test_it_stays_close_to_plain_pytorch(optimizer, keys, setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(config_of(setup), make_optimizer=optimizer)
        masters = pair.reference.masters
        flat = nn.utils.parameters_to_vector
        first = flat(masters).detach()
        pair.train(steps=1)  # It has used no stored moment, so it is exact.
        pair.tolerance = math.inf
        pair.train(steps=11)
        ours = flat(utils.safe_get_full_fp32_param(p) for p in pair.model.parameters())
        # Each rounding adds about 4% of noise to a moment, which keeps it for some ten steps.
        most = 0.2 if optimizer is LION else 0.1  # A sign that it turns is two whole steps.
        assert 0 < (ours - flat(masters)).norm() < most * (flat(masters) - first).norm()
        for key in keys:
            coded = flat(pair.optimizer.state[p][key].clone() for p in pair.model.parameters())
            exact = flat(pair.reference.optimizer.state[master][key] for master in masters)
            assert is_coded(coded)
            assert (coded - exact).norm() < 0.15 * exact.norm()

        # From the same weights and moments, a step is exact again.
        params = list(pair.model.parameters())
        pair.reference.write(lambda index, master: master.copy_(params[index].detach().clone()))
        for key, (param, master) in itertools.product(keys, zip(params, masters, strict=True)):
            pair.reference.optimizer.state[master][key] = pair.optimizer.state[param][key].clone()
        pair.tolerance = 2e-6
        pair.train(steps=1)


@pytest.mark.parametrize("precision", [{}, NO_MASTERS], ids=["fp32", "no masters"])
def test_no_size_stage_tier_or_restart_changes_a_bit(precision, tmp_path):
    """Each run goes on from the checkpoint of the one before."""
    tours = {
        1: [Setup(0, 1, PATH), Setup(3, 1, PATH, ALL_ON_DISK)],
        3: [Setup(3, 3, PATH), Setup(2, 3, PATH, DISK)],
        2: [Setup(1, 2, PATH, HOST), Setup(3, 2, "gpu" if gpus.MODE else "shared")],
    }
    for ranks, tour in tours.items():

        @on_ranks(ranks)
        def _(rank, tour=tour):
            for setup in tour:
                config = exact_config(setup, precision, async_save=setup.stage == 2)
                engine = start(config, seed=setup.stage, width=WIDE)
                if setup.stage == 0:
                    train(engine, 1).save_checkpoint(tmp_path)
                    unbroken = {}
                    for _ in range(5):
                        state = state_of(train(engine, 1))
                        unbroken[engine.global_steps] = state
                    assert all(map(is_coded, moments_of(engine).values()))
                    torch.save(unbroken, tmp_path / "unbroken.pt")
                else:
                    engine.load_checkpoint(tmp_path)
                    train(engine, 1).save_checkpoint(tmp_path)
                    expected = torch.load(tmp_path / "unbroken.pt")[engine.global_steps]
                    assert_same(state_of(engine), expected)
                engine.destroy()

    assert OpenCheckpoint.open(tmp_path).common["global_steps"] == 6


@pytest.mark.parametrize(("optimizer", "keys"), [(ADAMW, MOMENTS), (LION, MOMENTS[:1])])
def test_replicas_round_alike(optimizer, keys):
    @on_ranks(4)
    def _(rank):
        results = []
        for tiers in (("none", "none"), DISK):
            config = config_of(Setup(3, 4, PATH, tiers), NO_MASTERS, shard_size=2)
            engine = train(start(config, optimizer=optimizer), 3)
            copies = [None] * 4
            dist.all_gather_object(copies, weights(engine) | optimizer_state(engine, keys))
            results += copies
            engine.destroy()
        assert is_coded(results[0]["exp_avg/first.weight"])
        for result in results:
            assert_same(result, results[0])


def test_a_step_that_fp16_skips_changes_no_moment_and_no_later_rounding():
    @on_ranks(2)
    def _(rank):
        results = []
        for tiers, overflows in ((("none", "none"), 0), (("none", "none"), 1), (DISK, 1)):
            fixed = {"fp16": {"enabled": True, "loss_scale": 128}}
            engine = start(config_of(Setup(2, 2, PATH, tiers), fixed))
            for factor in (1, *[math.inf if rank else 1] * overflows, 1, 1):
                engine.backward(engine(rank) * factor)
                engine.step()
            assert engine.skipped_steps == overflows
            results.append(optimizer_state(engine))
            assert_same(results[-1], results[0])


def test_a_plain_loop_accumulates():
    """Nothing tells `shard` that it will, so with no masters the sum is in bf16."""

    @on_ranks(2)
    def _(rank):
        for stage, precision, error in ((2, BF16, 1e-6), (1, NO_MASTERS, 2**-6)):
            own = config_of(setup := Setup(stage, 2, PATH))["shardline"]
            model, optimizer = sharded(setup, mlp, MOMENTUM, shardline=own, **precision)
            weight = model[2].weight
            regression(model, rank).backward()
            first = utils.safe_get_full_grad(weight)
            with model.no_sync():
                (regression(model, rank) / 2).backward()
            (regression(model, rank) / 4).backward()
            total = utils.safe_get_full_grad(weight)
            torch.testing.assert_close(total, 1.75 * first, rtol=error, atol=1e-7)
            optimizer.step()
            momentum = optimizer.state[weight]["momentum_buffer"].clone()
            assert is_coded(momentum)
            least = total.abs().max().item() / 2**13
            torch.testing.assert_close(momentum, total, rtol=1 / 8, atol=least)


@pytest.mark.cpu_only
def test_a_budget_moves_the_codes_to_the_disk_and_back():
    @on_ranks(2)
    def _(rank):
        def is_on_device():
            return engine.memory_report()["memory"]["device"]["optimizer state"] > 3 * WIDE**2

        def ballast(_module, _inputs, output):
            return output + 0 * output.new_ones(2**24).requires_grad_().tanh().sum()

        config = config_of(Setup(3, 2, PATH, DISK), BF16)
        expected = state_of(train(start(config, width=WIDE), 8))
        config["shardline"]["memory_budget"] = {"device": "32MiB"}
        engine = train(start(config | {"compile": {"offload_opt_states": True}}, width=WIDE), 3)
        assert is_on_device()
        with engine.module.dropout.register_forward_hook(ballast):
            train(engine, 2)
        assert not is_on_device()
        engine.replan()
        train(engine, 3)
        assert is_on_device()
        assert_same(state_of(engine), expected)


class Fitted(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(71, 50))

    def forward(self, seed):
        return (self.weight.full_tensor() - randn(seed, 71, 50)).square().sum()


def test_split_weights_train_as_they_do_with_exact_moments():
    @on_ranks(4)
    def _(rank):
        mesh, moved = mesh_of(dp=2, tp=2), []
        for state in (None, "8bit"):
            torch.manual_seed(0)
            model = Fitted().to(DEVICE)
            first = model.weight.detach().clone()
            distribute(model, "weight", mesh["tp"], 1)
            optimizer, config = ADAMW([model.weight]), loop_config(Setup(3, 4, PATH))
            config["shardline"] |= {"optimizer_state": state} if state else {}
            shardline.shard(model, optimizer, config=config, mesh=mesh["dp"])
            for seed in range(6):
                optimizer.zero_grad()
                model(seed).backward()
                optimizer.step()
            moment = utils.safe_get_full_optimizer_state(model.weight, "exp_avg_sq")
            assert is_coded(moment) == bool(state)
            moved.append(utils.safe_get_full_fp32_param(model.weight) - first)
        assert (moved[1] - moved[0]).norm() < 0.1 * moved[0].norm()


def test_all_state_takes_under_7_bytes_a_parameter_on_every_tier():
    @on_ranks(2)
    def _(rank):
        results = []
        for tiers in (("none", "none"), HOST, ALL_ON_DISK):
            engine = train(start(config_of(Setup(3, 2, PATH, tiers), NO_MASTERS), width=WIDE), 3)
            kinds = ("weight shards", "whole weights", "gradient shards", "optimizer state")
            memory = engine.memory_report()["memory"].values()
            held = sum(tier.get(kind, 0) for tier in memory for kind in kinds)
            count = sum(param.numel() for param in engine.module.parameters())
            assert 6 * count < 2 * held <= 7 * count, memory

            weight = engine.module.first.weight
            engine.backward(engine(rank))
            gradient = utils.safe_get_full_grad(weight)
            assert gradient.any() and torch.equal(gradient, gradient.bfloat16().float())
            utils.safe_set_full_grad(weight, 2 * gradient)
            assert torch.equal(utils.safe_get_full_grad(weight), 2 * gradient)
            engine.step()
            results.append(state_of(engine))
            assert_same(results[-1], results[0])
            engine.destroy()


def test_the_disk_space_and_the_least_budget_are_enough(tmp_path):
    @on_ranks(1)
    def _(rank):
        def run(budget):
            config = config_of(Setup(3, 1, PATH, ALL_ON_DISK), NO_MASTERS)
            config["shardline"]["memory_budget"] = {"host": budget}
            config["zero_optimization"]["offload_optimizer"]["nvme_path"] = tmp_path
            return start(config, width=WIDE)

        def length():
            return max(link.stat().st_size for link in swap_files(tmp_path))

        with pytest.raises(ValueError, match="can be met is") as refusal:
            run(1024)
        engine = run(int(re.search(r"can be met is (\d+) bytes", str(refusal.value))[1]))
        reserved = length()
        train(engine, 2)
        assert 4.125 * WIDE**2 < reserved == length() < 4.5 * WIDE**2


@pytest.mark.parametrize("tiers", [("none", "none"), DISK], ids=["resident", "disk"])
def test_the_state_is_read_written_and_moved_without_loss(tiers):
    @on_ranks(2)
    def _(rank):
        config = config_of(Setup(3, 2, PATH, tiers), BF16)
        expected = state_of(train(start(config), 7))
        if tiers == DISK:
            config["compile"] = {"offload_opt_states": True}
        engine = train(start(config), 4)
        assert "first.weight" not in engine.memory_report()["plan"]["offloaded_state"]
        optimizer, weight = engine.optimizer, engine.module.first.weight
        for key in MOMENTS:
            before = optimizer.state[weight][key].clone()
            assert before.dtype == torch.float32
            values = randn(1, 37, 37).abs() if key == "exp_avg_sq" else randn(1, 37, 37)
            utils.safe_set_full_optimizer_state(weight, values, key)
            assert_rounded(utils.safe_get_full_optimizer_state(weight, key), values)
            optimizer.state[weight][key].copy_(before)
        train(engine, 1)
        saved = copy.deepcopy(optimizer.state_dict())
        optimizer.state.clear()
        optimizer.load_state_dict(saved)
        train(engine, 1)
        before = moments_of(engine)
        engine.offload_states()
        assert_same(moments_of(engine), before)
        engine.reload_states()
        assert_same(state_of(train(engine, 1)), expected)


def decoded(directory, key):
    """An array of one region, by the words of docs/checkpoint-format.md."""
    checkpoint = OpenCheckpoint.open(directory)
    files = [load_file(Path(checkpoint.path, name)) for name in checkpoint.files]
    codes, scales = (torch.cat([f[k].flatten() for f in files]) for k in (key, f"scales/{key}"))
    assert (codes.dtype, len(scales)) == (torch.uint8, math.ceil(len(codes) / 64))
    top = 127 if key.startswith("first") else 255
    code, scale = codes.int() & top, scales.view(torch.int32).repeat_interleave(64)[: len(codes)]
    magnitude = torch.where(code == 0, 0, (scale - ((top - code) << 20)).view(torch.float32))
    return torch.where(codes > top, -magnitude, magnitude)


def test_a_checkpoint_converts_both_ways(tmp_path):
    """The weight is larger than the staging of a save and of a read."""
    coded, exact, width = tmp_path / "coded", tmp_path / "exact", 1101

    @on_ranks(1)
    def _(rank):
        engine = train(start(config_of(Setup(2, 1, PATH, DISK), BF16), width=width), 2)
        engine.save_checkpoint(coded)
        torch.save(moments_of(engine), tmp_path / "moments.pt")
        for key, prefix in zip(MOMENTS, ("first_moment/", "second_moment/"), strict=True):
            live = moments_of(engine)[f"{key}/first.weight"]
            assert_same(decoded(coded, f"{prefix}first.weight"), live.flatten())
            assert_same(OpenCheckpoint.open(coded).read(f"{prefix}first.weight"), live)

    @on_ranks(2)
    def _(rank):
        for precision in (BF16_MOMENTS, BF16):
            engine = start(config_of(Setup(3, 2, PATH), precision, state=None), 1, width=width)
            engine.load_checkpoint(coded)
            assert_same(moments_of(engine), torch.load(tmp_path / "moments.pt"))
        train(engine, 1).save_checkpoint(exact)
        back = start(config_of(Setup(1, 2, PATH, DISK), BF16), 2, width=width)
        back.load_checkpoint(exact)
        ours, theirs = moments_of(back), moments_of(engine)
        assert not is_coded(theirs["exp_avg/first.weight"])
        for name, moment in theirs.items():
            assert_rounded(ours[name], moment)

    def size(directory):
        return sum(file.stat().st_size for file in directory.rglob("*.safetensors"))

    assert size(exact) - size(coded) == pytest.approx((8 - 2.125) * width**2, rel=0.02)


def test_blocks_of_split_columns_load_on_any_mesh(tmp_path):
    def run(split, state):
        torch.manual_seed(0)
        model = nn.Linear(50, 701).to(DEVICE)
        mesh = mesh_of(dp=2, tp=2)
        if split:
            distribute(model, "weight", mesh["tp"], 1)
        optimizer = ADAMW(model.parameters())
        config = loop_config(Setup(3, 4, PATH))
        config["shardline"] |= {"optimizer_state": state} if state else {}
        shardline.shard(model, optimizer, config=config, mesh=mesh["dp"] if split else None)
        return model

    @on_ranks(4)
    def _(rank):
        model, values = run(True, "8bit"), randn(0, 701, 50)
        values[3, 4], values[3, 30] = math.inf, -math.inf
        utils.safe_set_full_optimizer_state(model.weight, values, "exp_avg")
        coded = utils.safe_get_full_optimizer_state(model.weight, "exp_avg")
        assert torch.equal(coded.isinf(), values.isinf())
        shardline.save_checkpoint(model, tmp_path)
        dist.barrier()
        # Neighbouring runs of these share their blocks.
        region = Region((701, 50), (((0, 701),), ((30, 33), (2, 9), (20, 27))))
        part = OpenCheckpoint.open(tmp_path).read("first_moment/weight", region=region)
        assert_same(part, torch.cat([coded[:, a:b] for a, b in region.ranges[1]], 1).cpu())
        for split, state in ((True, "8bit"), (False, None), (False, "8bit")):
            shardline.load_checkpoint(other := run(split, state), tmp_path)
            loaded = utils.safe_get_full_optimizer_state(other.weight, "exp_avg")
            # Other blocks have other largest values, and so another least code.
            tolerance = 2**-13 if state and not split else 0
            torch.testing.assert_close(loaded, coded, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "optimizer", [SGD, functools.partial(torch.optim.RMSprop, lr=1e-3)], ids=["sgd", "own step"]
)
def test_rounding_with_no_moments_resumes_and_shows_no_state(optimizer, tmp_path):
    @on_ranks(2)
    def _(rank):
        def run(tiers, seed):
            config = config_of(Setup(2, 2, PATH, tiers), NO_MASTERS, state=None)
            return start(config, seed, optimizer)

        expected = weights(train(run(("none", "none"), 0), 4))
        engine = train(run(HOST, 0), 1)
        assert any(engine.optimizer.state.values()) == (optimizer is not SGD)
        train(engine, 1).save_checkpoint(tmp_path)
        resumed = run(("none", "none"), 1)
        resumed.load_checkpoint(tmp_path)
        assert_same(weights(train(resumed, 2)), expected)
