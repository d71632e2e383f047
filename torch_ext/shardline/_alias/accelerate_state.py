"""Has Accelerate count the ranks that the engine trains on.

Left alone, it counts one process wherever it sees no GPU or no LOCAL_RANK, so that every rank would
get the same data. And when it is asked for the CPU, it drops the DeepSpeed plugin without a word.
"""

import functools
import os
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from shardline._job.distributed import init_distributed
from shardline._job.gpu import gpu_by_default
from shardline._native import integer_variable

_GROUP_ARGUMENTS = {"backend": "dist_backend", "timeout": "timeout", "init_method": "init_method"}


def adapt(module: ModuleType) -> None:
    """Wraps the constructors of the two public states in `accelerate.state`."""
    kinds, partial, whole = module.DistributedType, module.PartialState, module.AcceleratorState
    start_partial, start_whole = partial.__init__, whole.__init__

    @functools.wraps(start_partial)
    def partial_state(self: Any, cpu: bool = False, **kwargs: Any) -> None:
        if partial._shared_state:
            start_partial(self, cpu, **kwargs)
            return
        if wanted := is_switched_on("ACCELERATE_USE_DEEPSPEED"):
            _start_ranks(cpu, kwargs)
        start_partial(self, cpu, **kwargs)
        # A script may make its state before it has named the plugin.
        uncounted = self.backend is None and (integer_variable("WORLD_SIZE") or 1) > 1
        if wanted or (uncounted and self.device.type == "cpu" and "LOCAL_RANK" in os.environ):
            _start_ranks(cpu, kwargs)
            _count_ranks(self)
            self.distributed_type = kinds.DEEPSPEED if wanted else kinds.MULTI_CPU

    @functools.wraps(start_whole)
    def whole_state(
        self: Any, mixed_precision: str | None = None, cpu: bool = False, *args: Any, **kwargs: Any
    ) -> None:
        if whole._shared_state or not is_switched_on("ACCELERATE_USE_DEEPSPEED"):
            start_whole(self, mixed_precision, cpu, *args, **kwargs)
            return
        cpu = cpu or is_switched_on("ACCELERATE_USE_CPU")
        group = {name: kwargs[name] for name in _GROUP_ARGUMENTS if name in kwargs}
        state = partial(cpu, **group)
        _start_ranks(cpu or state.device.type == "cpu", group)
        _count_ranks(state)
        hidden = os.environ.pop("ACCELERATE_USE_CPU", None)
        try:
            start_whole(self, mixed_precision, False, *args, **kwargs)
        finally:
            os.environ.update({} if hidden is None else {"ACCELERATE_USE_CPU": hidden})

    partial.__init__, whole.__init__ = partial_state, whole_state


def is_switched_on(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "t", "yes", "y", "on")


def _start_ranks(cpu: bool, arguments: dict[str, Any]) -> None:
    if cpu and gpu_by_default():
        os.environ["DS_ACCELERATOR"] = "cpu"  # Or the engine would take the GPU.
    given = {
        ours: arguments[name] for name, ours in _GROUP_ARGUMENTS.items() if arguments.get(name)
    }
    init_distributed(verbose=False, **given)


def _count_ranks(state: Any) -> None:
    state.num_processes, state.process_index = dist.get_world_size(), dist.get_rank()
    state.local_process_index = dist.get_node_local_rank(dist.get_rank())
    on_gpu = gpu_by_default()
    state.backend = "nccl" if on_gpu and "nccl" in dist.get_backend_config() else "gloo"
    state.device = torch.device(f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu")
