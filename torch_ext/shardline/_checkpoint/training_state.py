"""What a checkpoint holds of the optimizer's groups and the scheduler."""

import dataclasses
from typing import Any

import torch
from torch.optim import Optimizer

from shardline._checkpoint import document
from shardline._checkpoint.all_ranks import AllRanks
from shardline._checkpoint.model_state import ModelState
from shardline._checkpoint.open_checkpoint import MOMENTS, OpenCheckpoint
from shardline._checkpoint.optimizer_state import OBJECT
from shardline._checkpoint.schedules import load_scheduler, scheduler_state, settings_of_groups
from shardline._checkpoint.source import CheckpointSource
from shardline._checkpoint.whole_model import merged
from shardline._job.mesh import Mesh
from shardline._optim.optimizers import count_moments, is_fused, state_keys, stepper
from shardline._util.logging import logger


@dataclasses.dataclass(frozen=True)
class Parts:
    """What to load."""

    strict: bool
    optimizer: bool
    scheduler: bool
    progress: bool  # The counters, the data position, the loss scale and the random state.
    weights: bool = True  # If not, the model stays as it is, for a caller that has loaded it.
    random: bool = True  # If not, `progress` leaves the random state out.

    @classmethod
    def of(cls, strict: Any, optimizer: Any, scheduler: Any, only_weights: Any) -> "Parts":
        """From the arguments of `load_checkpoint`."""
        rest = not only_weights
        return cls(bool(strict), rest and bool(optimizer), rest and bool(scheduler), rest)


def describe(
    source: CheckpointSource, ranks: AllRanks, scheduler: Any, model: ModelState
) -> dict[str, Any]:
    """Collective."""
    mesh = ranks.mesh
    common: dict[str, Any] = {
        "world_size": mesh.size,
        "stage": source.runtime.options.stage,
        "arithmetic": _arithmetic(source.runtime.device),
    }
    if mesh.parts > 1:
        common["mesh"] = {n: getattr(mesh, n) for n in ("stages", "tensor_size", "data_ranks")}
    with ranks.together():
        own = _describe_stage(source, scheduler, model)
    stages = ranks.of_stages(own)
    if optimizers := [stage["optimizer"] for stage in stages if "optimizer" in stage]:
        common["optimizer"] = _merge_optimizers(optimizers)
    schedulers = [stage.get("scheduler") for stage in stages]
    if not _are_alike(schedulers):
        common["stage_schedulers"] = schedulers
    elif schedulers[0] is not None:
        common["scheduler"] = schedulers[0]
    return common


def _are_alike(values: list[Any]) -> bool:
    return len(values) == 1 or len(set(map(document.dumps, values))) == 1


def _merge_optimizers(stages: list[dict[str, Any]]) -> dict[str, Any]:
    """If the stages' groups differ, there is one for each different set of settings."""
    if not _are_alike([(stage["type"], stage["state"]) for stage in stages]):
        raise ValueError(
            "the pipeline's stages have different kinds of optimizer, and a checkpoint has one"
        )
    if _are_alike([stage["groups"] for stage in stages]):
        by_group = zip(*(stage["members"] for stage in stages), strict=True)
        return stages[0] | {"members": [merged(list(names)) for names in by_group]}
    groups: dict[bytes, tuple[Any, list[str]]] = {}
    placed: set[str] = set()  # A tied weight is in the group of its first stage.
    for stage in stages:
        for group, names in zip(stage["groups"], stage["members"], strict=True):
            _, known = groups.setdefault(document.dumps(group), (group, []))
            known += [name for name in names if name not in placed]
            placed.update(names)
    settings, members = zip(*groups.values(), strict=True)
    return stages[0] | {"groups": [*settings], "members": [*members], "by_parameter": True}


