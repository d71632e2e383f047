"""DeepSpeed's `zero` namespace, and a loader for weights that do not fit in memory."""

from shardline._deepspeed.compat.helpers import register_external_parameter
from shardline._init.zero_init import DeepSpeedTensorOverride, Init
from shardline._params.gathered import GatheredParameters
from shardline._params.status import ZeroParamStatus
from shardline._session.pretrained import load_safetensors

__all__ = [
    "DeepSpeedTensorOverride",
    "GatheredParameters",
    "Init",
    "ZeroParamStatus",
    "load_safetensors",
    "register_external_parameter",
]
