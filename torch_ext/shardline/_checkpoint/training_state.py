"""What a checkpoint holds of the optimizer's groups, the scheduler and the counters."""

import dataclasses
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from shardline._checkpoint.model_state import ModelState
from shardline._checkpoint.open_checkpoint import OpenCheckpoint
from shardline._optim.optimizers import is_fused, state_keys
from shardline._util.logging import logger

if TYPE_CHECKING:
    from shardline._deepspeed.engine import DeepSpeedEngine

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")


@dataclasses.dataclass(frozen=True)
class Parts:
    """What to load besides the weights."""

    strict: bool
    optimizer: bool
    scheduler: bool
    progress: bool  # The counters, the data position, the loss scale and the random state.


def describe(engine: "DeepSpeedEngine", model: ModelState) -> dict[str, Any]:
    window = engine.gradient_accumulation_steps()
    common: dict[str, Any] = {name: getattr(engine, name) for name in _COUNTERS}
    common |= {
        "world_size": engine.world_size,
        "stage": engine.zero_optimization_stage(),
        "micro_steps": engine.micro_steps - engine.micro_steps % window,
        "accumulation_steps": window,
        "arithmetic": _arithmetic(engine),
    }
    if (optimizer := engine._session.optimizer) is not None:
        common["optimizer"] = {
            "type": _type(optimizer),
            "state": list(state_keys(optimizer)),
            "members": _members(optimizer, model),
            "groups": [
                {key: value for key, value in group.items() if key not in ("params", "param_names")}
                for group in optimizer.param_groups
            ],
        }
    if hasattr(scheduler := engine.lr_scheduler, "state_dict"):
        common["scheduler"] = {"type": type(scheduler).__name__, "state": scheduler.state_dict()}
    if (loader := engine.training_dataloader) is not None:
        common["data"] = loader._position(unfinished_batches=engine.micro_steps % window)
    return common


def _arithmetic(engine: "DeepSpeedEngine") -> str:
    threads = f" with {torch.get_num_threads()} thread(s)" * (engine.device.type == "cpu")
    return f"{engine.device.type}{threads}"


def _type(optimizer: Optimizer) -> str | None:
    return None if is_fused(optimizer) else type(optimizer).__name__


def _members(optimizer: Optimizer, model: ModelState) -> list[list[str]]:
    names = {id(handle.param): name for name, handle in model.handles.items()}
    groups = optimizer.param_groups
    return [[names[id(p)] for p in group["params"] if id(p) in names] for group in groups]


def check(
    engine: "DeepSpeedEngine", checkpoint: OpenCheckpoint, model: ModelState, parts: Parts
) -> None:
    optimizer, scheduler = engine._session.optimizer, engine.lr_scheduler

    def refuse(what: str, argument: str) -> ValueError:
        return ValueError(
            f"{checkpoint.path!r} has {what}. To load the rest, pass {argument}=False"
        )

    saved = checkpoint.common.get("optimizer")
    if parts.optimizer and optimizer and saved and (what := _difference(optimizer, saved, model)):
        raise refuse(what, "load_optimizer_states")
    if parts.scheduler and hasattr(scheduler, "state_dict"):
        if (saved := checkpoint.common.get("scheduler")) is None:
            if engine.global_rank == 0:
                logger.warning(
                    "%r has no scheduler's state, so this one starts anew", checkpoint.path
                )
        elif saved["type"] not in (None, kind := type(scheduler).__name__) or (
            saved["state"] and saved["state"].keys().isdisjoint(scheduler.state_dict())
        ):
            what = f"the state of {saved['type'] or 'another scheduler'}, not of {kind}"
            raise refuse(what, "load_lr_scheduler_states")
    elif parts.scheduler and "scheduler" in checkpoint.common and engine.global_rank == 0:
        logger.warning(
            "%r has a scheduler's state, but the engine has no scheduler", checkpoint.path
        )
    before = checkpoint.common.get("arithmetic", now := _arithmetic(engine))
    if engine._config["shardline.reproducible"] and before != now and engine.global_rank == 0:
        logger.warning("the bits may differ: the run was on %s, and is on %s", before, now)


def _difference(optimizer: Optimizer, saved: dict[str, Any], model: ModelState) -> str:
    if (saved.get("type"), saved["state"]) != (_type(optimizer), list(state_keys(optimizer))):
        theirs = saved.get("type") or ("SGD" if "momentum_buffer" in saved["state"] else "Adam")
        return f"the state of the optimizer {theirs}, which this {type(optimizer).__name__} lacks"
    groups = optimizer.param_groups
    if len(saved["groups"]) != len(groups):
        return f"{len(saved['groups'])} parameter group(s), but this optimizer has {len(groups)}"
    theirs = {name: i for i, names in enumerate(saved.get("members", ())) for name in names}
    for ours, names in enumerate(_members(optimizer, model)):
        if moved := [name for name in names if theirs.get(name, ours) != ours]:
            return f"{moved[0]!r} in parameter group {theirs[moved[0]]}, and not in group {ours}"
    key = "decoupled_weight_decay"
    for group, other in zip(groups, saved["groups"], strict=True):
        if other.get(key, group.get(key)) != group.get(key) and other.get("weight_decay"):
            return f"the optimizer setting {key}={other[key]}, which tells Adam from AdamW"
    return ""


def restore(engine: "DeepSpeedEngine", common: dict[str, Any], parts: Parts) -> None:
    session = engine._session
    scheduled = parts.scheduler and "scheduler" in common
    if scheduled := scheduled and hasattr(engine.lr_scheduler, "state_dict"):
        engine.lr_scheduler.load_state_dict(common["scheduler"]["state"])
    if session.optimizer is not None and "optimizer" in common:
        groups, saved_groups = session.optimizer.param_groups, common["optimizer"]["groups"]
        for group, saved in zip(groups, saved_groups, strict=False):
            if parts.optimizer:
                group.update(saved)
            elif scheduled and len(groups) == len(saved_groups):
                group["lr"] = saved["lr"]  # Most of torch's schedulers go on from the group's.
    if parts.progress and "global_steps" in common:
        for name in _COUNTERS:
            setattr(engine, name, common[name])
        window = session.accumulation_steps
        same = common.get("accumulation_steps") == window
        session.micro_steps = common["micro_steps"] if same else window * engine.global_steps
    if parts.progress and engine.training_dataloader is not None and "data" in common:
        engine.training_dataloader._resume(**common["data"])