def _describe_stage(source: CheckpointSource, scheduler: Any, model: ModelState) -> dict[str, Any]:
    common: dict[str, Any] = {}
    if (optimizer := source.optimizer) is not None:
        common["optimizer"] = {
            "type": _type(optimizer),
            "state": list(state_keys(optimizer)),
            "members": _members(optimizer, model),
            "groups": settings_of_groups(optimizer),
        }
    if hasattr(scheduler, "state_dict"):
        common["scheduler"] = {
            "type": type(scheduler).__name__,
            "state": scheduler_state(scheduler),
        }
        if optimizer is not None and source.runtime.mesh.stages > 1:
            common["scheduler"]["groups"] = len(optimizer.param_groups)
    return common


def _arithmetic(device: torch.device) -> str:
    threads = f" with {torch.get_num_threads()} thread(s)" * (device.type == "cpu")
    return f"{device.type}{threads}"


def _type(optimizer: Optimizer) -> str | None:
    """None for Adam and SGD, whose state any of their subclasses can take."""
    is_torchs = is_fused(optimizer) and stepper(optimizer)[0] == "torch"
    return None if is_torchs else type(optimizer).__name__


def ran_own_step(saved: dict[str, Any]) -> bool:
    """Whether the optimizer that a checkpoint describes kept its state outside the engine."""
    return bool(saved.get("type") and not saved["state"])


def _members(optimizer: Optimizer, model: ModelState) -> list[list[str]]:
    names = {id(handle.param): name for name, handle in model.handles.items()}
    groups = optimizer.param_groups
    return [[names[id(p)] for p in group["params"] if id(p) in names] for group in groups]


def check(
    source: CheckpointSource,
    scheduler: Any,
    checkpoint: OpenCheckpoint,
    model: ModelState,
    parts: Parts,
) -> None:
    optimizer, mesh = source.optimizer, source.runtime.mesh
    saved = checkpoint.common.get("optimizer")
    groups = None  # How many the scheduler's state must be for, where they may be regrouped.
    if optimizer and saved:
        # A pipeline stage may lack a group, or the stages that saved may have.
        if mesh.stages > 1 or checkpoint.common.get("mesh", {}).get("stages", 1) > 1:
            groups = len(optimizer.param_groups)
            checkpoint.common.get("scheduler", {}).setdefault("groups", len(saved["groups"]))
        differs = groups not in (None, len(saved["groups"])) and OBJECT not in checkpoint.arrays
        if saved.get("by_parameter") or differs:
            _regroup(saved, _members(optimizer, model))
    if (what := _choose_scheduler(checkpoint.common, mesh, groups)) and parts.scheduler:
        raise _refusal(checkpoint, what, "load_lr_scheduler_states")
    if parts.optimizer and optimizer:
        what = _difference(optimizer, saved, model) if saved else _lack(optimizer, checkpoint)
        if what:
            raise _refusal(checkpoint, what, "load_optimizer_states")
    # With the optimizer's state comes the rate of that moment, which would then stay for good.
    needs_scheduler = parts.scheduler and (scheduler is not None or (parts.optimizer and optimizer))
    if needs_scheduler and (what := _scheduler_difference(scheduler, checkpoint.common)):
        raise _refusal(checkpoint, what, "load_lr_scheduler_states")
    before = checkpoint.common.get("arithmetic", now := _arithmetic(source.runtime.device))
    if source.runtime.options.reproducible and before != now and mesh.rank == 0:
        logger.warning("the bits may differ: the run was on %s, and is on %s", before, now)


def _choose_scheduler(common: dict[str, Any], mesh: Mesh, groups: int | None) -> str:
    """Takes this pipeline stage's, if each has its own. Returns why none fits."""
    if (stages := common.get("stage_schedulers")) is not None:
        if len(stages) != mesh.stages:
            return f"a different scheduler's state for each of its {len(stages)} pipeline stages"
        if stages[mesh.stage] is not None:
            common["scheduler"] = stages[mesh.stage]
    theirs = common.get("scheduler", {}).get("groups", groups)
    return f"a scheduler for {theirs} parameter group(s)" * (groups not in (None, theirs))


