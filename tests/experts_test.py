"""Expert parallelism: data ranks with different experts have one norm, one skip and one result."""

import copy
import functools
import math

import gpus
import pytest
import torch
from expert_models import mixture_model, split_experts
from mesh_parity import assert_same_run, config_of, mesh_of, plain_run, token_loss, train
from parity import ADAMW
from ranks import Setup, on_ranks
from tensor_models import fresh

import shardline
from shardline.utils import safe_get_full_fp32_param, safe_get_full_grad

COPYING = "gpu" if gpus.MODE else "copying"
NEAR = "cpu" if gpus.MODE else "nvme"


def check(setup, route, rank, experts, mesh=None, make_optimizer=ADAMW, **extra):
    expected = plain_run(4, mixture_model, make_optimizer=make_optimizer, bf16="bf16" in extra)
    model, config = split_experts(fresh(mixture_model), experts), config_of(setup, route, **extra)
    norms, _ = train(model, route, config, rank, mesh, make_optimizer=make_optimizer)
    # In bf16 an expert's gradient is rounded after the sum over its ranks' tokens, not before.
    assert_same_run(model, norms, expected, tolerance=2e-3 if "bf16" in extra else 2e-6)


def test_experts_train_as_one_process():
    @on_ranks(4)
    def _(rank):
        pairs, apart = mesh_of(dp=2, ep=2), mesh_of(ep=4)
        for stage, route in enumerate(["initialize", "shard", "initialize", "shard"]):
            check(Setup(stage, 4, COPYING), route, rank, pairs["ep"])
        check(Setup(3, 4, COPYING), "initialize", rank, apart)
        check(Setup(3, 4, COPYING), "initialize", rank, pairs["ep"], own={"shard_size": 2})
        check(Setup(3, 4, COPYING), "shard", rank, pairs["ep"], bf16={"enabled": True})
        check(Setup(3, 4, COPYING, (NEAR, NEAR)), "initialize", rank, pairs["ep"])
        if not gpus.MODE:
            check(Setup(3, 4, "shared"), "shard", rank, pairs["ep"])
        rmsprop = functools.partial(torch.optim.RMSprop, lr=0.01, eps=1e-2)
        for stage in (0, 3):
            check(Setup(stage, 4, COPYING), "initialize", rank, pairs["ep"], make_optimizer=rmsprop)


@pytest.mark.parametrize("stage", [1, 3])
def test_experts_can_be_read_and_written(stage):
    @on_ranks(4)
    def _(rank):
        plain, model = fresh(mixture_model), fresh(mixture_model)
        split_experts(model, mesh_of(dp=2, ep=2)["ep"])
        outside = model.layers[1].down
        optimizer = ADAMW([p for p in model.parameters() if p is not outside])
        shardline.shard(model, optimizer, config=config_of(Setup(stage, 4, COPYING), "shard"))
        with torch.no_grad():
            for each in (model, plain):
                each.layers[0].up.mul_(0.5)
        token_loss(model, rank).backward()
        for seed in range(4):
            (token_loss(plain, seed) / 4).backward()
        ours, theirs = model.layers[0].up, plain.layers[0].up
        torch.testing.assert_close(safe_get_full_grad(ours), theirs.grad)
        torch.testing.assert_close(outside.grad.full_tensor(), plain.layers[1].down.grad)
        ours.grad.add_(ours.detach())
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad + theirs)

        before = safe_get_full_fp32_param(model.embed.weight)
        ours.grad.to_local().mul_(torch.full((2, 1, 1), math.inf if rank % 2 else 1.0).to(before))
        optimizer.step()  # Only half of the ranks have the experts that overflow.
        assert torch.equal(safe_get_full_fp32_param(model.embed.weight), before)
        assert torch.equal(safe_get_full_fp32_param(ours), theirs)


def test_writes_are_compared_among_the_ranks_with_the_same_experts():
    @on_ranks(4)
    def _(rank):
        model = split_experts(fresh(mixture_model), mesh_of(dp=2, ep=2)["ep"])
        optimizer = torch.optim.RMSprop(model.parameters())
        config = config_of(Setup(2, 4, COPYING), "shard", {"shard_size": 2})
        shardline.shard(model, optimizer, config=config)
        experts = model.layers[0].up

        def step(written):
            token_loss(model, rank).backward()
            experts.grad.to_local().add_(written)
            optimizer.step()
            optimizer.zero_grad()

        step(rank % 2)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        step(rank % 2)
        with pytest.raises(RuntimeError, match="written differently on rank 3 and on rank 1"):
            step(max(rank, 2) if rank % 2 else 0)
