"""Gives transformers' own Trainer, and any subclass, the mixin when it has a DeepSpeed config."""

import functools
import importlib
from types import ModuleType
from typing import Any

from shardline._util.logging import logger

TESTED = "transformers 5.27"
# The mixin overrides these private methods of the Trainer.
OVERRIDDEN = (
    "_get_output_dir",
    "_inner_training_loop",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_move_model_to_device",
    "_push_from_checkpoint",
    "_save_checkpoint",
)
# It overrides this one too, which older releases lack and do not need.
OVERRIDDEN_IF_PRESENT = ("_has_mixed_mesh_grads",)
_CALLED = ("_load_from_checkpoint", "_save", "create_accelerator_and_postprocess")
# It replaces these functions of the Trainer's module for the length of `train`.
_REPLACED = ("deepspeed_init", "deepspeed_load_checkpoint")


def incompatibility(module: ModuleType) -> str | None:
    """Why the mixin does not fit `transformers.trainer`."""
    missing = [f"Trainer.{n}" for n in (*OVERRIDDEN, *_CALLED) if not hasattr(module.Trainer, n)]
    missing += [f"trainer.{name}" for name in _REPLACED if not hasattr(module, name)]
    if not missing:
        return None
    version = importlib.import_module("transformers").__version__
    return f"transformers {version} has no {', '.join(missing)}. Shardline is tested with {TESTED}"


def take_over(module: ModuleType) -> None:
    """It may be called again. A Trainer without a DeepSpeed plugin stays as it is."""
    if problem := incompatibility(module):
        logger.warning("%s. The Trainer will drive Shardline just as it drives DeepSpeed", problem)
        return
    if hasattr(stock := module.Trainer.create_accelerator_and_postprocess, "adds_mixin"):
        return

    @functools.wraps(stock)
    def create(trainer: Any) -> None:
        if "_shardline" in vars(trainer) or not getattr(trainer.args, "deepspeed_plugin", None):
            stock(trainer)
            return
        ours = importlib.import_module("shardline.hf").Trainer
        trainer.__class__ = _with_base(trainer.__class__, ours)
        ours.create_accelerator_and_postprocess(trainer)

    create.adds_mixin = True  # type: ignore[attr-defined]
    module.Trainer.create_accelerator_and_postprocess = create


def keep_weights_under_autocast(integration: ModuleType) -> None:
    """transformers would fill in 16-bit weights even with `torch_autocast`, and load them so."""
    kind = integration.HfTrainerDeepSpeedConfig
    stock = kind.trainer_config_process

    @functools.wraps(stock)
    def process(config: Any, *args: Any, **kwargs: Any) -> None:
        autocast = config.is_true("torch_autocast.enabled")
        names = [name for name in ("bf16", "fp16") if config.is_auto(f"{name}.enabled")]
        sections = {name: config.config.pop(name) for name in names if autocast}
        stock(config, *args, **kwargs)
        config.config |= {name: section | {"enabled": False} for name, section in sections.items()}

    kind.trainer_config_process = process


@functools.cache
def _with_base(kind: type, ours: type) -> type:
    """The class as if it had been derived from ours: its own methods still come first."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (ours,) if issubclass(ours, kind) else (kind, ours), names)
