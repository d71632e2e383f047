"""What rank 0 says at the start: the settings in force, their memory, and what has no effect."""

from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from shardline._config.config import Config
from shardline._config.schema import key_at
from shardline._config.zero_schema import OFFLOADS
from shardline._job.mesh import Mesh
from shardline._native import name_ranks
from shardline._optim.optimizers import is_fused, known_needs
from shardline._options import LOSSY, Tier
from shardline._runtime.runtime import Runtime
from shardline._runtime.shard_groups import secondary_size
from shardline._util.logging import logger

_HPZ = "zero_optimization.zero_hpz_partition_size"
_BATCH_KEYS = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
)


def announce(
    config: Config,
    runtime: Runtime,
    specs: list[dict[str, Any]],
    optimizer: Optimizer | None,
    idle: dict[str, str],
    batches: bool = True,
) -> None:
    """`idle` has the keys and sections that the adapter has no use for, each with the reason.

    With `batches`, it is the adapter that counts micro-batches and clips.
    """
    if config.auto_stage:
        devices = {name: config.offload_device(name) for name in OFFLOADS}
        text = "".join(f", {name} on {at}" for name, at in devices.items() if at != "none")
        logger.info('the stage "auto" is %d%s', config.options.stage, text)
    reasons = config.without_effect(runtime.on_gpu) | _for_traffic(config, runtime)
    for name, reason in idle.items():
        reasons = {path: why for path, why in reasons.items() if not path.startswith(f"{name}.")}
        reasons[name] = reason
    if optimizer is None and config["scheduler.type"]:
        reasons["scheduler"] = "there is no optimizer"
    reasons |= _for_other_optimizers(config, optimizer) | _for_lossy(runtime, optimizer)
    for path, reason in reasons.items():
        logger.warning("config key %r has no effect: %s", path, reason)
    if config.auto:
        logger.warning(
            'only the Trainer fills in "auto", so these have their defaults: %s',
            ", ".join(config.auto),
        )
    symmetric = config["compile.symmetric_memory"] and "compile.symmetric_memory" not in reasons
    if symmetric and (shortfall := runtime.native.symmetric_shortfall()):
        logger.warning("config key 'compile.symmetric_memory' falls short: %s", shortfall)

    def has_effect(path: str) -> bool:
        return not any(f"{path}.".startswith(f"{name}.") for name in reasons)

    always = ("zero_optimization.stage", *_BATCH_KEYS * batches)
    shown = dict.fromkeys([*always, *filter(has_effect, config.given)])
    logger.info("settings: %s", ", ".join(f"{path}={_shown(config, path)}" for path in shown))
    options, names = runtime.options, runtime.options.names
    if lossy := [field for field in LOSSY if getattr(options, field) and has_effect(names[field])]:
        logger.info("lossy options: %s", ", ".join(f"{LOSSY[f]} ({names[f]})" for f in lossy))
    if runtime.mesh.shard_size < dist.get_world_size() or runtime.mesh.context_size > 1:
        logger.info("%s", _mesh(runtime.mesh))
    logger.info("%s", _memory(runtime, specs, optimizer))
    if optimizer is not None and not is_fused(optimizer):
        _warn_of_memory(config, optimizer)


def _mesh(mesh: Mesh) -> str:
    ranks = (
        "" if mesh.size == dist.get_world_size() else f", on {name_ranks(sorted(mesh.job_ranks))}"
    )
    return f"the mesh has {mesh.describe()}{ranks}"


def _shown(config: Config, path: str) -> Any:
    return "***" if key_at(path).secret else config[path]


