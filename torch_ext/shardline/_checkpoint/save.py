"""Saves a checkpoint of a session and of its adapter's state."""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardline import _native
from shardline._checkpoint import optimizer_state, saved_model, training_state
from shardline._checkpoint.all_ranks import AllRanks
from shardline._checkpoint.arguments import directory_of, directory_target, io_options, tag_of
from shardline._checkpoint.model_state import ModelState, transformers_configs
from shardline._checkpoint.open_checkpoint import (
    COMMON,
    DTYPE_NAMES,
    WEIGHT,
    Piece,
    as_array,
    data_place,
    ranges_of,
    rank_key,
)
from shardline._checkpoint.source import CheckpointSource, Stateful
from shardline._checkpoint.whole_model import WholeModel
from shardline._optim import random_state
from shardline._runtime.runtime import Runtime, finish_last_save
from shardline._util import exit_status
from shardline._util.bridge import to_capsule
from shardline._util.checksum import checksum
from shardline._util.freed_memory import Trimmer
from shardline._util.logging import logger
from shardline._util.profiling import in_range

_LABEL = "the start of save_checkpoint"
_NONE = -1  # In place of the checksum of an entry that another pipeline stage has.

_Tensors = dict[str, torch.Tensor]


@in_range("save_checkpoint")
def save(
    source: CheckpointSource,
    scheduler: Any,
    progress: Stateful,
    save_dir: Any,
    tag: Any,
    client_state: Any,
    save_latest: bool,
    exclude_frozen: bool,
) -> None:
    """Collective. `scheduler` is saved if it has a `state_dict`."""
    options, ranks = source.runtime.options, AllRanks(source.runtime, _LABEL)
    source.runtime.native.finish_save()
    with ranks.together():
        directory = directory_of(save_dir, "save_dir")
        name = tag_of(tag)
        if not isinstance(client_state, Mapping | None):
            raise ValueError(f"`client_state` must be a dict, not {type(client_state).__name__}")
        own = {"client_state": dict(client_state or {})}
        if source.snapshots is not None:
            own |= source.snapshots.before_save(
                source, directory, name, bool(client_state), not exclude_frozen
            )
    if ranks.is_first and source.has_gradients:
        logger.warning(
            "a checkpoint holds no gradients, so this one resumes at the start of the accumulation "
            "window. Save right after a step that updates the weights"
        )
    target = directory_target(options, directory, name, bool(save_latest))
    goes_on = write(source, scheduler, progress, target, own, options.async_save, exclude_frozen)
    if options.async_save and not goes_on and ranks.is_first:
        logger.warning(
            "the save was not asynchronous: %s has no room for a copy of each rank's share of "
            "the weights that are not sharded",
            options.name("memory_budget"),
        )


def write(
    source: CheckpointSource,
    scheduler: Any,
    progress: Stateful,
    target: _native.CheckpointTarget,
    fields: Mapping[str, Any],
    in_background: bool,
    exclude_frozen: bool = False,
) -> bool:
    """Collective. `fields` go into this rank's document. Returns whether a thread goes on."""
    native, ranks = source.runtime.native, AllRanks(source.runtime, _LABEL)
    native.finish_save()
    with ranks.together():
        whole = ModelState.of_source(source)
    source.settle_weights()
    model = whole.to_save(source.trained, exclude_frozen)
    of_mesh = WholeModel(ranks, model)
    for_all, differing = _share_out(ranks, model, of_mesh, copy=in_background)
    pieces = optimizer_state.pieces(source.managed, model.handles, source.runtime, in_background)
    common = training_state.describe(source, ranks, scheduler, whole)
    common |= saved_model.describe(ranks, whole, model, source.trained)
    with ranks.together():
        own: dict[str, Any] = {
            **fields,
            "random": random_state.capture(source.runtime.device),
            "model": model.others | differing,
        }
        if repeated := of_mesh.earlier.intersection(model.keys):
            own["repeated"] = sorted(repeated)
        place = ranks.mesh.part * ranks.mesh.data_ranks + data_place(ranks.mesh)
        pieces[rank_key(place)] = Piece.of(as_array(own))
        pieces |= {WEIGHT + n: Piece.of(v, model.regions.get(n)) for n, v in for_all.items()}
        # On every rank, since a value of the user's may be sharded, and reading it a collective.
        encoded = as_array(progress.state_dict() | common | transformers_configs(source.model))
        if ranks.is_first:
            pieces[COMMON] = Piece.of(encoded)
        attachments = [_attachment(key, piece) for key, piece in pieces.items()]

    params = [
        (h.index, key, list(h.region.shape if h.region else h.shape), ranges_of(h.region))
        for key, h in model.handles.items()
    ]
    with source.write_guard.lent():
        goes_on = native.save(
            target, params, attachments, io_options(source.runtime.options), in_background
        )
    if in_background:
        exit_status.also_in_worker(functools.partial(_finish, weakref.ref(source.runtime)))
    return goes_on


def _finish(runtime: Callable[[], Runtime | None]) -> None:
    if (alive := runtime()) is not None:
        finish_last_save(alive.native)


def _attachment(key: str, piece: Piece) -> Any:
    """A SaveRequest::Attachment of zero/save_job.h."""
    raw = to_capsule(piece.raw())
    array = key, DTYPE_NAMES[piece.values.dtype], list(piece.shape)
    return *array, raw, ranges_of(piece.region), piece.piece_elements, piece.place


def _share_out(
    ranks: AllRanks, model: ModelState, whole: WholeModel, copy: bool
) -> tuple[_Tensors, _Tensors]:
    """Collective. The entries that this rank stores for all, and those that it stores for itself.

    The values of the first rank that has an entry, or a region of one, are the model's. Another
    rank keeps only the whole entries in which it differs. An entry that is computed from weights,
    and the same everywhere, goes to the rank that has least so far. With `copy`, the next
    forward pass may change the buffers.
    """
    tensors, rank = whole.tensors(), ranks.rank
    holders = {name: spread.holder(model.regions.get(name)) for name, spread in tensors.items()}
    names = [name for name, spread in tensors.items() if spread.kind == "buffers"]
    with ranks.together():
        sums = [checksum(model.buffers[n].clone()) if n in model.buffers else _NONE for n in names]
    of_all = ranks.exchange(sums, "the comparison of buffers") if sums else []
    for_all, own = {}, {}
    for place, name in enumerate(names):
        if (holder := holders[name]) is None or name not in model.buffers:
            continue
        if holder == rank:
            for_all[name] = model.buffers[name].detach().to("cpu", copy=copy)
        elif name not in model.regions and sums[place] != of_all[holder * len(names) + place]:
            own[name] = model.buffers[name]

    loads, trimmer = [0] * ranks.mesh.size, Trimmer()
    for name in (name for name, spread in tensors.items() if spread.kind == "derived"):
        trimmer.note(tensors[name].array.nbytes)
        with ranks.together():
            value = model.compute(name).cpu() if name in model.derived else None
        total = _NONE if value is None else checksum(value)
        sums = ranks.exchange([total], f"the comparison of {name!r}")
        holder, is_whole = holders[name], None in tensors[name].holders
        if is_whole and len({*sums} - {_NONE}) == 1:
            holder = min((r for r, s in enumerate(sums) if s != _NONE), key=loads.__getitem__)
            loads[holder] += tensors[name].array.nbytes
        if value is not None and holder == rank:
            for_all[name] = value
        elif value is not None and holder is not None and is_whole and total != sums[holder]:
            own[name] = value
    return for_all, own
