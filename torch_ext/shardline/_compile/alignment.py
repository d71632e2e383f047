"""Tells Inductor that gathered weights and reloaded activations are aligned.

Inductor takes every input on the CPU to be unaligned, and with it the result of any op that has an
unaligned argument. Our tokens and tickets are such inputs. So on a GPU, no kernel that reads a
weight, or a result that has passed through `release_param`, would use vector loads.
"""

import functools
from typing import Any

from torch._inductor import lowering
from torch._inductor.virtualized import V

from shardline._compile.graph_ops import ops
from shardline._params.graph_reads import read_param


@functools.cache
def register() -> None:
    """For the ops that are the first to see a token or a ticket."""
    for op in (read_param, ops.allgather_param.default, ops.reload_tensor.default):
        lower = functools.partial(_lower, lowering.fallback_handler(op))
        lowering.register_lowering(op, type_promotion_kind=None)(lower)


def _lower(call: Any, name: Any, *arguments: Any, **keywords: Any) -> Any:
    if name.get_device().type == "cpu":
        V.graph.unaligned_buffers.discard(name.maybe_get_name())
    return call(name, *arguments, **keywords)
