"""The route of GPU tensors, with stand-ins for NCCL."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from backend_calls import Call
from backend_ranks import (
    LONG,
    SHORT,
    die,
    host_each,
    init,
    layouts,
    meet,
    on,
    one_host,
    table,
)
from nccl_stand_in import open_plain_group, stand_in_for_nccl
from torch.utils._pytree import tree_leaves

from shardline._backend import gpu_route
from shardline._util.logging import logger

pytestmark = pytest.mark.cpu_only


class HungNccl:
    """Its calls return at once, as NCCL's do, and never finish."""

    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        return lambda *arguments: self.calls.append(name)


def start_with_hung_nccl():
    nccl = HungNccl()
    stand_in_for_nccl(lambda *_: nccl)
    init()
    return nccl


def test_torchs_own_backend_takes_the_forwarded_calls():
    @on(one_host(2), start=False)
    def _(rank):
        stand_in_for_nccl(gpu_route.open_group, "gloo")
        init()
        for kind in ("broadcast", "all_reduce", "all_gather", "gather", "scatter"):
            Call(kind).check()
        for kind in ("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single"):
            Call(kind, async_op=True).check()


def test_tensors_with_gaps_reach_nccl_as_copies():
    @on(one_host(2), start=False)
    def _(rank):
        def open_strict_group(*arguments):
            group = open_plain_group(*arguments)
            submit = group._submit

            def strict(calls, like, opts, method, *given, **more):
                tensors = filter(torch.is_tensor, tree_leaves(given))
                assert all(tensor.is_contiguous() for tensor in tensors), "as NCCL demands"
                return submit(calls, like, opts, method, *given, **more)

            group._submit = strict
            return group

        stand_in_for_nccl(open_strict_group)
        init()
        table = torch.full((3, 4), rank + 1.0)
        dist.all_reduce(table[:, 0], async_op=True).wait()
        dist.broadcast(table[:, 1] if rank else torch.tensor(7.0).expand(3), 0)
        assert table[:, :2].tolist() == [[3, 7 if rank else 1]] * 3
        dist.all_gather([table[:, 2], table[:, 3]], torch.tensor(rank + 5.0).expand(3))
        assert table[:, 2:].tolist() == [[5, 6]] * 3


def test_a_mismatch_never_reaches_nccl():
    @on(one_host(2), start=False)
    def _(rank):
        nccl = start_with_hung_nccl()
        with pytest.raises(dist.DistBackendError) as caught:
            dist.all_reduce(torch.ones(8 + rank))
        assert table(caught.value)["1"] == "all-reduce (sum) of 9 float32 on the GPU"
        assert nccl.calls == []


@layouts(one_host(2), host_each(2))
@pytest.mark.parametrize("fault", ["death", "error", "stall"])
def test_a_start_that_hangs_is_an_error(layout, fault):
    @on(layout, start=False, killed=[1] if fault == "death" else [])
    def _(rank):
        def start(*_):
            if rank == 1 and fault == "death":
                die()
            if rank == 1 and fault == "error":
                raise RuntimeError("out of memory")
            threading.Event().wait()

        stand_in_for_nccl(start)
        init()
        dist.barrier()
        dist.group.WORLD.set_timeout(SHORT if fault == "stall" else LONG)
        message = {
            "death": "rank 1 exited",
            "error": "on rank 1: NCCL could not start: out of memory",
            "stall": "s in the start of NCCL: every rank has launched it",
        }
        with pytest.raises(dist.DistBackendError, match=message[fault]):
            dist.all_reduce(torch.ones(8))


def test_a_death_inside_nccl_is_logged_and_nccl_is_aborted_only_at_the_end(caplog):
    @on(one_host(2), start=False, killed=[1])
    def _(rank):
        nccl = start_with_hung_nccl()
        logger.addHandler(caplog.handler)
        dist.all_reduce(torch.ones(8))
        meet("launched")
        if rank == 1:
            die()
        while "rank 1 exited without closing" not in caplog.text:
            time.sleep(0.01)
        with pytest.raises(dist.DistBackendError, match="rank 1 exited"):
            dist.all_reduce(torch.ones(8))
        assert nccl.calls == ["allreduce"]
        dist.destroy_process_group()
        assert nccl.calls == ["allreduce", "abort"]


def test_a_device_without_a_backend_is_refused():
    @on(one_host(1))
    def _(rank):
        with pytest.raises(ValueError, match="cannot serve a tensor on meta"):
            dist.all_reduce(torch.ones(8, device="meta"))
