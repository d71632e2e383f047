"""DeepSpeed's `zero` namespace, and a loader for weights that do not fit in memory."""

import os

from torch import nn

from shardline._deepspeed.compat.helpers import (
    register_external_parameter,
    unregister_external_parameter,
    unwrap_model_for_generation,
)
from shardline._deepspeed.compat.tiling import TiledLinear
from shardline._deepspeed.engine import DeepSpeedEngine
from shardline._deepspeed.zero_init import DeepSpeedTensorOverride, Init, MiCS_Init
from shardline._params.gathered import GatheredParameters
from shardline._params.status import ZeroParamStatus
from shardline._session import pretrained

__all__ = [
    "DeepSpeedTensorOverride",
    "GatheredParameters",
    "Init",
    "MiCS_Init",
    "TiledLinear",
    "ZeroParamStatus",
    "load_safetensors",
    "register_external_parameter",
    "unregister_external_parameter",
    "unwrap_model_for_generation",
]


def load_safetensors(
    model: nn.Module, path: str | os.PathLike[str], strict: bool = True
) -> pretrained.IncompatibleKeys:
    """Loads parameters and buffers from a file, or from a directory as `save_pretrained` writes it.

    For an engine, its model or a model from `zero.Init`, every rank calls it and only rank 0 reads.
    Values are converted to the model's dtypes. A tied weight needs one of its names, and the names
    may have or lack the model's `base_model_prefix`.

    A damaged file, a wrong shape or, if `strict`, a missing or unexpected name raises ValueError on
    every rank, with the model unchanged.
    """
    module = model.module if isinstance(model, DeepSpeedEngine) else model
    return pretrained.load_safetensors(module, path, strict)
