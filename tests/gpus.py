"""Runs the suites on GPUs, real or simulated."""

import ctypes
import functools
import os
from pathlib import Path

import simulated_cuda
import torch

from shardline._job import gpu

# "real", "simulated", or None for the CPU paths.
MODE = os.environ.get("SHARDLINE_TEST_GPU")
# Whether tensors are CUDA tensors. On a simulated GPU they are otherwise torch's CPU tensors, which
# cost less and have every kernel.
CUDA = MODE == "real" or (MODE == "simulated" and bool(os.environ.get("SHARDLINE_TEST_CUDA")))
HAS_SPARSE = MODE == "real" or not CUDA
LIBRARY = str(Path(__file__).with_name("libsimulated_gpu.so"))


class SimulatedGpu(gpu.Gpu):
    driver = nccl = LIBRARY

    def __init__(self, index, reason):
        self.index, self.device = 0, torch.device("cpu")

    def identity(self):
        return str(os.getpid())

    def current_stream(self):
        return 0

    def memory_counters(self):
        return {"current": 0, "peak": 0, "allocated": 0}

    def usable_bytes(self):
        return 1 << 30


@functools.cache
def simulator():
    library = ctypes.CDLL(LIBRARY)
    library.SimulatedViolations.restype = ctypes.c_char_p
    return library


def start(rank, size):
    """In a rank's own process: CUDA does not survive a fork."""
    if MODE == "simulated" and CUDA:
        simulated_cuda.install(seed=10 * rank)
        gpu.Gpu.driver = gpu.Gpu.nccl = LIBRARY
        _use(simulated_cuda.INDEX)
    elif MODE == "simulated":
        simulator().SimulateGpu(ctypes.c_uint64(10 * rank), ctypes.c_bool(False))
        gpu.Gpu = SimulatedGpu
    elif MODE == "real":
        cards = torch.cuda.device_count()
        if size > cards:  # NCCL refuses two ranks on one card unless they seem to be on two hosts.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
            os.environ.update(NCCL_IB_DISABLE="1")
        _use(rank % cards)
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.allow_tf32 = False


def _use(index):
    os.environ["LOCAL_RANK"] = str(index)
    torch.cuda.set_device(index)
    torch.set_default_device(torch.device("cuda", index))


def check():
    if MODE == "simulated":
        found = simulated_cuda.violations() if CUDA else simulator().SimulatedViolations().decode()
        assert not found, found
