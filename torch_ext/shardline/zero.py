"""DeepSpeed's `zero` namespace, and a loader for weights that do not fit in memory."""

from shardline._gathered import GatheredParameters
from shardline._pretrained import load_safetensors
from shardline._zero_init import DeepSpeedTensorOverride, Init

__all__ = ["DeepSpeedTensorOverride", "GatheredParameters", "Init", "load_safetensors"]
