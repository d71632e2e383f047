"""Hybrid sharding and secondary shards: four ranks on two hosts train as one process does."""

import collections
import functools
import re
import socket

import gpus
import pytest
import torch
import torch.distributed as dist
from loop_cases import LOOPS
from mesh_parity import (
    MICRO_BATCHES,
    TinyModel,
    assert_same_run,
    config_of,
    mesh_of,
    plain_run,
    token_loss,
    train,
)
from optimizer_kinds import UnfusedAdafactor
from parity import ADAMW
from plain_loops import compare
from ranks import Setup, on_ranks

import shardline
from shardline._plain.checkpoints import loop_of
from shardline.utils import safe_get_full_grad, safe_get_local_grad

COPYING = "gpu" if gpus.MODE else "copying"
PATHS = [COPYING] if gpus.MODE else [COPYING, "shared"]
BF16 = {"bf16": {"enabled": True}}


class OnHosts(Setup):
    """It leaves the transport to the engine, since the ranks are on two hosts."""

    def config(self, *args, **keys):
        config = super().config(*args, **keys)
        if not gpus.MODE:
            del config["shardline"]["transport"]
        config["shardline"] |= {"shard_size": "host"} if "zero" not in keys else {}
        return config


def join_host(rank):
    socket.gethostname = lambda: f"host{rank // 2}"


def check(setup, route, rank, mesh=None, make_optimizer=ADAMW, **extra):
    expected = plain_run(4, make_optimizer=make_optimizer, bf16="bf16" in extra)
    torch.manual_seed(rank)
    model, config = TinyModel(), config_of(setup, route, **extra)
    norms, _ = train(model, route, config, rank, mesh, make_optimizer=make_optimizer)
    assert_same_run(model, norms, expected)
    return model


@pytest.mark.parametrize("path", PATHS)
def test_replicas_train_as_one_process(path):
    @on_ranks(4)
    def _(rank):
        join_host(rank)
        for stage, route in enumerate(["initialize", "shard", "initialize", "shard"]):
            check(OnHosts(stage, 4, path), route, rank)
        check(OnHosts(3, 4, path), "initialize", rank, **BF16)
        check(OnHosts(3, 4, path), "initialize", rank, zero={"mics_shard_size": 2})
        check(OnHosts(3, 4, path), "shard", rank, mesh_of(copies=4, shards=1), zero={})
        check(OnHosts(3, 4, path), "shard", rank, mesh_of(copies=2, shards=2), zero={})
        near = "cpu" if gpus.MODE else "nvme"
        check(OnHosts(1, 4, path, (near, "none")), "initialize", rank)
        check(OnHosts(3, 4, path, ("nvme", near)), "shard", rank, **BF16)


def test_optimizers_without_a_fused_update():
    @on_ranks(4)
    def _(rank):
        join_host(rank)
        elements = functools.partial(torch.optim.RMSprop, lr=0.01, eps=1e-2)
        for make_optimizer in (elements, UnfusedAdafactor):
            check(OnHosts(3, 4, COPYING), "initialize", rank, make_optimizer=make_optimizer)


class NoisySgd(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})
        self.draws = []

    @torch.no_grad()
    def step(self):
        self.draws.append(torch.rand(()).item())
        for group in self.param_groups:
            for param in group["params"]:
                param.sub_(param.grad + torch.randn_like(param), alpha=group["lr"])


def test_replicas_of_a_shard_draw_the_same_random_numbers():
    @on_ranks(4)
    def _(rank):
        join_host(rank)
        torch.manual_seed(rank)
        config = config_of(OnHosts(2, 4, COPYING), "shard", {"optimizer_needs": "elements"})
        model = TinyModel()
        _, optimizer = train(model, "shard", config, rank, make_optimizer=NoisySgd)
        weights, draws = zip(*from_all((model.embed.weight.tolist(), optimizer.draws)), strict=True)
        assert weights[0] == weights[2]
        assert draws[:2] == draws[2:]
        assert len({*draws[0], *draws[1]}) == 2 * len(draws[0]) > 2
        assert len(set(from_all(torch.rand(()).item()))) == 4


def from_all(own):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, own)
    return values


