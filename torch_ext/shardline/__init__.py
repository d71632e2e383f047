"""Shardline trains PyTorch models with ZeRO sharding, behind DeepSpeed's interface."""

from shardline import aio, ops, utils, zero
from shardline._comm import backend as _backend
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
    "init_distributed",
    "initialize",
    "ops",
    "utils",
    "zero",
]

_backend.register()
