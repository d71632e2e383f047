"""Turns a session's options into the planner's, and lets it choose the stage."""

import dataclasses
from typing import Any

from shardline import _native
from shardline._job.gpu import Gpu
from shardline._job.rendezvous import Rendezvous
from shardline._options import Options, Tier
from shardline._runtime.engine_options import offload_options
from shardline._util.bridge import text_proto

# The parts of a rank's memory that the planner spends when it is given no budget.
_HOST_SHARE = 0.5
_GPU_SHARE = 0.85


def planner_options(
    options: Options, rendezvous: Rendezvous, gpu: Gpu | None, ranks_on_host: int, model_bytes: int
) -> dict[str, Any]:
    """Collective. The engine's PlannerOptions. `model_bytes` is what the GPU has of the model."""
    host = int(_HOST_SHARE * _native.usable_memory() / ranks_on_host)
    device = int(_GPU_SHARE * (gpu.usable_bytes() + model_bytes)) if gpu else host
    defaults = rendezvous.exchange("limits", [device, host], options.timeout_s)
    given = dict(options.memory_budget)
    limit = (
        dict(zip(("device", "host"), map(min, zip(*defaults, strict=True)), strict=True)) | given
    )
    if gpu is None:
        limit = {"device": given.get("host", limit["device"])}
    disabled = options.disabled_passes
    # Timings must not decide whether the GPU or the host does an update.
    moves = gpu is None or not options.reproducible
    return {
        "limit": limit,
        "prefetches": "prefetch" not in disabled,
        "keeps": "keep" not in disabled,
        "defers": "defer" not in disabled,
        "moves_state": moves and options.offload_state.on_demand,
        "moves_weights": moves and options.offload_weights.on_demand,
        "offload_activations": offload_options(options.activation_offload(gpu is not None)),
    }


def choose_stage(options: Options, farthest: dict[str, Any], ranks: int, on_gpu: bool) -> Options:
    """`options` with the stage and the tiers that the planner chooses.

    `farthest` is the EngineOptions for stage 3, with all the offload that `options` allow.
    """
    machine = _native.assumed_machine(not on_gpu)
    request = {"options": farthest, "world_size": ranks, "machine": machine}
    choice = _native.forecast(text_proto(request), True)
    state = dataclasses.replace(options.offload_state, tier=Tier[choice["state_tier"]])
    weights = dataclasses.replace(options.offload_weights, tier=Tier[choice["weight_tier"]])
    return dataclasses.replace(
        options, stage=choice["stage"], offload_state=state, offload_weights=weights
    )
