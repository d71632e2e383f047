"""Shardline trains PyTorch models with ZeRO sharding, in a plain loop or as DeepSpeed does."""

import importlib as _importlib
import re as _re
import sys as _sys
from typing import Any as _Any

from shardline._util import torch_version as _torch_version  # noqa: F401

# isort: split
from shardline import aio, ops, utils, zero
from shardline._backend import backend as _c10d
from shardline._config.config import DeepSpeedConfigError
from shardline._deepspeed import errors as _errors
from shardline._deepspeed.auto_tp import tp_model_init
from shardline._deepspeed.compat import paths as _paths
from shardline._deepspeed.compat.accelerator import get_accelerator
from shardline._deepspeed.dump_trace import dump_trace
from shardline._deepspeed.engine import DeepSpeedEngine
from shardline._deepspeed.initialize import add_config_arguments, initialize
from shardline._deepspeed.sections import DeepSpeedConfig
from shardline._job.distributed import init_distributed
from shardline._plain.checkpoints import load_checkpoint, save_checkpoint, save_weights
from shardline._plain.clipping import clip_grad_norm_
from shardline._plain.resume import resume
from shardline._plain.shard import shard
from shardline._plain.stage_ties import tie_across_stages
from shardline._plain.standing import live_replicas, step_count
from shardline._util import exit as _exit
from shardline._util import public as _public
from shardline._version import __version__

__all__ = [
    "DeepSpeedConfig",
    "DeepSpeedConfigError",
    "DeepSpeedEngine",
    "__version__",
    "add_config_arguments",
    "aio",
    "clip_grad_norm_",
    "dump_trace",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "live_replicas",
    "load_checkpoint",
    "ops",
    "resume",
    "save_checkpoint",
    "save_weights",
    "shard",
    "step_count",
    "tie_across_stages",
    "tp_model_init",
    "utils",
    "zero",
]

__version_major__, __version_minor__, __version_patch__ = map(
    int, _re.findall(r"\d+", __version__)[:3]
)
# As in a DeepSpeed that was not built from a checkout. A wheel's bytes depend on no commit.
__git_hash__ = __git_branch__ = "unknown"

_c10d.register()
_exit.install()
_public.claim_classes(_sys.modules[__name__], aio, utils, zero)
_paths.install(utils, zero)


def __getattr__(name: str) -> _Any:
    if name != "hf":  # It imports transformers.
        raise _errors.lacks_name(__name__, name)
    return _importlib.import_module("shardline.hf")
