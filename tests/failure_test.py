"""Ranks that differ, stall or die give an error on every live rank, and leave nothing behind."""

import os
import signal
import time
from pathlib import Path

import gpus
import pytest
import torch
from parity import SGD, Pair, mlp, regression
from ranks import Setup, on_ranks, setups
from torch import nn

import shardline


def named_segments():
    """Apart from those of torch's OpenMP, and of CUDA and NCCL in any process of the host."""
    foreign = ("__KMP", "cuda.", "nccl-")
    return {path for path in Path("/dev/shm").iterdir() if not path.name.startswith(foreign)}


def tied(model):
    model[2].bias = model[0].bias = nn.Parameter(torch.zeros(29))


def frozen(model):
    model[2].weight.requires_grad_(False)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda m, c, o: c.update(gradient_clipping=2),
            r"'gradient_clipping' is 0.0 on rank 0 but 2.0 on rank 2",
        ),
        (
            lambda m, c, o: c["shardline"].update(transport="gloo"),
            r"'shardline.transport'.* on rank 2",
        ),
        (
            lambda m, c, o: c.update(zero_optimisation={}),
            r"on rank 2: unknown config key 'zero_optimisation'",
        ),
        (
            lambda m, c, o: m.append(nn.Linear(3, 3)),
            r"'6.weight' is absent on rank 0 but \[3, 3\].* on rank 2",
        ),
        (
            lambda m, c, o: m[2].half(),
            r"'2.weight' is .*float32.* on rank 0 but .*float16.* on rank 2",
        ),
        (lambda m, c, o: m[2].double(), r"on rank 2: parameter '2.weight' is torch.float64"),
        (lambda m, c, o: frozen(m), r"'2.weight' is .*trainable on rank 0 but .*frozen on rank 2"),
        (lambda m, c, o: tied(m), r"'0.bias' is \[37\].* on rank 0 but \[29\].* on rank 2"),
        (lambda m, c, o: m.register_buffer("b", torch.ones(1)), r"buffer 'b' is absent on rank 0"),
        (
            lambda m, c, o: shardline.utils.set_z3_leaf_module(m[2], True),
            r"leaf module '2' is absent on rank 0",
        ),
        (lambda m, c, o: o.update(lr=0.2), r"'lr' of parameter group 0 is 0.1 on rank 0 but 0.2"),
    ],
)
def test_one_rank_with_other_inputs_fails_initialize_on_all(change, message):
    setup = Setup(3, 3, "shared")

    @on_ranks(setup.ranks)
    def _(rank):
        model, config, settings = mlp(), setup.config(), {}
        if rank == 2:
            change(model, config, settings)
        with pytest.raises(ValueError, match=message):
            optimizer = SGD(model.parameters(), **settings)
            shardline.initialize(model=model, optimizer=optimizer, config=config)
        assert type(model[2].weight) is nn.Parameter
        Pair(setup.config()).train(steps=1)


@pytest.mark.cpu_only
def test_rank_that_never_calls_initialize_is_named():
    @on_ranks(2)
    def _(rank):
        if rank == 0:
            with pytest.raises(
                RuntimeError, match=r"rank 1 did not reach initialize within 0\.5 s"
            ):
                shardline.initialize(model=mlp(), config=Setup(1, 2, "gloo").config(timeout_s=0.5))


@setups(stages=[1, 3], ranks=[3])
@pytest.mark.parametrize("fault", ["killed", "stalled"])
def test_lost_rank_is_named(setup, fault):
    patience_s = 20 if gpus.MODE == "real" else 5  # NCCL's start must fit in it.
    fate = "exited" if fault == "killed" else "did not arrive"
    before = named_segments()

    @on_ranks(setup.ranks, may_die=[1])
    def _(rank):
        # A death must be noticed long before the deadline, which is beyond the test's own.
        pair = Pair(setup.config(timeout_s=3000 if fault == "killed" else patience_s))
        pair.train(steps=1)
        torch.distributed.barrier()
        if rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
        for _ in range(2):
            with pytest.raises(RuntimeError, match=f"rank 1 {fate}") as failure:
                pair.train(steps=1)
            assert " the " in str(failure.value)  # The operation.
        pair.engine.destroy()

    assert named_segments() == before


@setups(stages=[3], ranks=[2], paths=["copying", "gloo"], gpu=False)
def test_gathers_of_different_weights_of_one_size_are_not_mixed_up(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), lambda: mlp(13, 13, 13))
        read = pair.model[2 * rank].weight.clone()
        assert torch.equal(read, pair.reference.model[2 * rank].weight)
        pair.train(lambda model, seed: model(torch.full((2, 13), seed + 1.0)).mean(), steps=1)


@setups(stages=[2], ranks=[2])
def test_learning_rates_that_drift_apart_are_an_error(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config())
        pair.optimizer.param_groups[0]["lr"] += rank
        pair.engine.backward(regression(pair.engine, 0))
        with pytest.raises(RuntimeError, match=r"learning rate.* of rank 1 differ"):
            pair.engine.step()
        pair.check()


@pytest.mark.cpu_only
def test_ranks_on_different_hosts_get_gloo_and_cannot_have_shm(monkeypatch):
    @on_ranks(2)
    def _(rank):
        config = Setup(3, 2, "shared").config()
        auto = config | {"shardline": {}}
        assert Pair(auto).engine._session.runtime.shares_memory
        monkeypatch.setattr("socket.gethostname", lambda: f"host{rank}")
        with pytest.raises(ValueError, match="rank 1 does not have the host"):
            Pair(config)
        pair = Pair(auto)
        assert not pair.engine._session.runtime.shares_memory
        pair.train(steps=1)
