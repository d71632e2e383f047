"""DeepSpeed's `zero` namespace."""

from shardline._gathered import GatheredParameters

__all__ = ["GatheredParameters"]
