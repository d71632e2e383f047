"""Saves and loads a model that `shard` has returned, with its optimizer. Every rank calls these."""

import os
from collections.abc import Mapping
from typing import Any

from torch import nn

from shardline._checkpoint import export, load, save
from shardline._checkpoint.training_state import Parts
from shardline._plain.loop import Loop, find_loop
from shardline._util import interrupts
from shardline._util.paths import local_path


def loop_of(model: nn.Module) -> Loop:
    if (loop := find_loop(model)) is None:
        raise ValueError(
            f"`model` must be a model that shard() has returned, and this {type(model).__name__} "
            "is none. An engine has methods of its own for checkpoints"
        )
    return loop


def save_checkpoint(
    model: nn.Module,
    save_dir: str | os.PathLike[str],
    tag: object = None,
    client_state: Mapping[str, Any] | None = None,
    *,
    scheduler: Any = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Saves the weights, the optimizer and `scheduler` under `save_dir/tag`, whole or not at all.

    Each rank writes its own shards. The default tag has the number of the optimizer's steps.
    """
    loop = loop_of(model)
    tag = f"global_step{loop.steps}" if tag is None else tag
    arguments = (save_dir, tag, client_state, save_latest, exclude_frozen_parameters)
    with interrupts.saving():
        save.save(loop.session, scheduler, loop, *arguments)


@interrupts.atomic
def load_checkpoint(
    model: nn.Module,
    load_dir: str | os.PathLike[str],
    tag: object = None,
    *,
    scheduler: Any = None,
    load_module_strict: bool = True,
    load_optimizer_states: bool = True,
    load_lr_scheduler_states: bool = True,
    load_module_only: bool = False,
) -> tuple[str, dict[str, Any]] | tuple[None, None]:
    """Loads `tag`, or the latest checkpoint, of any world size, stage and tier.

    Returns its directory and its `client_state`, or (None, None) with no `tag` and no checkpoint.
    """
    loop = loop_of(model)
    parts = Parts.of(
        load_module_strict, load_optimizer_states, load_lr_scheduler_states, load_module_only
    )
    return load.load(loop.session, scheduler, loop, load_dir, tag, parts, None)


@interrupts.patient
def save_weights(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes the `state_dict` to one file, while no rank holds more than one whole weight.

    The file is for `torch.load`, unless its name ends in `.safetensors`.
    """
    file = local_path(path, "`path`")
    export.export_live(loop_of(model).session, file.parent, file.name, False)
