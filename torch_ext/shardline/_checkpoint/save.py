"""Saves a checkpoint of a session and of its adapter's state."""

import functools
import weakref
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from shardline._checkpoint import document, random_state, torch_state, training_state
from shardline._checkpoint.arguments import directory_of, io_options, tag_of
from shardline._checkpoint.model_state import ModelState, generation_config, transformers_config
from shardline._checkpoint.open_checkpoint import COMMON, DTYPE_NAMES, WEIGHT, as_array, rank_key
from shardline._checkpoint.source import CheckpointSource, Stateful
from shardline._runtime.runtime import Runtime, finish_last_save
from shardline._util import exit_status
from shardline._util.bridge import to_capsule
from shardline._util.fail_together import fail_together
from shardline._util.logging import logger

_LABEL = "the start of save_checkpoint"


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
        source.write_guard.check()
        whole = ModelState.of(source.model, source.handles)
        model = whole.without_frozen() if exclude_frozen else whole
        sums = [zlib.crc32(document.bytes_of(value.clone())) for value in model.buffers.values()]
    source.settle_weights()
    arrays = torch_state.arrays(source.managed, model.handles, source.runtime)

    # Rank 0's buffers are the model's. Another rank stores only those in which it differs.
    sums_of_first = native.exchange(sums, "the comparison of buffers") if sums else []
    differing = [k for k, a, b in zip(model.buffers, sums, sums_of_first, strict=False) if a != b]
    with fail_together(native, _LABEL):
        own = {
            "client_state": dict(client_state or {}),
            "random": random_state.capture(source.runtime.device),
            "model": model.others | {key: model.buffers[key] for key in differing},
        }
        arrays[rank_key(rank)] = as_array(own)
        if first:
            common = progress.state_dict() | training_state.describe(source, scheduler, whole)
            arrays[COMMON] = as_array(common | _describe_model(source.model, whole, model))
            for key, value in model.buffers.items():  # The next forward pass may change them.
                arrays[WEIGHT + key] = value.detach().to("cpu", copy=in_background)
        attachments = [
            (key, DTYPE_NAMES[value.dtype], list(value.shape), _raw(value))
            for key, value in arrays.items()
        ]
    if first and source.has_gradients:
        logger.warning(
            "a checkpoint holds no gradients, so this one resumes at the start of the accumulation "
            "window. Save after a step for which is_gradient_accumulation_boundary() was true"
        )

    params = [(handle.index, key, list(handle.shape)) for key, handle in model.handles.items()]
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


def _describe_model(model: nn.Module, whole: ModelState, saved: ModelState) -> dict[str, Any]:
    return {
        "ties": saved.ties,
        "frozen": [
            name for name, handle in saved.handles.items() if not handle.param.requires_grad
        ],
        "excluded": sorted(whole.shapes().keys() - saved.shapes().keys()),
        "transformers_config": transformers_config(model),
        "generation_config": generation_config(model),
    }
