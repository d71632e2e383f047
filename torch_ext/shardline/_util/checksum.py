"""A fingerprint of a tensor's bytes, by which ranks find out whether they have the same values."""

import ctypes
import zlib

import torch


def checksum(tensor: torch.Tensor) -> int:
    plain = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return zlib.crc32((ctypes.c_char * plain.nbytes).from_address(plain.data_ptr()))
