"""Asynchronous reads and writes of tensors, behind DeepSpeed's handles."""

from shardline._aio.gds import gds_handle
from shardline._aio.handle import aio_handle, pin_handle
from shardline._aio.request import Request

__all__ = ["Request", "aio_handle", "gds_handle", "pin_handle"]
