"""All that `aio` asks torch about GPUs."""

import torch

from shardline import _native
from shardline._job import gpu
from shardline._util.logging import logger

DRIVER = gpu.Gpu.driver
CUFILE = "libcufile.so.0"


def index_of(tensor: torch.Tensor) -> int | None:
    """Its NVIDIA GPU. ROCm's tensors are "cuda" too, and have none."""
    return tensor.device.index if tensor.is_cuda and torch.version.cuda is not None else None


def current_index() -> int | None:
    """None where there is no GPU, or CUDA cannot start, as in a forked child."""
    try:
        return int(torch.cuda.current_device()) if gpu.gpu_by_default() else None
    except RuntimeError:
        return None


def current_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


def device(index: int) -> torch.device:
    return torch.device("cuda", index)


def has_gds(verbose: bool) -> bool:
    missing = None
    if current_index() is None:
        missing = "a GPU"
    elif not _native.has_cufile(CUFILE):
        missing = CUFILE
    if missing and verbose:
        logger.warning("GPUDirect Storage needs %s", missing)
    return missing is None
