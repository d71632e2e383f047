"""Turns the config into the planner's options, and lets it choose the stage."""

from typing import Any

from shardline import _native
from shardline._config.config import Config
from shardline._job.gpu import Gpu
from shardline._job.rendezvous import Rendezvous
from shardline._runtime.offload import Tier
from shardline._util.bridge import text_proto
from shardline._util.logging import logger

# The parts of a rank's memory that the planner spends when it is given no budget.
_HOST_SHARE = 0.5
_GPU_SHARE = 0.85


def planner_options(
    config: Config, rendezvous: Rendezvous, gpu: Gpu | None, ranks_on_host: int, model_bytes: int
) -> dict[str, Any]:
    """Collective. PlannerOptions in zero/options.proto. `model_bytes` is what the GPU has of it."""
    host = int(_HOST_SHARE * _native.usable_memory() / ranks_on_host)
    device = int(_GPU_SHARE * (gpu.usable_bytes() + model_bytes)) if gpu else host
    defaults = rendezvous.exchange("limits", [device, host], config["shardline.timeout_s"])
    given = config.section("shardline.memory_budget")
    limit = (
        dict(zip(("device", "host"), map(min, zip(*defaults, strict=True)), strict=True)) | given
    )
    if gpu is None:
        limit = {"device": given.get("host", limit["device"])}
    disabled = config["shardline.disabled_passes"]
    tier, directory = config.activation_tier(on_gpu=gpu is not None)
    # Timings must not decide whether the GPU or the host does an update.
    moves = gpu is None or not config["shardline.reproducible"]
    return {
        "limit": limit,
        "prefetches": "prefetch" not in disabled,
        "keeps": "keep" not in disabled,
        "defers": "defer" not in disabled,
        "moves_state": moves and (config.auto_stage or config["compile.offload_opt_states"]),
        "moves_weights": moves and (config.auto_stage or config["compile.offload_parameters"]),
        "offload_activations": {"tier": Tier(tier), "directory": directory},
    }


def choose_stage(
    config: Config, options: dict[str, Any], rendezvous: Rendezvous, on_gpu: bool
) -> None:
    """Settles "auto" in `config`. `options` are the engine's, for stage 3 at its farthest."""
    machine = _native.assumed_machine(not on_gpu)
    request = {"options": options, "world_size": rendezvous.size, "machine": machine}
    choice = _native.forecast(text_proto(request), True)
    state, weights = (Tier[choice[name]].value for name in ("state_tier", "weight_tier"))
    config.settle_stage(choice["stage"], state, weights)
    if rendezvous.rank == 0:
        offloads = {"offload_optimizer": state, "offload_param": weights}
        text = "".join(f", {name} on {tier}" for name, tier in offloads.items() if tier != "none")
        logger.info('the stage "auto" is %d%s', choice["stage"], text)
