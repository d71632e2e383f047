"""The route of GPU tensors, with stand-ins for NCCL."""

import functools
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from backend_calls import Call
from backend_ranks import LONG, die, host_each, init, layouts, meet, named, on, one_host, table
from nccl_stand_in import stand_in_for_nccl

from shardline._comm import gpu_route

pytestmark = pytest.mark.cpu_only


class HungNccl:
    """Its calls return at once, as NCCL's do, and never finish."""

    def __init__(self):
        self.launches, self.aborted = 0, threading.Event()

    def allreduce(self, tensors, opts):
        self.launches += 1
        return self

    def wait(self):
        pass

    def is_completed(self):
        return False

    def abort(self):
        self.aborted.set()

    def shutdown(self):
        pass


def start_with_hung_nccl():
    nccl = HungNccl()
    stand_in_for_nccl(lambda *_: nccl)
    init()
    return nccl


def test_torchs_own_backend_takes_the_forwarded_calls():
    real = functools.partial(gpu_route.open_group, "gloo")

    @on(one_host(2), start=False)
    def _(rank):
        stand_in_for_nccl(lambda name, *rest: real(*rest))
        init()
        for kind in ("broadcast", "all_reduce", "all_gather", "gather", "scatter"):
            Call(kind).check()
        for kind in ("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single"):
            Call(kind, async_op=True).check()


def test_a_mismatch_never_reaches_nccl():
    @on(one_host(2), start=False)
    def _(rank):
        nccl = start_with_hung_nccl()
        with pytest.raises(dist.DistBackendError) as caught:
            dist.all_reduce(torch.ones(8 + rank))
        assert table(caught.value)["1"] == "all-reduce (sum) of 9 float32 on the GPU"
        assert nccl.launches == 0


@layouts(one_host(2), host_each(2))
@pytest.mark.parametrize("fault", ["death", "stall"])
def test_nccl_is_aborted(layout, fault):
    @on(layout, start=False, killed=[1] if fault == "death" else [])
    def _(rank):
        nccl = start_with_hung_nccl()
        dist.all_reduce(torch.ones(8))
        meet("launched")
        dist.group.WORLD.set_timeout(LONG if fault == "death" else timedelta(seconds=1))
        if fault == "death" and rank == 1:
            die()
        assert nccl.aborted.wait(30)
        with pytest.raises(dist.DistBackendError, match="for NCCL") as caught:
            dist.all_reduce(torch.ones(8))
        assert named(caught.value, "exited") == ({1} if fault == "death" else set())


def test_a_device_without_a_backend_is_refused():
    @on(one_host(1))
    def _(rank):
        with pytest.raises(ValueError, match="cannot serve a tensor on meta"):
            dist.all_reduce(torch.ones(8, device="meta"))
