"""`engine.load_checkpoint`. All that can be refused is refused before anything changes."""

import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shardline._checkpoint import random_state
from shardline._checkpoint.model_state import ModelState
from shardline._checkpoint.stored import WEIGHT, Stored
from shardline._checkpoint.together import directory_of, io_options, together
from shardline._logging import logger
from shardline._optimizers import state_keys

if TYPE_CHECKING:
    from shardline._engine import DeepSpeedEngine

_LABEL = "the start of load_checkpoint"
_MOST_LISTED = 20


@dataclasses.dataclass(frozen=True)
class Parts:
    """What to load besides the weights."""

    strict: bool
    optimizer: bool
    scheduler: bool
    progress: bool  # The counters, the loss scale and the random state.


def load(
    engine: "DeepSpeedEngine",
    load_dir: Any,
    tag: Any,
    parts: Parts,
    custom: Callable[..., Any] | None,
) -> tuple[str, dict[str, Any]] | tuple[None, None]:
    """Collective."""
    trainer = engine._trainer
    native = trainer.runtime.native
    with together(native, _LABEL):
        directory = directory_of(load_dir, "load_dir")
        name = None if tag is None else str(tag).encode()
        trainer.watch.check()
        model = ModelState.of(engine.module, trainer.slots)
    label = f"{_LABEL}, with {parts} and {'a' if custom else 'no'} custom_load_fn"
    reader = native.find_checkpoint(directory, name, io_options(engine._config))
    if reader is None:
        if engine.global_rank == 0:
            missing = "file 'latest'" if tag is None else f"checkpoint {str(tag)!r}"
            logger.warning("nothing is loaded: %r has no %s", os.fsdecode(directory), missing)
        return None, None

    with together(native, label):
        stored = Stored(reader)
        sources = _match(stored, model, parts.strict, lenient=custom is not None)
        _check_training(engine, stored, parts)
        mine = stored.of_rank(engine.global_rank)
        own = mine or {key: value for key, value in stored.of_rank(0).items() if key != "random"}
        rest = {key: stored.read(WEIGHT + sources[key]) for key in model.buffers if key in sources}
        rest |= {k: v for k, v in own.get("model", {}).items() if k in rest or k in model.others}

    # With a custom function, only the optimizer's state brings its weights along.
    params = [
        (slot.index, sources[key], parts.optimizer and trainer.trains(slot))
        for key, slot in model.slots.items()
        if key in sources and (custom is None or (parts.optimizer and trainer.trains(slot)))
    ]
    trainer.settle_weights()
    native.restore(reader, params, parts.progress)
    trainer.after_restore()
    if custom is None:
        model.load_rest(engine.module, rest)
    else:
        weights = {key: stored.read(WEIGHT + key) for key in stored.weights}
        weights |= {key: weights[first] for key, first in stored.ties.items()}
        custom(src=weights | own.get("model", {}), dst=engine.module)
    _restore_training(engine, stored.common, parts)
    if parts.progress:
        random_state.restore(own.get("random", {}), engine.device)
    return stored.path, own.get("client_state", {})


def _match(stored: Stored, model: ModelState, strict: bool, lenient: bool) -> dict[str, str]:
    """For each of the model's tensors that the checkpoint has, the name that it is stored under."""
    ties = stored.ties
    theirs = {name: stored.weights[ties.get(name, name)].shape for name in (*stored.weights, *ties)}
    ours = model.shapes()
    sources: dict[str, str] = {}
    for name in ours:
        if theirs.get(name) == ours[name]:
            sources.setdefault(model.ties.get(name, name), ties.get(name, name))

    excluded = set(stored.common.get("excluded", ()))
    differences = [
        f"{name} is {theirs[name]} there and {shape} here"
        for name, shape in ours.items()
        if theirs.get(name, shape) != shape
    ]
    if strict:
        differences += [
            f"{name} {shape} is only in the model"
            for name, shape in ours.items()
            if model.ties.get(name, name) not in sources and name not in theirs
            if name not in excluded
        ]
        differences += [
            f"{name} {shape} is only in the checkpoint"
            for name, shape in theirs.items()
            if name not in ours and name not in model.others
        ]
    if differences and not lenient:
        if (more := len(differences) - _MOST_LISTED) > 0:
            differences[_MOST_LISTED:] = [f"and {more} more"]
        raise ValueError("\n  ".join([f"{stored.path!r} is of another model:", *differences]))
    return sources


def _check_training(engine: "DeepSpeedEngine", stored: Stored, parts: Parts) -> None:
    optimizer, scheduler = engine._trainer.optimizer, engine.lr_scheduler

    def refuse(what: str, argument: str) -> ValueError:
        return ValueError(f"{stored.path!r} has {what}. To load the rest, pass {argument}=False")

    if parts.optimizer and optimizer is not None and (saved := stored.common.get("optimizer")):
        if saved["state"] != (keys := list(state_keys(optimizer))):
            what = f"the optimizer state {saved['state']}, but this optimizer keeps {keys}"
            raise refuse(what, "load_optimizer_states")
        if len(saved["groups"]) != (count := len(optimizer.param_groups)):
            what = f"{len(saved['groups'])} parameter group(s), but this optimizer has {count}"
            raise refuse(what, "load_optimizer_states")
    if parts.scheduler and hasattr(scheduler, "state_dict"):
        if (saved := stored.common.get("scheduler")) is None:
            if engine.global_rank == 0:
                logger.warning("%r has no scheduler's state, so this one starts anew", stored.path)
        elif saved["type"] not in (None, kind := type(scheduler).__name__) or (
            saved["state"] and saved["state"].keys().isdisjoint(scheduler.state_dict())
        ):
            what = f"the state of {saved['type'] or 'another scheduler'}, not of {kind}"
            raise refuse(what, "load_lr_scheduler_states")


def _restore_training(engine: "DeepSpeedEngine", common: dict[str, Any], parts: Parts) -> None:
    trainer = engine._trainer
    if parts.scheduler and hasattr(engine.lr_scheduler, "state_dict") and "scheduler" in common:
        engine.lr_scheduler.load_state_dict(common["scheduler"]["state"])
    if trainer.optimizer is not None and "optimizer" in common:
        groups, saved_groups = trainer.optimizer.param_groups, common["optimizer"]["groups"]
        scheduled = parts.scheduler and engine.lr_scheduler is not None and "scheduler" in common
        for group, saved in zip(groups, saved_groups, strict=False):
            if parts.optimizer:
                group.update(saved)
            elif scheduled and len(groups) == len(saved_groups):
                group["lr"] = saved["lr"]  # Most of torch's schedulers go on from the group's.
    if parts.progress and "global_steps" in common:
        engine.global_steps = common["global_steps"]
        engine.global_samples = common["global_samples"]
        engine.skipped_steps = common["skipped_steps"]
        window = trainer.accumulation_steps
        same = common.get("accumulation_steps") == window
        trainer.micro_steps = common["micro_steps"] if same else window * engine.global_steps
