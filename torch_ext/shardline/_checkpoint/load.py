"""Loads a checkpoint. All that can be refused beforehand is refused before anything changes."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shardline import _native
from shardline._checkpoint import optimizer_state, training_state
from shardline._checkpoint.absence import check_new_run
from shardline._checkpoint.all_ranks import AllRanks
from shardline._checkpoint.arguments import directory_of, directory_target, io_options, tag_of
from shardline._checkpoint.model_load import ModelLoad
from shardline._checkpoint.model_state import ModelState
from shardline._checkpoint.open_checkpoint import OpenCheckpoint, ranges_of
from shardline._checkpoint.saved_model import SavedModel
from shardline._checkpoint.source import CheckpointSource, Load, Stateful
from shardline._checkpoint.training_state import Parts
from shardline._checkpoint.whole_model import WholeModel
from shardline._optim import lost_state, random_state
from shardline._params.handle import ParamHandle
from shardline._util.logging import logger
from shardline._util.profiling import in_range

_LABEL = "the start of load_checkpoint"


@in_range("load_checkpoint")
def load(
    source: CheckpointSource,
    scheduler: Any,
    progress: Stateful,
    load_dir: Any,
    tag: Any,
    parts: Parts,
    custom: Callable[..., Any] | None,
) -> tuple[str, dict[str, Any]] | tuple[None, None]:
    """Collective. Returns the checkpoint's path and its client state, unless the run is new."""
    ranks, snapshots = AllRanks(source.runtime, _LABEL), source.snapshots
    with ranks.together():
        directory = directory_of(load_dir, "load_dir")
        name = b"" if tag is None else tag_of(tag)
    call = Load(os.path.join(directory, name), parts.progress)
    if snapshots is not None and (kept := snapshots.instead_of_load(source, call)):
        return kept
    with found(source, directory_target(source.runtime.options, directory, name)) as checkpoint:
        if checkpoint is not None:
            own = take(source, scheduler, progress, checkpoint, parts, custom)
            if snapshots is not None:
                snapshots.after_load(source, call, checkpoint.path)
            return checkpoint.path, own.get("client_state", {})
    with ranks.together():
        if ranks.is_first or source.runtime.options.node_local_storage:
            check_new_run(Path(os.fsdecode(directory)), tag)
    if snapshots is not None:
        snapshots.after_load(source, call, None)
    if ranks.is_first:
        logger.warning("nothing is loaded: %r has no checkpoint", os.fsdecode(directory))
    return None, None


@contextlib.contextmanager
def found(
    source: CheckpointSource, target: _native.CheckpointTarget
) -> Iterator[OpenCheckpoint | None]:
    """Collective. A rank may serve the others until the block ends, so its reads must be in a
    `together`."""
    reader = source.runtime.native.find_checkpoint(target, io_options(source.runtime.options))
    if reader is None:
        yield None
        return
    with contextlib.closing(reader):
        yield OpenCheckpoint(reader)


def take(
    source: CheckpointSource,
    scheduler: Any,
    progress: Stateful,
    checkpoint: OpenCheckpoint,
    parts: Parts,
    custom: Callable[..., Any] | None = None,
) -> dict[str, Any]:
    """Collective. Loads a checkpoint that has been found, and returns this rank's document."""
    ranks = AllRanks(source.runtime, _LABEL)
    stage = ranks.mesh.stage
    label = f"{_LABEL}, with {parts} and {'a' if custom else 'no'} custom_load_fn"
    with ranks.together():
        model = ModelState.of_source(source)
    elsewhere = WholeModel(ranks, model).elsewhere
    with ranks.together(label):
        own = checkpoint.of_place(ranks.mesh)
        saved = SavedModel(checkpoint, own)
        weights = ModelLoad(source.model, model, saved, parts.strict, custom, elsewhere)
        source.take_new_groups()
        training_state.check(source, scheduler, checkpoint, model, parts)
        final = custom is not None or not parts.weights
        _check_parameters(source, checkpoint, model, weights, parts, final)
        trained = _with_state(source, weights.arrays, parts)
        managed = source.managed if parts.optimizer else None
        restore_optimizer = optimizer_state.read(managed, checkpoint, trained, stage)

    # With a custom function, only the optimizer's state brings its weights along.
    names, direct = (trained, set(trained)) if custom else (weights.arrays, weights.direct)
    if not parts.weights:
        names, direct = trained, set()
    params = [(h, name, h in trained, h in direct) for h, name in names.items()]
    _restore(source, checkpoint, params, parts.progress)
    try:
        with ranks.together():
            moved = _with_state(source, weights.run() if parts.weights else {}, parts)
            source.write_guard.check()
            _check_parameters(source, checkpoint, model, weights, parts, final=True)
            if moved:  # The optimizer's state follows a weight that a module has renamed.
                restore_optimizer = optimizer_state.read(
                    managed, checkpoint, trained | moved, stage
                )
        source.trained.add(h for h, name in weights.arrays.items() if name in saved.trained)
        if ranks.any(bool(moved)):
            params = [(handle, name, True, False) for handle, name in moved.items()]
            _restore(source, checkpoint, params, with_loss_scale=False)
        with ranks.together():
            training_state.restore(source, scheduler, checkpoint.common, parts)
            restore_optimizer()
            if parts.progress:
                progress.load_state_dict(checkpoint.common)
            if parts.progress and parts.random:
                random_state.restore(own.get("random", {}), source.runtime.device)
    except Exception as error:
        error.add_note(f"{checkpoint.path!r} is loaded only in part. Load again before you go on.")
        raise
    return own


def _restore(
    source: CheckpointSource,
    checkpoint: OpenCheckpoint,
    params: list[tuple[ParamHandle, str, bool, bool]],
    with_loss_scale: bool,
) -> None:
    """Collective. Each of `params` is a RestoreRequest::Param of zero/restoring.h."""
    wanted = [
        (h.index, name, state, weight, ranges_of(h.region)) for h, name, state, weight in params
    ]
    source.settle_weights(saving=False)
    with source.write_guard.lent_for_writing(update=False):
        source.runtime.native.restore(checkpoint.reader, wanted, with_loss_scale)
    source.after_restore()
    if source.optimizer is not None:
        lost_state.unmark(source.optimizer)


def _with_state(
    source: CheckpointSource, names: dict[ParamHandle, str], parts: Parts
) -> dict[ParamHandle, str]:
    return {h: name for h, name in names.items() if parts.optimizer and source.trains(h)}


def _check_parameters(
    source: CheckpointSource,
    checkpoint: OpenCheckpoint,
    model: ModelState,
    weights: ModelLoad,
    parts: Parts,
    final: bool,
) -> None:
    """Raises if a parameter would not go on from where it was. `final` is after the load."""
    ours = {handle: name for name, handle in model.handles.items() if source.trains(handle)}
    for handle, name in ours.items() if parts.strict else ():
        if handle in source.trained and weights.excludes(handle):
            raise ValueError(
                f"{checkpoint.path!r} lacks {name!r}, which was frozen then and has trained since. "
                "Load it into a new model, or pass load_module_strict=False to keep that training"
            )
    training = [h for h in ours if h.param.requires_grad and parts.optimizer]
    if not final and not all(map(weights.is_settled, training)):
        return
    # A caller who allows parameters that only the model has, lets those start anew.
    expected = [h for h in training if weights.has(h) or weights.is_strict]
    if not expected and not weights.serves_other_stages:
        expected = training
    names = {ours[handle]: weights.arrays.get(handle, ours[handle]) for handle in expected}
    training_state.check_members(checkpoint, names)
