"""Finds the objects of other packages in which an optimizer keeps state.

A checkpoint cannot restore them. That does no harm for one that is still as the program built it.
"""

import functools
import inspect
import io
import logging
import pickle
import re
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardline._optim.classes import name_of, package_of
from shardline._params.handle import find_handle
from shardline._util.checksum import checksum

_PROGRAM = (type, functools.partial, re.Pattern, logging.Logger, logging.LoggerAdapter)


def _is_part_of_the_program(value: Any) -> bool:
    return (
        isinstance(value, (*_PROGRAM, nn.Module, Optimizer, io.TextIOBase))
        or inspect.isroutine(value)
        or inspect.ismodule(value)
        or package_of(type(value)) == "shardline"
    )


class _Digest(pickle.Pickler):
    """Sums up what pickling an object would write."""

    def __init__(self) -> None:
        self.sum = 0
        super().__init__(self)

    def write(self, data: Any) -> None:
        self.sum = zlib.crc32(data, self.sum)

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            is_plain = type(value) in (torch.Tensor, nn.Parameter) and not find_handle(id(value))
            has_values = is_plain and value.layout == torch.strided and not value.is_meta
            return str(checksum(value)) if has_values else "tensor"
        return "program" if _is_part_of_the_program(value) else None


def fingerprint(value: Any) -> tuple[str, int | None] | None:
    """Its class and a digest, which is None if its changes cannot be seen.

    There is none for what is no state: code, a model, a logger, or what cannot be pickled because
    it stands for a resource, as a process group, a lock and a file do.
    """
    if isinstance(value, torch.Tensor) or _is_part_of_the_program(value):
        return None
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        return name_of(type(value)), None
    digest = _Digest()
    try:
        with warnings.catch_warnings(action="ignore"):
            digest.dump(value)
    except Exception:  # Each class has its own way to refuse.
        return None
    return name_of(type(value)), digest.sum
