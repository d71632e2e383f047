"""The options of Inductor's that sharded weights and our passes depend on."""

from collections.abc import Mapping
from typing import Any

import torch
import torch._inductor
import torch._inductor.config

from shardline._util.logging import logger

# For any graph that reads a sharded weight. Each would move the gathers.
_FOR_GATHERS = {
    # Its order depends on the sizes, and all ranks must gather alike.
    "reorder_for_peak_memory": False,
    # A CUDA graph cannot hold a gather, so Inductor would move all of them to the front.
    "triton.cudagraphs": False,
}
_FOR_PASSES = _FOR_GATHERS | {
    # The engine still holds a gradient or an activation after the op that takes it.
    "allow_buffer_reuse": False,
}
_HOOKS = ("custom_partitioner_fn", "post_grad_custom_post_pass")


def for_gathers(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """torch.compile's arguments as one dict, without those that would move the gathers."""
    given = _merge(mode, options)
    for name, needed in _FOR_GATHERS.items():
        if given.get(name, needed) != needed:
            logger.warning(
                "Inductor's option %r is turned off: it would move the gathers of sharded weights",
                name,
            )
    return given | _FOR_GATHERS


def for_passes(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """torch.compile's arguments as one dict. Raises ValueError for those that the passes need."""
    given = _merge(mode, options)
    for name, needed in _FOR_PASSES.items():
        if given.get(name, needed) != needed:
            remedy = "; use a mode without CUDA graphs" * (name == "triton.cudagraphs")
            raise ValueError(f"deepcompile needs Inductor's option {name!r} to be {needed}{remedy}")
    for name in _HOOKS:
        if given.get(name, getattr(torch._inductor.config, name)) is not None:
            raise ValueError(f"deepcompile sets Inductor's {name!r}; use register_compile_pass")
    return given | _FOR_PASSES


def _merge(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """torch.compile takes a hyphen in a name for an underscore."""
    named = {name.replace("-", "_"): value for name, value in (options or {}).items()}
    return dict(torch._inductor.list_mode_options(mode or "default")) | named
