"""Translates a session's options into the C++ engine's."""

import collections
import dataclasses
import enum
import math
from collections.abc import Iterable
from typing import Any

from shardline._options import LOSSY, Offload, Options
from shardline._util.bridge import ParamType


class _Reduction(enum.Enum):
    """EngineOptions.Reduction in the engine's options.proto."""

    ORDERED = enum.auto()
    LIBRARY = enum.auto()


def engine_options(options: Options, on_gpu: bool) -> dict[str, Any]:
    """The part of EngineOptions that depends on neither the model nor the ranks."""
    travels_in = options.communication_dtype
    library = on_gpu and not options.reproducible
    rounding = {"communication_type": ParamType(travels_in)} if travels_in else {}
    unscaled = {} if options.scales_loss(on_gpu) else {"initial": 1.0, "dynamic": False}
    prefetch = {} if options.prefetch_size is None else {"prefetch_size": options.prefetch_size}
    return (
        rounding
        | prefetch
        | {
            "stage": options.stage,
            "passes": options.passes,
            "reduction": _Reduction.LIBRARY if library else _Reduction.ORDERED,
            **{field: getattr(options, field) for field in LOSSY},
            "reproducible": options.reproducible,
            "persistence_threshold": options.persistence_threshold,
            "persistence_total": options.persistence_total,
            "reduce_bucket_size": options.reduce_bucket_size,
            "predivide_factor": 1 if options.reproducible else options.predivide_factor,
            "max_norm": options.max_norm,
            "loss_scale": dataclasses.asdict(options.loss_scale) | unscaled,
            "offload_state": offload_options(options.offload_state),
            "offload_weights": offload_options(options.offload_weights),
            "memory_budget": options.memory_budget,
            "names": [{"field": field, "name": name} for field, name in options.names.items()],
        }
    )


def snapshot_copies(hosts: Iterable[str]) -> int:
    """Two generations, each with a rank's own shards and those that it may get as a mirror.

    `hosts` has that of each rank.
    """
    ranks_of_hosts = collections.Counter(hosts).values()
    mirrored = math.ceil(max(ranks_of_hosts) / min(ranks_of_hosts)) * (len(ranks_of_hosts) > 1)
    return 2 * (1 + mirrored)


def offload_options(offload: Offload) -> dict[str, Any]:
    """OffloadOptions in the engine's options.proto."""
    return {"tier": offload.tier, "directory": offload.directory}
