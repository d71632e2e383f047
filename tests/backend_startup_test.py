"""The ways to start the backend, and what a job shares with its host."""

import contextlib
import time
from pathlib import Path

import gpus
import pytest
import torch
import torch.distributed as dist
from backend_calls import Call
from backend_ranks import (
    Job,
    host_each,
    init,
    layouts,
    meet,
    named_segments,
    on,
    one_host,
    table,
    two_hosts,
)

import shardline
from shardline._util.logging import logger


def assert_is_shardline(rank, group=None):
    """For two ranks. No other backend gives the table."""
    with torch.device("cpu"):
        Call("all_reduce").check(group)
        Call("ring").check(group)
        with pytest.raises(dist.DistBackendError) as caught:
            dist.all_reduce(torch.ones(8 + rank), group=group)
    assert set(table(caught.value)) == {"0", "1"}


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "backend", ["cpu:shardline", "cpu:shardline,cuda:gloo", "cuda:gloo,cpu:shardline"]
)
def test_backend_strings(backend):
    @on(one_host(2), backend=backend)
    def _(rank):
        assert_is_shardline(rank)


@pytest.mark.skipif(gpus.MODE != "real", reason="torch's NCCL backend needs a GPU")
@pytest.mark.parametrize("backend", ["cpu:shardline,cuda:nccl", "cuda:nccl,cpu:shardline"])
def test_beside_torchs_nccl(backend):
    @on(one_host(2, "gpu"), backend=backend)
    def _(rank):
        Call("all_reduce").check()
        assert_is_shardline(rank)


@pytest.mark.cpu_only
def test_cuda_alone_is_refused():
    @on(one_host(2), start=False)
    def _(rank):
        with pytest.raises(ValueError, match="shardline"):
            init("cpu:gloo,cuda:shardline")
        meet("refused")


@pytest.mark.cpu_only
@layouts(one_host(2), host_each(2))
def test_a_subgroup_of_a_gloo_job(layout):
    @on(layout, backend="gloo")
    def _(rank):
        group = dist.new_group(backend="shardline")
        assert dist.get_backend(group) == "shardline"
        assert_is_shardline(rank, group)
        Call("all_reduce").check()


@pytest.mark.cpu_only
@layouts(one_host(2), two_hosts(0, 1, 0))
def test_init_after_destroy(layout):
    @on(layout, start=False)
    def _(rank):
        for turn in range(3):
            init(store=f"store{turn}")
            Call("all_reduce", seed=turn).check()
            Call("ring", seed=turn).check(dist.new_group())
            if turn == 1:
                with pytest.raises(dist.DistBackendError):
                    dist.all_reduce(torch.ones(8 + rank))
            dist.destroy_process_group()


@pytest.mark.cpu_only
def test_two_jobs_at_once_do_not_meet(tmp_path):
    def start(index):
        def body(rank):
            for step in range(50):
                if step < 2:  # The jobs start together, and both are up before either goes on.
                    (tmp_path / f"{step}-{index}-{rank}").touch()
                    while len(list(tmp_path.glob(f"{step}-*"))) < 4:
                        time.sleep(0.005)
                if step == 0:
                    init()
                Call("all_reduce", seed=100 * index + step).check()

        return contextlib.closing(Job(one_host(2), body, start=False))

    with start(0) as first, start(1) as second:
        for job in (first, second):
            job.wait()


@pytest.mark.cpu_only
def test_eight_ranks():
    @on(one_host(8))
    def totals(rank):
        tensors = [torch.full((1024,), step + rank) for step in range(200)]
        for tensor in tensors:
            dist.all_reduce(tensor)
        return [tensor.unique().item() for tensor in tensors]

    assert totals == [[8 * step + 28 for step in range(200)]] * 8


@pytest.mark.cpu_only
@layouts(one_host(2), two_hosts(0, 1, 0))
def test_nothing_appears_in_dev_shm(layout):
    before = named_segments()

    @on(layout)
    def _(rank):
        for kind in ("all_reduce", "ring"):
            Call(kind, 1_000_000).check()
        assert named_segments() <= before
        maps = Path("/proc/self/maps").read_text().splitlines()
        assert [line for line in maps if "/dev/shm/" in line and "__KMP" not in line] == []

    assert named_segments() <= before


@pytest.mark.cpu_only
def test_asking_for_the_backend_too_late_warns(caplog):
    @on(one_host(1), backend="gloo")
    def _(rank):
        logger.addHandler(caplog.handler)
        shardline.init_distributed("gloo")
        assert not caplog.text
        shardline.init_distributed("shardline")
        assert "keeps its backend 'gloo'" in caplog.text