def _regroup(saved: dict[str, Any], ours: list[list[str]]) -> None:
    """For an import or a pipeline, where only each parameter's settings count: takes our groups.

    They stay as they are if one of ours has members whose settings differed.
    """
    theirs = {name: i for i, names in enumerate(saved["members"]) for name in names}
    places = [{theirs[name] for name in names if name in theirs} for names in ours]
    if all(len(found) <= 1 for found in places):
        saved["groups"] = [saved["groups"][found.pop()] if found else {} for found in places]
        saved["members"] = [[name for name in names if name in theirs] for names in ours]


def check_members(checkpoint: OpenCheckpoint, names: dict[str, str]) -> None:
    """Raises unless these parameters were in the optimizer. `names` maps ours to theirs."""
    if (groups := checkpoint.common.get("optimizer", {}).get("members")) is None:
        return
    members = {name for group in groups for name in group}
    if lacking := [name for name, stored in names.items() if stored not in members]:
        more = f" and {len(lacking) - 1} more" * (len(lacking) > 1)
        what = f"no optimizer state for {lacking[0]!r}{more}, which this optimizer trains"
        raise _refusal(checkpoint, what, "load_optimizer_states")


def _refusal(checkpoint: OpenCheckpoint, what: str, argument: str) -> ValueError:
    return ValueError(f"{checkpoint.path!r} has {what}. To load the rest, pass {argument}=False")


def _lack(optimizer: Optimizer, checkpoint: OpenCheckpoint) -> str:
    """The SDK describes no optimizer, and only its arrays tell which state it has."""
    if "ties" in checkpoint.common or _type(optimizer):
        return "no optimizer state"
    theirs = sum(any(key.startswith(prefix) for key in checkpoint.arrays) for prefix in MOMENTS)
    has_stepped = checkpoint.common.get("global_steps") != 0
    return "the state of another optimizer" * (has_stepped and theirs != count_moments(optimizer))


def _scheduler_difference(scheduler: Any, common: dict[str, Any]) -> str:
    saved, kind = common.get("scheduler"), type(scheduler).__name__
    if scheduler is None:
        return "a scheduler's state, but no scheduler is given" * (saved is not None)
    if not hasattr(scheduler, "state_dict"):
        return f"no state for the scheduler, since {kind} has no state_dict method"
    if saved is None:
        return f"no state for the scheduler {kind}"
    foreign = saved["state"] and saved["state"].keys().isdisjoint(scheduler.state_dict())
    if foreign or saved["type"] not in (None, kind):
        return f"the state of {saved['type'] or 'another scheduler'}, not of {kind}"
    return ""


def _difference(optimizer: Optimizer, saved: dict[str, Any], model: ModelState) -> str:
    if ran_own_step(saved):  # The fused update of the same class can take that over.
        fits = saved["type"] == _type(optimizer)
    else:  # The names of its arrays tell the algorithm, whichever class it had.
        fits = is_fused(optimizer) and saved["state"] == list(state_keys(optimizer))
    if not fits:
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


def restore(source: CheckpointSource, scheduler: Any, common: dict[str, Any], parts: Parts) -> None:
    scheduled = parts.scheduler and "scheduler" in common
    if scheduled := scheduled and hasattr(scheduler, "state_dict"):
        load_scheduler(scheduler, common["scheduler"]["state"])
    if source.optimizer is not None and "optimizer" in common:
        groups, saved_groups = source.optimizer.param_groups, common["optimizer"]["groups"]
        for group, saved in zip(groups, saved_groups, strict=False):
            if parts.optimizer:
                group.update(saved)
            elif scheduled and len(groups) == len(saved_groups):
                # Most of torch's schedulers go on from the group's.
                group["lr"] = saved.get("lr", group["lr"])
