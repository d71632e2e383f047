"""DeepSpeed's builders. There is nothing to build: the wheel has it all."""

import types

from shardline import aio as _aio
from shardline._aio import cuda as _cuda

__all__ = ["AsyncIOBuilder", "GDSBuilder", "PinMemoryBuilder"]


class AsyncIOBuilder:
    NAME = "async_io"

    def is_compatible(self, verbose: bool = False) -> bool:
        """Always true, since threads take over where io_uring is refused."""
        return True

    def load(self, verbose: bool = False) -> types.ModuleType:
        """Returns `shardline.aio`. With no build there is nothing for `verbose` to show."""
        return _aio


class PinMemoryBuilder(AsyncIOBuilder):
    """For `pin_handle`."""

    NAME = "pin_memory"


class GDSBuilder(AsyncIOBuilder):
    NAME = "gds"

    def is_compatible(self, verbose: bool = False) -> bool:
        """Whether there are a GPU and cuFile. With `verbose` it logs which is missing."""
        return _cuda.has_gds(verbose)
