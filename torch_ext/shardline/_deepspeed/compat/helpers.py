"""Small functions that DeepSpeed's scripts call."""

import contextlib
import functools
import logging
import resource
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardline._params.gathered import GatheredParameters
from shardline._util.logging import logger


@functools.cache
def no_effect(what: str, reason: str) -> None:
    """Says it once."""
    log_dist(f"{what} has no effect: {reason}", [0], logging.WARNING)


def log_dist(message: str, ranks: Sequence[int] | None = None, level: int = logging.INFO) -> None:
    """Logs on the listed ranks, or on all for [-1]."""
    rank = dist.get_rank() if dist.is_initialized() else None
    if rank is None or {rank, -1} & set(ranks or ()):
        logger.log(level, "[Rank %d] %s", -1 if rank is None else rank, message)


def see_memory_usage(message: str, force: bool = False) -> None:
    if not force:
        return
    text = (
        f"the host's peak is {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB"
    )
    if torch.cuda.is_initialized():
        now, peak = torch.cuda.memory_allocated() / 2**30, torch.cuda.max_memory_allocated() / 2**30
        text += f"; the GPU has {now:.2f} GiB, and had up to {peak:.2f}"
    log_dist(f"{message}: {text}", [0])


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Never needed: any module may read any parameter."""
    if not isinstance(parameter, nn.Parameter):
        raise RuntimeError(f"a {type(parameter).__name__} is not a torch.nn.Parameter")


def unregister_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Never needed either."""
    register_external_parameter(module, parameter)


@contextlib.contextmanager
def unwrap_model_for_generation(model: nn.Module) -> Iterator[nn.Module]:
    """On every rank: inside it all weights are whole, so each rank can run the model by itself."""
    with GatheredParameters(list(model.parameters())):
        yield model


def is_moe_param(param: torch.Tensor) -> bool:
    """With no expert parallelism, every parameter is on all ranks."""
    return False


def split_params_into_different_moe_groups_for_optimizer(
    param_groups: Any, max_group_size: float = 178956971
) -> list[dict[str, Any]]:
    """There are no experts' groups to split off."""
    return [param_groups] if isinstance(param_groups, dict) else list(param_groups)