def _for_traffic(config: Config, runtime: Runtime) -> dict[str, str]:
    reasons = {}
    if not runtime.on_gpu:
        reasons["compile.symmetric_memory"] = "it is for GPUs"
    elif not any(runtime.native.sharded()):
        reasons["compile.symmetric_memory"] = (
            "it is for weights that stage 3 shards over several ranks"
        )
    if config[_HPZ] > 1 and (reason := _against_secondary_shards(runtime)):
        reasons[_HPZ] = reason
    if runtime.ranks == 1:
        if not runtime.options.always_copies(1):
            reasons["communication_data_type"] = "there is one rank"
    elif not (
        config["zero_optimization.stage"]
        or config["shardline.reproducible"]
        or runtime.shares_memory
        or runtime.on_gpu
    ):
        reasons["communication_data_type"] = (
            "on CPUs stage 0 sums gradients in transit, always in fp32"
        )
    return {path: reason for path, reason in reasons.items() if config[path]}


def _against_secondary_shards(runtime: Runtime) -> str:
    options = runtime.options
    if options.stage != 3:
        return "it is for stage 3"
    if not secondary_size(runtime.mesh, options):
        return f"there are {runtime.ranks} data rank(s)"
    if options.offload_weights.tier is Tier.DISK:
        return "the weights rest on the disk"
    return "the shared path gathers nothing" if runtime.shares_memory else ""


def _for_lossy(runtime: Runtime, optimizer: Optimizer | None) -> dict[str, str]:
    options = runtime.options
    reasons: dict[str, str] = {}  # By the field. A later one replaces an earlier.
    if not any(runtime.native.sharded()):
        reasons["quantized_weights"] = "no weight is sharded"
    if runtime.ranks == 1 and not options.always_copies(1):
        reasons |= dict.fromkeys(("quantized_weights", "quantized_gradients"), "there is one rank")
    if options.stage < 3:
        reasons["quantized_weights"] = "it is for stage 3"
    if options.stage == 0:
        reasons["quantized_gradients"] = "it is for stages 1 to 3"
    if optimizer is None:
        reasons["eight_bit_moments"] = "there is no optimizer"
    elif options.eight_bit_moments:
        reasons["bf16_moments"] = "shardline.optimizer_state keeps them in 8 bits"
    return {options.names[field]: why for field, why in reasons.items() if getattr(options, field)}


def _for_other_optimizers(config: Config, optimizer: Optimizer | None) -> dict[str, str]:
    if optimizer is None or is_fused(optimizer):
        key = "shardline.optimizer_needs"
        return {key: "it is for optimizers that have no fused update"} if config[key] else {}
    key = "bf16.bf16_optimizer_states"
    return {key: f"{type(optimizer).__name__} keeps its own state"} if config[key] else {}


def _warn_of_memory(config: Config, optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    if not config["shardline.optimizer_needs"] and not known_needs(optimizer):
        logger.warning(
            "every rank runs %s on the whole model, since it is not known to need less. "
            "To shard its state, set config key 'shardline.optimizer_needs'",
            name,
        )
    if config.options.plans():
        logger.warning("the memory that %s takes for its own step is outside the budget", name)


def _memory(runtime: Runtime, specs: list[dict[str, Any]], optimizer: Optimizer | None) -> str:
    total = sum(spec["numel"] for spec in specs)
    trained = sum(spec["numel"] for spec in specs if spec["trainable"])
    device, host, disk = runtime.native.planned_footprint()
    tiers = {"on the GPU": device, "on the host": host, "on disk": disk}
    if not runtime.on_gpu:
        tiers = {"on the host": device + host, "on disk": disk}
    held = " and ".join(f"{size / 2**20:,.1f} MiB {at}" for at, size in tiers.items() if size)
    own_state = optimizer is not None and not is_fused(optimizer)
    of_part = " in the first part" * (runtime.mesh.parts > 1)
    return (
        f"{total:,} parameters{of_part}, of which {trained:,} train"
        f"{f' with {type(optimizer).__name__}' if optimizer else ''}, on {runtime.ranks} rank(s). "
        f"Each will hold {held or 'nothing'}, besides activations"
        + " and the optimizer's own state"
        * own_state
    )
