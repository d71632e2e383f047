"""The I/O handles with GPU tensors: real ones, or CPU tensors on a simulated GPU."""

import ctypes

import gpus
import pytest
import torch
from ranks import on_ranks

from shardline import aio
from shardline._aio import cuda

REAL = gpus.MODE == "real"


def start():
    if REAL:
        return
    if gpus.MODE is None:
        gpus.simulator().SimulateGpu(ctypes.c_uint64(0), ctypes.c_bool(False))
    cuda.DRIVER = cuda.CUFILE = gpus.LIBRARY
    cuda.index_of = cuda.current_stream = lambda _: 0
    cuda.current_index = lambda: 0
    cuda.device = lambda index: torch.device("cpu")


def calls(function):
    return gpus.simulator().SimulatedCalls(function.encode())


def round_trip(handle, data, path, offset):
    handle.async_pwrite(data, path, offset)
    handle.async_pread(back := torch.zeros_like(data), path, offset)
    assert handle.wait() == 2
    assert torch.equal(back, data)
    assert path.read_bytes()[offset:] == data.cpu().numpy().tobytes()
    assert REAL or gpus.simulator().SimulatedViolations() == b""


@pytest.mark.parametrize("kind", [aio.aio_handle, aio.gds_handle])
def test_tensors_larger_than_the_bounce_pool(tmp_path, kind):
    @on_ranks(1)
    def _(rank):
        start()
        handle = kind(8192, 4, False, True, 2)
        for size, offset in [(1, 0), (1023, 3), (200_001, 4096), (200_001, 77)]:
            round_trip(handle, torch.randn(size), tmp_path / f"{size}-{offset}", offset)
        round_trip(handle, torch.randn(300, 200).t(), tmp_path / "transposed", 0)
        assert REAL or (calls("cuFileWrite") > 0) == (kind is aio.gds_handle)


def test_pinned_device_tensors(tmp_path):
    @on_ranks(1)
    def _(rank):
        start()
        handle = aio.gds_handle()
        tensor = handle.new_pinned_device_tensor(1 << 16, torch.empty(0)).normal_()
        round_trip(handle, tensor, tmp_path / "file", 0)
        was_pinned = handle.free_pinned_device_tensor(tensor)
        assert REAL or (was_pinned and calls("cuFile on registered memory") > 0)
        assert not handle.unpin_device_tensor(tensor)


def test_without_cufile_tensors_go_through_the_host(tmp_path):
    @on_ranks(1)
    def _(rank):
        start()
        cuda.CUFILE = "libabsent.so"
        handle, data = aio.gds_handle(), torch.randn(5000)
        assert not handle.pin_device_tensor(data)
        round_trip(handle, data, tmp_path / "file", 0)
