"""What engines and groups take from a process and give back, and the deadline that they get."""

import copy
import gc
import os
import pickle
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from backend_ranks import host_each, init, meet, on, one_host
from parity import ADAMW, mlp, regression
from ranks import Setup, on_ranks

import shardline

pytestmark = pytest.mark.cpu_only


def resources():
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def assert_back_to(before):
    """A thread that has been joined stays in /proc for a moment."""
    for _ in range(500):
        if (now := resources()) == before:
            return
        time.sleep(0.01)
    pytest.fail(f"threads and descriptors went from {before} to {now}")


def trained(model, setup, **config):
    optimizer = ADAMW(model.parameters())
    config = setup.config() | config
    engine, optimizer, *_ = shardline.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(regression(engine, dist.get_rank()))
    engine.step()
    return engine, optimizer


def test_a_destroyed_engine_leaves_nothing_for_the_garbage_collector():
    @on_ranks(3, stress=False)
    def _(rank):
        gc.disable()
        before = resources()
        for setup in (Setup(2, 3, "gloo"), Setup(1, 3, "shared", ("nvme", "none"))):
            model = mlp()
            engine, optimizer = trained(model, setup)
            loss = regression(model, 0).item()
            assert resources() > before
            engine.destroy()
            assert_back_to(before)
            with shardline.zero.GatheredParameters(model.parameters(), modifier_rank=0):
                assert regression(model, 0).item() == loss

        setup = Setup(3, 3, "gloo")
        with shardline.zero.Init(config_dict_or_path=setup.config()):
            model = mlp()
        engine, optimizer = trained(model, setup)
        loss = regression(model, 0).item()
        engine.destroy()
        del engine, optimizer
        for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert regression(twin, 0).item() == loss
        del model
        assert_back_to(before)

        engine, optimizer = trained(mlp(), setup)
        weights = engine.module.state_dict()
        expected = {name: weight.clone() for name, weight in weights.items()}
        engine.destroy()
        del engine, optimizer
        assert all(torch.equal(weights[name], weight) for name, weight in expected.items())


def test_a_destroyed_group_leaves_nothing_for_the_garbage_collector():
    @on(host_each(2))
    def _(rank):
        gc.disable()
        before = resources()
        group = dist.new_group()
        dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().wait()
        meet("reduced")
        dist.destroy_process_group(group)
        del group
        assert_back_to(before)
        meet("counted")  # An exit closes descriptors on the other rank too.


@pytest.mark.parametrize("backend", ["gloo", "shardline"])
def test_the_default_deadline_is_that_of_the_group(backend):
    def deadline(**settings):
        with shardline.zero.Init():
            model = mlp()
        of_init = model[0].weight._handle.connection.native.timeout()
        engine, _ = trained(model, Setup(3, 2, "shared"), shardline=settings)
        return of_init, engine._session.runtime.connection.native.timeout()

    @on(one_host(2), start=False)
    def _(rank):
        init(backend, timeout=timedelta(hours=2))
        assert deadline() == (7200, 7200)
        assert deadline(timeout_s=50) == (7200, 50)
        shardline.init_distributed(timeout=timedelta(days=2000))
        assert deadline() == (1e6, 1e6)
        with pytest.raises(ValueError, match="`timeout` must be a positive datetime"):
            shardline.init_distributed(timeout=7200)
        meet("checked")
        if rank == 0:
            shardline.init_distributed(timeout=timedelta(seconds=0.3))
            with pytest.raises(RuntimeError, match=r"1 did not reach initialize within 0\.3 s"):
                trained(mlp(), Setup(3, 2, "shared"), shardline={})
        meet("done")
