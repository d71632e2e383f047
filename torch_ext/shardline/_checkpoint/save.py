"""Saves a checkpoint of a session and of its adapter's state."""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardline._checkpoint import optimizer_state, saved_model, training_state
from shardline._checkpoint.arguments import directory_of, io_options, tag_of
from shardline._checkpoint.model_state import ModelState, transformers_configs
from shardline._checkpoint.open_checkpoint import COMMON, DTYPE_NAMES, WEIGHT, as_array, rank_key
from shardline._checkpoint.source import CheckpointSource, Stateful
from shardline._optim import random_state
from shardline._runtime.runtime import Runtime, finish_last_save
from shardline._util import exit_status
from shardline._util.bridge import to_capsule
from shardline._util.checksum import checksum
from shardline._util.fail_together import fail_together
from shardline._util.freed_memory import Trimmer
from shardline._util.logging import logger
from shardline._util.profiling import in_range

_LABEL = "the start of save_checkpoint"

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
    options, rank = source.runtime.options, source.runtime.rank
    in_background = options.async_save
    native, first = source.runtime.native, rank == 0
    native.finish_save()
    with fail_together(native, _LABEL):
        directory = directory_of(save_dir, "save_dir")
        name = tag_of(tag)
        if not isinstance(client_state, Mapping | None):
            raise ValueError(f"`client_state` must be a dict, not {type(client_state).__name__}")
    with fail_together(native, _LABEL):
        whole = ModelState.of_source(source)
    source.settle_weights()
    model = whole.to_save(source.trained, exclude_frozen)
    for_all, differing = _share_out(source, model)
    arrays = optimizer_state.arrays(source.managed, model.handles, source.runtime)
    with fail_together(native, _LABEL):
        own = {
            "client_state": dict(client_state or {}),
            "random": random_state.capture(source.runtime.device),
            "model": model.others | differing,
        }
        arrays[rank_key(rank)] = as_array(own)
        arrays |= {WEIGHT + key: value for key, value in for_all.items()}
        # On every rank, since a value of the user's may be sharded, and reading it a collective.
        common = progress.state_dict() | training_state.describe(source, scheduler, whole)
        common |= saved_model.describe(whole, model, source.trained)
        encoded = as_array(common | transformers_configs(source.model))
        if first:
            arrays[COMMON] = encoded
        attachments = [
            (key, DTYPE_NAMES[value.dtype], list(value.shape), _raw(value), (), 0, 0)
            for key, value in arrays.items()
        ]
    if first and source.has_gradients:
        logger.warning(
            "a checkpoint holds no gradients, so this one resumes at the start of the accumulation "
            "window. Save right after a step that updates the weights"
        )

    params = [(handle.index, key, list(handle.shape), ()) for key, handle in model.handles.items()]
    target = (directory, name, bool(save_latest))
    with source.write_guard.lent():
        goes_on = native.save(target, params, attachments, io_options(options), in_background)
    if in_background:
        exit_status.also_in_worker(functools.partial(_finish, weakref.ref(source.runtime)))
    if in_background and not goes_on and first:
        logger.warning(
            "the save was not asynchronous: %s has no room for a copy of each rank's share of "
            "the weights that are not sharded",
            options.name("memory_budget"),
        )


def _finish(runtime: Callable[[], Runtime | None]) -> None:
    if (alive := runtime()) is not None:
        finish_last_save(alive.native)


def _raw(tensor: torch.Tensor) -> Any:
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous().view(-1)
    return to_capsule(flat.as_strided(flat.shape, (1,)).view(torch.uint8))


def _share_out(source: CheckpointSource, model: ModelState) -> tuple[_Tensors, _Tensors]:
    """Collective. The entries that this rank stores for all, and those that it stores for itself.

    Rank 0's values are the model's, and another rank keeps only those in which it differs. An entry
    that is computed from weights, and the same everywhere, goes to the rank that has least so far.
    """
    native, rank, ranks = source.runtime.native, source.runtime.rank, source.runtime.ranks
    with fail_together(native, _LABEL):
        sums = [checksum(value.clone()) for value in model.buffers.values()]
    sums_of_first = native.exchange(sums, "the comparison of buffers") if sums else []
    pairs = zip(model.buffers.items(), sums, sums_of_first, strict=False)
    own = {name: value for (name, value), ours, theirs in pairs if ours != theirs}
    copy = source.runtime.options.async_save  # The next forward pass may change them.
    for_all = {n: v.detach().to("cpu", copy=copy) for n, v in model.buffers.items() if rank == 0}
    loads, trimmer = [0] * ranks, Trimmer()
    for name, recipe in model.derived.items():
        trimmer.note(recipe.like.nbytes)
        with fail_together(native, _LABEL):
            value = recipe.run().cpu()
        sums = native.exchange([checksum(value)], f"the comparison of {name!r}")
        holder = loads.index(min(loads)) if len(set(sums)) == 1 else 0
        loads[holder] += value.nbytes
        if rank == holder:
            for_all[name] = value
        elif sums[rank] != sums[0]:
            own[name] = value
    return for_all, own
