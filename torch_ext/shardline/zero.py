"""DeepSpeed's `zero` namespace, and a loader for weights that do not fit in memory."""

from shardline._compat.helpers import register_external_parameter
from shardline._compat.status import ZeroParamStatus
from shardline._gathered import GatheredParameters
from shardline._pretrained import load_safetensors
from shardline._zero_init import DeepSpeedTensorOverride, Init

__all__ = [
    "DeepSpeedTensorOverride",
    "GatheredParameters",
    "Init",
    "ZeroParamStatus",
    "load_safetensors",
    "register_external_parameter",
]