def test_loops_that_read_and_write_gradients():
    @on_ranks(4)
    def _(rank):
        join_host(rank)
        for loop in LOOPS:
            compare(OnHosts(3, 4, COPYING), loop)


def test_a_gradient_read_within_the_window_is_the_average_over_all_ranks():
    @on_ranks(4)
    def _(rank):
        join_host(rank)
        torch.manual_seed(0)
        model, plain = TinyModel(), TinyModel().to("cuda" if gpus.CUDA else "cpu")
        plain.load_state_dict(model.state_dict())
        config = config_of(OnHosts(2, 4, COPYING), "initialize")
        optimizer = ADAMW(model.parameters())
        engine, *_ = shardline.initialize(model=model, optimizer=optimizer, config=config)
        for first in (0, 4):
            engine.backward(token_loss(engine, first + rank))
            for seed in range(first, first + 4):
                (token_loss(plain, seed) / 4 / MICRO_BATCHES).backward()
            param, expected = model.embed.weight, plain.embed.weight.grad
            torch.testing.assert_close(safe_get_full_grad(param), expected)
            torch.testing.assert_close(param.grad.abs().sum(), expected.abs().sum())
            own = expected.flatten().split(192)[rank % 2]
            torch.testing.assert_close(safe_get_local_grad(param), own)
            engine.step()


def operations_of_step(model, optimizer, rank):
    """Counts the profiler's ranges of each collective in a steady step of three micro-batches."""
    for _ in range(3):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for _ in range(3):
                token_loss(model, rank).backward()
            optimizer.step()
            optimizer.zero_grad()
    return collections.Counter(event.name for event in profile.events())


@pytest.mark.cpu_only
def test_ranks_of_one_host_share_their_weights_and_replicas_meet_once():
    @on_ranks(4)
    def _(rank):
        join_host(rank)
        model = TinyModel()
        optimizer = ADAMW(model.parameters())
        shardline.shard(model, optimizer, config=config_of(OnHosts(3, 4, "shared"), "shard"))
        assert loop_of(model).session.runtime.shares_memory
        counts = operations_of_step(model, optimizer, rank)
        averages = [count for name, count in counts.items() if "replicas' average" in name]
        assert averages
        assert set(averages) == {1}
        assert not any("the gather of" in name for name in counts)


def test_secondary_shards_train_as_one_process():
    @on_ranks(4)
    def _(rank):
        join_host(rank)
        zero = {"zero_hpz_partition_size": 2}
        near = "cpu" if gpus.MODE else "nvme"
        check(OnHosts(3, 4, COPYING), "initialize", rank, zero=zero)
        # Between hosts, GPUs would round each host's sum to 16 bits.
        exact = BF16 | ({"communication_data_type": "fp32"} if gpus.MODE else {})
        check(OnHosts(3, 4, COPYING, (near, "none")), "shard", rank, zero=zero, **exact)
        check(OnHosts(3, 4, COPYING, (near, near)), "initialize", rank, zero=zero)
        for loop in LOOPS[:3]:
            compare(OnHosts(3, 4, COPYING), loop, zero=zero)


@pytest.mark.cpu_only
def test_only_a_steps_first_gather_of_a_unit_leaves_the_host():
    @on_ranks(4)
    def _(rank):
        join_host(rank)
        model = TinyModel(layers=4)
        optimizer = ADAMW(model.parameters())
        config = config_of(OnHosts(3, 4, COPYING), "shard", zero={"zero_hpz_partition_size": 2})
        shardline.shard(model, optimizer, config=config)
        counts = operations_of_step(model, optimizer, rank)
        gathers = {n: count for n, count in counts.items() if re.search("gather of 'layers.1", n)}
        assert {"secondary" in name: count for name, count in gathers.items()} == {
            False: 1,
            True: 5,
        }


def test_shard_groups_that_span_different_numbers_of_hosts():
    @on_ranks(6)
    def _(rank):
        socket.gethostname = lambda: f"host{rank // 4}"
        _, expected = plain_run(6, bf16=True)
        torch.manual_seed(rank)
        config = config_of(OnHosts(2, 6, COPYING), "initialize", {"shard_size": 3}, **BF16)
        norms, _ = train(TinyModel(), "initialize", config, rank)
        assert norms[0] == pytest.approx(expected[0], rel=1e-5)
