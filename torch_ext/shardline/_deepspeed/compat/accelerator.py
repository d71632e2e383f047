"""`get_accelerator()`: one set of calls for a GPU or the CPU."""

import contextlib
import os
from typing import Any

import torch

from shardline._job.gpu import gpu_by_default

__all__ = ["get_accelerator"]


class _Accelerator:
    def __init__(self, name: str, backend: str) -> None:
        self._name = name
        self._backend = backend

    def communication_backend_name(self) -> str:
        return self._backend

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self._name

    def is_fp16_supported(self) -> bool:
        return True

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16, torch.bfloat16]

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.is_pinned()

    def random(self) -> Any:
        return torch.random


class _Gpu(_Accelerator):
    """What it lacks is torch.cuda's."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cuda, name)

    def device_name(self, device_index: int | None = None) -> str:
        return "cuda" if device_index is None else f"cuda:{device_index}"

    def current_device_name(self) -> str:
        return self.device_name(torch.cuda.current_device())

    def total_memory(self, device_index: int | None = None) -> int:
        return int(torch.cuda.mem_get_info(device_index)[1])

    def available_memory(self, device_index: int | None = None) -> int:
        return int(torch.cuda.mem_get_info(device_index)[0])

    def pin_memory(self, tensor: torch.Tensor, align_bytes: int = 1) -> torch.Tensor:
        return tensor.pin_memory()

    def range_push(self, msg: str) -> None:
        torch.cuda.nvtx.range_push(msg)

    def range_pop(self) -> None:
        torch.cuda.nvtx.range_pop()


def _nothing_to_do(*arguments: Any, **keywords: Any) -> None:
    pass


class _Cpu(_Accelerator):
    """The host is its one device, and the process's resident memory is that device's."""

    Event, Stream = torch.cpu.Event, torch.cpu.Stream
    current_stream, stream = staticmethod(torch.cpu.current_stream), staticmethod(torch.cpu.stream)
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)
    initial_seed = staticmethod(torch.initial_seed)
    set_device = synchronize = empty_cache = range_push = range_pop = staticmethod(_nothing_to_do)

    def device_name(self, device_index: int | None = None) -> str:
        return "cpu"

    current_device_name = current_device = device_name

    def device(self, device_index: int | None = None) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def device_count(self) -> int:
        return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))

    def is_available(self) -> bool:
        return True

    is_bf16_supported = is_available

    def get_rng_state(self, device_index: int | None = None) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, new_state: torch.Tensor, device_index: int | None = None) -> None:
        torch.set_rng_state(new_state)

    def memory_allocated(self, device_index: int | None = None) -> int:
        return _kibibytes("/proc/self/status", "VmRSS")

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        return _kibibytes("/proc/self/status", "VmHWM")

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")

    memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated
    reset_max_memory_allocated = reset_peak_memory_stats

    def total_memory(self, device_index: int | None = None) -> int:
        return _kibibytes("/proc/meminfo", "MemTotal")

    def available_memory(self, device_index: int | None = None) -> int:
        return _kibibytes("/proc/meminfo", "MemAvailable")

    def pin_memory(self, tensor: torch.Tensor, align_bytes: int = 1) -> torch.Tensor:
        return tensor


def _kibibytes(path: str, field: str) -> int:
    with open(path) as file:
        return 1024 * next(int(line.split()[1]) for line in file if line.startswith(f"{field}:"))


def get_accelerator() -> Any:
    """For the device that `initialize` takes by default."""
    return _Gpu("cuda", "nccl") if gpu_by_default() else _Cpu("cpu", "gloo")
