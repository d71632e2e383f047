"""Which tensors the disk can reach as they are, and what to do about the others."""

import errno
import os

import torch

from shardline._aio import cuda

_COMPARED_BYTES = 8 << 20
# A locked tensor's storage has this attribute until the tensor is freed.
LOCKED = "_shardline_locked"


def check(tensor: torch.Tensor, writes: bool) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"the buffer must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise ValueError("the buffer must be dense: not sparse, nested, quantized or on 'meta'")
    repeats = any(
        n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if repeats and not writes and tensor.numel() > 0:
        raise ValueError("cannot read into an expanded tensor, whose elements share memory")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values are the bytes at its address, in order."""
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return ordinary and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def is_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and cuda.index_of(tensor) is None


def is_locked(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and hasattr(
        tensor.untyped_storage(), LOCKED
    )


def compare(tensor: torch.Tensor, path: bytes, offset: int) -> None:
    """Raises unless an ordinary read finds the bytes of a plain tensor at `offset`."""
    if tensor.numel() == 0:
        return
    data = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    with open(path, "rb") as file:
        file.seek(offset)
        for part in data.split(_COMPARED_BYTES):
            start = file.tell()
            found = bytearray(file.read(len(part)))
            if not found or not torch.equal(torch.frombuffer(found, dtype=torch.uint8), part.cpu()):
                where = f"{len(part)} bytes at offset {start} of {os.fsdecode(path)!r}"
                raise OSError(errno.EIO, f"validation failed: the {where} differ from the tensor")
