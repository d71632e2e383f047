"""DeepSpeed's `ops` namespace."""

from shardline.ops import op_builder

__all__ = ["op_builder"]
