"""DeepSpeed's activation checkpointing, by torch's."""

import threading
from collections.abc import Callable
from typing import Any

from shardline._deepspeed.compat.helpers import no_effect

__all__ = ["checkpoint", "configure", "is_configured", "non_reentrant_checkpoint", "reset"]

_configured = threading.Event()


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from torch.utils.checkpoint import checkpoint as recomputed

    return recomputed(function, *args, **{"use_reentrant": False, **kwargs})


non_reentrant_checkpoint = checkpoint


def configure(
    mpu_: Any,
    deepspeed_config: Any = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    if mpu_ is not None:
        raise ValueError("`mpu_` is for model parallelism, which is not supported")
    tuning = (partition_activations, contiguous_checkpointing, num_checkpoints, checkpoint_in_cpu)
    if any((deepspeed_config, *tuning, synchronize, profile)):
        no_effect("tuning activation checkpointing", "it is torch's own here")
    _configured.set()


def is_configured() -> bool:
    return _configured.is_set()


def reset() -> None:
    """There are no buffers to free."""
