"""A fingerprint of a tensor's bytes, by which ranks find out whether they have the same values."""

import functools
from collections.abc import Iterable

import torch

from shardline import _native

# `condense` makes one number of each row of this many lanes, and takes this many rows at a time.
_ROW = 4096
_ROWS_AT_ONCE = 2048


def checksum(tensor: torch.Tensor) -> int:
    """Only those of tensors on the same kind of device can be compared."""
    return checksums([tensor])[0]


def checksums(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Waits for a GPU only once."""
    sums: list[int | torch.Tensor] = []
    for tensor in tensors:
        plain = tensor.detach().resolve_conj().resolve_neg().contiguous()
        sums.append(_hash(plain) if plain.is_cpu else condense(plain))
    if rows := [value for value in sums if isinstance(value, torch.Tensor)]:
        on_host = iter(torch.cat(rows).cpu().split([len(row) for row in rows]))
    return [value if isinstance(value, int) else _hash(next(on_host)) for value in sums]


def _hash(tensor: torch.Tensor) -> int:
    return _native.checksum(tensor.data_ptr(), tensor.nbytes) >> 1  # Ranks exchange signed numbers.


def condense(tensor: torch.Tensor) -> torch.Tensor:
    """Hashes a contiguous tensor's rows on its device, so that little has to go to the host."""
    flat = tensor.as_strided((tensor.numel(),), (1,))
    # Lanes are narrower than the sums, so that changes to their top bits do not cancel in pairs.
    lanes = flat.view(torch.int16 if tensor.itemsize > 1 else torch.uint8)
    body, rest = lanes.tensor_split([len(lanes) // _ROW * _ROW])
    factors = _factors(tensor.device)
    sums = [
        (rows * factors).sum(1, dtype=torch.int32)
        for rows in body.view(-1, _ROW).split(_ROWS_AT_ONCE)
    ]
    return torch.cat([*sums, rest.int()])


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    factors = torch.randint(2**31, (_ROW,), generator=generator, device="cpu") | 1
    return factors.to(device, torch.int32)
