"""`engine.save_checkpoint`."""

import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from shardline._checkpoint import document, random_state
from shardline._checkpoint.model_state import ModelState, transformers_config
from shardline._checkpoint.stored import COMMON, DTYPE_NAMES, WEIGHT, rank_key
from shardline._checkpoint.together import directory_of, io_options, together
from shardline._logging import logger
from shardline._optimizers import state_keys

if TYPE_CHECKING:
    from shardline._engine import DeepSpeedEngine

_LABEL = "the start of save_checkpoint"

_Attachment = tuple[str, str, list[int], bytes]


def save(
    engine: "DeepSpeedEngine",
    save_dir: Any,
    tag: Any,
    client_state: Any,
    save_latest: bool,
    exclude_frozen: bool,
    in_background: bool,
) -> None:
    """Collective."""
    trainer = engine._trainer
    native, first = trainer.runtime.native, engine.global_rank == 0
    native.finish_save()
    with together(native, _LABEL):
        directory = directory_of(save_dir, "save_dir")
        name = str(f"global_step{engine.global_steps}" if tag is None else tag).encode()
        if not isinstance(client_state, Mapping | None):
            raise ValueError(f"`client_state` must be a dict, not {type(client_state).__name__}")
        trainer.watch.check()
        whole = ModelState.of(engine.module, trainer.slots)
        model = whole.without_frozen() if exclude_frozen else whole
        buffers = {key: document.bytes_of(value.clone()) for key, value in model.buffers.items()}
    trainer.settle_weights()

    # Rank 0's buffers are the model's. Another rank stores only those in which it differs.
    sums = [zlib.crc32(data) for data in buffers.values()]
    sums_of_first = native.exchange(sums, "the comparison of buffers") if sums else []
    differing = [key for key, a, b in zip(buffers, sums, sums_of_first, strict=False) if a != b]
    with together(native, _LABEL):
        own = {
            "client_state": dict(client_state or {}),
            "random": random_state.capture(engine.device),
            "model": model.others | {key: model.buffers[key] for key in differing},
        }
        attachments = [_attach(rank_key(engine.global_rank), own)]
        if first:
            attachments.append(_attach(COMMON, _common(engine, whole, model)))
            attachments += [
                (WEIGHT + key, DTYPE_NAMES[value.dtype], list(value.shape), buffers[key])
                for key, value in model.buffers.items()
            ]
    if first and trainer.has_gradients:
        logger.warning(
            "a checkpoint holds no gradients, so this one resumes at the start of the accumulation "
            "window. Save after a step for which is_gradient_accumulation_boundary() was true"
        )

    params = [(slot.index, key, list(slot.shape)) for key, slot in model.slots.items()]
    target = (directory, name, bool(save_latest))
    goes_on = native.save(target, params, attachments, io_options(engine._config), in_background)
    if in_background and not goes_on and first:
        logger.warning(
            "the save was not asynchronous: shardline.memory_budget has no room for a copy of "
            "this rank's share of the weights that are not sharded"
        )


def _attach(key: str, value: dict[str, Any]) -> _Attachment:
    data = document.dumps(value)
    return key, DTYPE_NAMES[torch.uint8], [len(data)], data


def _common(engine: "DeepSpeedEngine", whole: ModelState, saved: ModelState) -> dict[str, Any]:
    window = engine.gradient_accumulation_steps()
    common = {
        "world_size": engine.world_size,
        "stage": engine.zero_optimization_stage(),
        "global_steps": engine.global_steps,
        "global_samples": engine.global_samples,
        "skipped_steps": engine.skipped_steps,
        "micro_steps": engine.micro_steps - engine.micro_steps % window,
        "accumulation_steps": window,
        "ties": saved.ties,
        "excluded": sorted(whole.shapes().keys() - saved.shapes().keys()),
        "transformers_config": transformers_config(engine.module),
    }
    if (optimizer := engine._trainer.optimizer) is not None:
        common["optimizer"] = {
            "state": list(state_keys(optimizer)),
            "groups": [
                {key: value for key, value in group.items() if key not in ("params", "param_names")}
                for group in optimizer.param_groups
            ],
        }
    if hasattr(scheduler := engine.lr_scheduler, "state_dict"):
        common["scheduler"] = {"type": type(scheduler).__name__, "state": scheduler.state_dict()}
    return common
