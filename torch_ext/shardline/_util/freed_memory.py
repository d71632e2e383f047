"""Gives the memory of dropped weights back to the system."""

import contextlib
import ctypes

import torch


def return_freed_memory(device: torch.device) -> None:
    """glibc and torch would keep the original weights' pages for later allocations."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class Trimmer:
    """For tensors that come and go. glibc rarely reuses the gap that an aligned one leaves."""

    def __init__(self, every_bytes: int = 4 << 20) -> None:
        self._every_bytes = every_bytes
        self._freed = 0

    def note(self, freed_bytes: int) -> None:
        self._freed += freed_bytes
        if self._freed >= self._every_bytes:
            self._freed = 0
            return_freed_memory(torch.device("cpu"))


def host_copy(tensor: torch.Tensor, pinned: bool) -> torch.Tensor:
    """A copy in the host's memory, which a GPU reaches faster if it is `pinned`."""
    pins = pinned and tensor.is_cuda
    return torch.empty_like(tensor, device="cpu", pin_memory=pins).copy_(tensor.detach())
