"""Shardline trains PyTorch models with ZeRO sharding, behind DeepSpeed's interface."""

import importlib as _importlib
from typing import Any as _Any

from shardline import _torch_version  # noqa: F401

# isort: split
from shardline import _exit, aio, ops, utils, zero
from shardline._comm import backend as _backend
from shardline._compat import paths as _paths
from shardline._compat.accelerator import get_accelerator
from shardline._distributed import init_distributed
from shardline._dump_trace import dump_trace
from shardline._engine import DeepSpeedEngine
from shardline._initialize import add_config_arguments, initialize
from shardline._version import __version__

__all__ = [
    "DeepSpeedEngine",
    "__version__",
    "add_config_arguments",
    "aio",
    "dump_trace",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "ops",
    "utils",
    "zero",
]

_backend.register()
_exit.install()
_paths.install()


def __getattr__(name: str) -> _Any:
    if name != "hf":  # It imports transformers.
        raise AttributeError(f"module 'shardline' has no attribute {name!r}")
    return _importlib.import_module("shardline.hf")
