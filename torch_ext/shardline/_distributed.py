"""Starts torch.distributed."""

import datetime
import os
from typing import Any

import torch.distributed as dist

from shardline._gpu import gpu_by_default, require_gpu
from shardline._logging import logger

DEFAULT_PORT = 29500

# How many tasks mpirun or srun has started.
_TASK_COUNTS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = DEFAULT_PORT,
    verbose: bool = True,
    timeout: datetime.timedelta = datetime.timedelta(minutes=30),
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Any = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Creates the default process group, unless there is one already.

    The ranks come from the arguments or from torchrun's variables. With neither, the process is
    the only rank. The default backend is Gloo for CPU tensors and, with a GPU, NCCL for its own.
    """
    if config is not None:
        raise ValueError("init_distributed does not support `config`; pass it to initialize")
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise RuntimeError("dist_init_required is False, but there is no process group")

    backend = dist_backend or ("cpu:gloo,cuda:nccl" if gpu_by_default() else "gloo")
    if dist_backend and "nccl" in dist_backend.lower():
        require_gpu(
            0, f"`dist_backend` is {dist_backend!r}, which needs a GPU", "On the CPU, leave it out"
        )
    if init_method is None and max(world_size, int(os.environ.get("WORLD_SIZE", "-1"))) <= 1:
        if auto_mpi_discovery and world_size != 1 and "WORLD_SIZE" not in os.environ:
            _refuse_unknown_launcher()
        os.environ.setdefault("LOCAL_RANK", "0")
        store = dist.HashStore()
        dist.init_process_group(backend, store=store, rank=0, world_size=1, timeout=timeout)
    else:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
        dist.init_process_group(backend, init_method, timeout, world_size, rank)
    if verbose and dist.get_rank() == 0:
        logger.info("started torch.distributed: %d rank(s), %s", dist.get_world_size(), backend)


def _refuse_unknown_launcher() -> None:
    for name in _TASK_COUNTS:
        if int(os.environ.get(name, "1")) > 1:
            raise RuntimeError(
                f"{name} says that this job has {os.environ[name]} tasks, but WORLD_SIZE is not "
                "set. Start it with torchrun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT"
            )
