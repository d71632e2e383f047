"""`initialize`: checks the inputs on all ranks, then builds the engine."""

import argparse
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardline import _optimizers
from shardline._adoption import adopt
from shardline._agreement import agree
from shardline._bridge import ParamType
from shardline._comm.meeting import Meeting
from shardline._config import Config, ConfigSource
from shardline._distributed import DEFAULT_PORT, init_distributed
from shardline._engine import DeepSpeedEngine
from shardline._gpu import choose_gpu
from shardline._inventory import Inventory, survey
from shardline._logging import logger
from shardline._runtime import Runtime
from shardline._schema import KEYS
from shardline._sharded_tensor import nursery_slot
from shardline._trainer import Trainer
from shardline._watch import Watch


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: _optimizers.OptimizerSource = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = DEFAULT_PORT,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: ConfigSource | None = None,
    mesh_param: Any = None,
    config_params: ConfigSource | None = None,
) -> tuple[DeepSpeedEngine, Optimizer | None, None, Any]:
    """Wraps `model` for sharded training. Every rank calls it, and rank 0's weights win.

    `optimizer` is a torch.optim Adam, AdamW or SGD, or a function from parameters to one; without
    it, the config's is used. `lr_scheduler` is a scheduler or a function from the optimizer to one.
    The model moves to this rank's GPU, if there is one.
    Returns the engine, its optimizer, no data loader, and the scheduler.

    Bad or differing inputs raise ValueError on every rank, with the model unchanged.
    """
    init_distributed(
        distributed_port=distributed_port, dist_init_required=dist_init_required, verbose=False
    )
    meeting = Meeting.of_job("initialize")
    timeout_s = KEYS["shardline.timeout_s"].default
    try:
        settings = Config(_config_source(args, config, config_params), meeting.size)
        timeout_s = settings["shardline.timeout_s"]
        _refuse(training_data=training_data, collate_fn=collate_fn, mpu=mpu, mesh_param=mesh_param)
        if not isinstance(model, nn.Module):
            raise ValueError(f"`model` must be a torch.nn.Module, not {type(model).__name__}")
        gpu = choose_gpu(model, settings)
        inventory = survey(model, settings)
        basic = _optimizers.make_optimizer(optimizer, model_parameters, model, settings)
        facts = {
            f"config key {path!r}": repr(value)
            for path, value in settings.values.items()
            if not KEYS[path].for_each_rank
        }
        facts["whether the stage is 'auto'"] = str(settings.auto_stage)
        facts["the device"] = "a GPU" if gpu else "the CPU"
        facts |= inventory.facts | _optimizers.describe(basic, model)
        scheduler = _make_scheduler(lr_scheduler, basic)
    except Exception as error:
        agree(meeting, error, timeout_s)
        raise
    agree(meeting, facts, timeout_s)

    specs = _param_specs(inventory, basic, gpu is not None)
    training = {"params": specs, "moments": _optimizers.count_moments(basic)}
    gpu_bytes = sum(p.nbytes for p in model.parameters() if p.is_cuda and not nursery_slot(p))
    runtime = Runtime(meeting, settings, gpu, training, gpu_bytes)
    if meeting.rank == 0:
        _report_unused(settings, optimizer_given=optimizer is not None, on_gpu=gpu is not None)
        _report_symmetric_memory(settings, runtime, gpu is not None)
    slots = adopt(model, inventory, runtime)
    runtime.report_fallbacks()
    trainer = Trainer(runtime, slots, Watch(model, slots), basic, settings)
    engine = DeepSpeedEngine(model, trainer, settings, scheduler)
    return engine, engine.optimizer, None, scheduler


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds DeepSpeed's flags. `initialize(args=...)` reads the config's path from them."""
    group = parser.add_argument_group("Shardline")
    group.add_argument("--deepspeed", action="store_true", help="a flag for the script's own use")
    group.add_argument("--deepspeed_config", help="the path of the JSON config")
    group.add_argument("--deepscale", action="store_true", help="the old name of --deepspeed")
    group.add_argument("--deepscale_config", help="the old name of --deepspeed_config")
    return parser


def _config_source(args: Any, config: Any, config_params: Any) -> Any:
    sources = {"config": config, "config_params": config_params}
    for name in ("deepspeed_config", "deepscale_config"):
        sources[f"args.{name}"] = getattr(args, name, None)
    given = [name for name, source in sources.items() if source is not None]
    if len(given) != 1:
        raise ValueError(
            f"initialize needs exactly one config, but got {' and '.join(given) or 'none'}"
        )
    return sources[given[0]]


def _refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"this release does not support initialize's argument `{name}`")


def _make_scheduler(given: Any, optimizer: Optimizer | None) -> Any:
    if given is None:
        return None
    if optimizer is None:
        raise ValueError("`lr_scheduler` needs an optimizer")
    scheduler = given(optimizer) if callable(given) else given
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ValueError("`lr_scheduler` belongs to another optimizer than the engine's")
    return scheduler


def _report_unused(config: Config, optimizer_given: bool, on_gpu: bool) -> None:
    reasons = config.without_effect(on_gpu)
    if optimizer_given and config["optimizer.type"]:
        reasons["optimizer"] = "the optimizer passed to initialize is used"
    for path, reason in reasons.items():
        logger.warning("config key %r has no effect: %s", path, reason)


def _report_symmetric_memory(config: Config, runtime: Runtime, on_gpu: bool) -> None:
    if not config["compile.symmetric_memory"]:
        return
    if not on_gpu:
        outcome = "has no effect: it is for GPUs"
    elif not any(runtime.native.sharded()):
        outcome = "has no effect: it is for weights that stage 3 shards over several ranks"
    elif shortfall := runtime.native.symmetric_shortfall():
        outcome = f"falls short: {shortfall}"
    else:
        return
    logger.warning("config key 'compile.symmetric_memory' %s", outcome)


def _param_specs(
    inventory: Inventory, optimizer: Optimizer | None, on_gpu: bool
) -> list[dict[str, Any]]:
    groups = optimizer.param_groups if optimizer else []
    optimized = {id(param) for group in groups for param in group["params"]}
    return [
        {
            "name": entry.name,
            "type": ParamType(entry.dtype),
            "numel": entry.param.numel(),
            "trainable": entry.param.requires_grad and id(entry.param) in optimized,
            "whole": on_gpu and entry.recurrent,  # cuDNN looks at their addresses.
        }
        for entry in inventory.entries
    ]
