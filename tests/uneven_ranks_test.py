"""Ranks that run different code train correctly, or get a prompt error where they cannot."""

import gc
import json
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from backend_ranks import host_each, layouts, meet, on, one_host, table, two_hosts
from parity import ADAMW, Experts, Pair, mlp, randn, regression
from ranks import Setup, on_ranks, setups
from torch import nn

import shardline

pytestmark = pytest.mark.cpu_only
NO_DEADLINE_S = 3000  # Beyond the test's own.


class OptionalPart(nn.Module):
    """Only rank 1 runs the encoder, before the trunk or after it."""

    def __init__(self, first=True):
        super().__init__()
        self.parts, self.first = nn.ModuleList([mlp(), mlp()]), first

    def forward(self, seed):
        parts = [self.parts[1]] * (seed % 100 == 2) + [self.parts[0]]
        return sum(regression(part, seed) for part in parts[:: 1 if self.first else -1])


def call(model, seed):
    return model(seed)


def evaluate_unequally(pair, rank):
    with torch.no_grad():
        outputs = [pair.engine(randn(i, 4, 13)).sum() for i in range(5 if rank == 1 else 2)]
    count = torch.tensor(len(outputs))
    dist.all_reduce(count)
    return count.item()


def run_different_code(config, rank):
    idle = Pair(config, Experts, ADAMW)
    before = [param.detach().clone() for param in idle.model.experts[2].parameters()]
    idle.train(call)
    assert all(map(torch.equal, before, idle.model.experts[2].parameters()))
    Pair(config, OptionalPart).train(call)
    pair = Pair(config)
    pair.train(steps=1)
    assert evaluate_unequally(pair, rank) == 2 * dist.get_world_size() + 3
    pair.train(steps=1)


def config_for(stage, **own_keys):
    config = Setup(stage, 0, "shared").config({"reduce_bucket_size": 400})
    return config | {"shardline": {"timeout_s": NO_DEADLINE_S, **own_keys}}


@setups(ranks=[3], paths=["shared"])
def test_every_stage_on_one_host(setup):
    on_ranks(setup.ranks)(lambda rank: run_different_code(config_for(setup.stage), rank))


@layouts(host_each(3), two_hosts(0, 1, 0))
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_stages_0_to_2_across_hosts(layout, stage):
    on(layout)(lambda rank: run_different_code(config_for(stage), rank))


@layouts(one_host(3), two_hosts(0, 1, 1, 0))
@pytest.mark.parametrize("first", [True, False])
def test_a_branch_that_needs_a_gather_is_served(layout, first):
    @on(layout)
    def _(rank):
        Pair(config_for(3, share_memory=False), lambda: OptionalPart(first)).train(call, steps=4)


@layouts(one_host(2), host_each(2))
@pytest.mark.parametrize("backend", ["gloo", "shardline"])
def test_more_forward_passes_that_need_gathers_are_named(layout, backend):
    @on(layout, backend=backend)
    def _(rank):
        pair = Pair(config_for(3, share_memory=False))
        if rank == 0:
            assert evaluate_unequally(pair, rank) == 2
            return
        with pytest.raises(RuntimeError) as failure:
            evaluate_unequally(pair, rank)
        rows = table(failure.value)
        assert rows["0"].startswith("torch.distributed.all_reduce, at uneven_ranks_test.py:")
        assert rows["1"].startswith("the request for the gather of '0.")
        dist.all_reduce(torch.tensor(0))  # The default group is still whole.


@layouts(one_host(2), host_each(2))
@pytest.mark.parametrize("stage", [1, 3])
def test_a_rank_that_runs_out_of_batches_is_named(layout, stage, tmp_path):
    @on(layout, backend="gloo")
    def _(rank):
        pair = Pair(config_for(stage))
        pair.train(steps=1)
        if rank == 1:
            with pytest.raises(RuntimeError) as failure:
                pair.train(steps=1)
            rows = table(failure.value)
            assert rows["0"].startswith("torch.distributed.barrier, at uneven_ranks_test.py:")
            assert rows["1"].startswith("the ")
            shardline.dump_trace(tmp_path / "trace.json", pair.engine)
        dist.barrier()

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events if event["ph"] == "X"} == {0, 1}


@layouts(one_host(2))
def test_a_slow_rank_is_no_deadlock(layout):
    @on(layout, backend="gloo")
    def _(rank):
        pair = Pair(config_for(3, share_memory=False))
        first = dist.barrier(async_op=True) if rank == 0 else None
        if rank == 1:
            time.sleep(3)
            dist.barrier()
        pair.train(steps=1)
        assert first is None or first.wait()


@layouts(one_host(2), host_each(2))
def test_ctrl_c_ends_an_engines_wait(layout):
    @on(layout, backend="gloo")
    def _(rank):
        pair = Pair(config_for(1))
        if rank == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                pair.train(steps=1)
        meet("interrupted")
        with pytest.raises(RuntimeError, match="rank 0 was interrupted"):
            pair.train(steps=1)


def test_a_failed_engine_leaves_a_trace_when_it_ends(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLINE_TRACE_DIR", str(tmp_path))

    @on(one_host(2), backend="gloo")
    def _(rank):
        Pair(config_for(3)).train(steps=1)
        gc.collect()
        assert not list(tmp_path.iterdir())
        pair = Pair(config_for(3, share_memory=False))
        with pytest.raises(RuntimeError, match="different operations"):
            (pair.engine.save_16bit_model if rank else pair.engine.save_checkpoint)(tmp_path / "m")
        del pair
        gc.collect()

    assert len(list(tmp_path.glob("engine-rank-*.json"))) == 2
