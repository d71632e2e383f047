"""Loads a checkpoint. All that can be refused is refused before anything changes."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardline._checkpoint import random_state, torch_state, training_state
from shardline._checkpoint.arguments import directory_of, io_options, tag_of
from shardline._checkpoint.model_state import ModelState
from shardline._checkpoint.open_checkpoint import WEIGHT, OpenCheckpoint
from shardline._checkpoint.source import CheckpointSource, Stateful
from shardline._checkpoint.training_state import Parts
from shardline._util.fail_together import fail_together
from shardline._util.logging import logger

_LABEL = "the start of load_checkpoint"
_MOST_LISTED = 20
_MANIFEST = "manifest.txtpb"  # Also in zero/checkpoint/checkpoint_format.h.


def load(
    source: CheckpointSource,
    scheduler: Any,
    progress: Stateful,
    load_dir: Any,
    tag: Any,
    parts: Parts,
    custom: Callable[..., Any] | None,
) -> tuple[str, dict[str, Any]] | tuple[None, None]:
    """Collective. Returns the checkpoint's path and its client state, if there is one."""
    native = source.runtime.native
    with fail_together(native, _LABEL):
        directory = directory_of(load_dir, "load_dir")
        name = None if tag is None else tag_of(tag)
        source.write_guard.check()
        model = ModelState.of(source.model, source.handles)
    label = f"{_LABEL}, with {parts} and {'a' if custom else 'no'} custom_load_fn"
    reader = native.find_checkpoint(directory, name, io_options(source.runtime.options))
    if reader is None:
        with fail_together(native, _LABEL):
            if source.runtime.rank == 0:
                _report_absence(Path(os.fsdecode(directory)), tag)
        return None, None

    with fail_together(native, label):
        checkpoint = OpenCheckpoint(reader)
        sources = _match(checkpoint, model, parts.strict, lenient=custom is not None)
        training_state.check(source, scheduler, checkpoint, model, parts)
        mine = checkpoint.of_rank(source.runtime.rank)
        own = mine or {
            key: value for key, value in checkpoint.of_rank(0).items() if key != "random"
        }
        rest = {
            key: checkpoint.read(WEIGHT + sources[key]) for key in model.buffers if key in sources
        }
        rest |= {k: v for k, v in own.get("model", {}).items() if k in rest or k in model.others}
        source.hook_new_groups()
        names = {handle: sources[key] for key, handle in model.handles.items() if key in sources}
        trained = {h: name for h, name in names.items() if parts.optimizer and source.trains(h)}
        managed = source.managed if parts.optimizer else None
        restore_optimizer = torch_state.read(managed, checkpoint, trained)

    # With a custom function, only the optimizer's state brings its weights along.
    params = [(h.index, n, h in trained, True) for h, n in (trained if custom else names).items()]
    source.settle_weights(saving=False)
    with source.write_guard.lent_for_writing(update=False):
        native.restore(reader, params, parts.progress)
    source.after_restore()
    try:
        with fail_together(native, _LABEL):
            training_state.restore(source, scheduler, checkpoint.common, parts)
            restore_optimizer()
            if parts.progress:
                progress.load_state_dict(checkpoint.common)
            if custom is None:
                model.load_rest(source.model, rest)
            else:
                weights = {key: checkpoint.read(WEIGHT + key) for key in checkpoint.weights}
                weights |= {key: weights[first] for key, first in checkpoint.ties.items()}
                custom(src=weights | own.get("model", {}), dst=source.model)
            if parts.progress:
                random_state.restore(own.get("random", {}), source.runtime.device)
    except Exception as error:
        error.add_note(f"{checkpoint.path!r} is loaded only in part. Load again before you go on.")
        raise
    return checkpoint.path, own.get("client_state", {})


def _report_absence(directory: Path, tag: Any) -> None:
    if tag is None and (directory / _MANIFEST).exists():
        raise ValueError(
            f"{str(directory)!r} is one checkpoint. Pass its parent, with tag={directory.name!r}"
        )
    missing = "file 'latest'" if tag is None else f"checkpoint {str(tag)!r}"
    tags = sorted(path.parent.name for path in directory.glob(f"[!.]*/{_MANIFEST}"))
    others = f". Its tags include {', '.join(tags[-_MOST_LISTED:])}" if tags else ""
    logger.warning("nothing is loaded: %r has no %s%s", str(directory), missing, others)


def _match(
    checkpoint: OpenCheckpoint, model: ModelState, strict: bool, lenient: bool
) -> dict[str, str]:
    """For each of the model's tensors that the checkpoint has, the name that it is stored under."""
    ties = checkpoint.ties
    theirs = {
        name: checkpoint.weights[ties.get(name, name)].shape
        for name in (*checkpoint.weights, *ties)
    }
    ours = model.shapes()
    sources: dict[str, str] = {}
    for name in ours:
        if theirs.get(name) == ours[name]:
            sources.setdefault(model.ties.get(name, name), ties.get(name, name))

    excluded = set(checkpoint.common.get("excluded", ()))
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
        others = checkpoint.of_rank(0).get("model", {}).keys() | theirs.keys()
        differences += [f"{n} is only in the model" for n in model.others if n not in others]
        differences += [
            f"{name} is tied to {first} only in the model"
            for name, first in model.ties.items()
            if name in theirs and first in theirs and ties.get(name, name) != ties.get(first, first)
        ]
    if differences and not lenient:
        if (more := len(differences) - _MOST_LISTED) > 0:
            differences[_MOST_LISTED:] = [f"and {more} more"]
        raise ValueError("\n  ".join([f"{checkpoint.path!r} is of another model:", *differences]))
    return sources
