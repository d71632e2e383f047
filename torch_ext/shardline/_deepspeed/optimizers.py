"""Builds the optimizer from `initialize`'s arguments or the config, with DeepSpeed's defaults."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Adam, AdamW, Optimizer

from shardline._config.classes import build, classes_of, find_class
from shardline._config.config import Config
from shardline._deepspeed.compat import muon
from shardline._deepspeed.compat.lion import FusedLion
from shardline._deepspeed.engine_optimizer import EngineOptimizer

OptimizerSource = Optimizer | Callable[..., Optimizer] | None


def make_optimizer(
    given: OptimizerSource, params: Iterable[Any] | None, model: nn.Module, config: Config
) -> Optimizer | None:
    params = list(model.parameters() if params is None else params)
    if given is None and not config["optimizer.type"]:
        return None
    optimizer: object = given(params) if callable(given) else given
    if given is None:
        optimizer = _from_config(params, model, config)
    if isinstance(optimizer, EngineOptimizer):  # An earlier `initialize` has returned it.
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"the optimizer is a {type(optimizer).__name__}, and no torch Optimizer")
    return optimizer


def _from_config(params: list[Any], model: nn.Module, config: Config) -> Any:
    classes: dict[str, Any] = classes_of(torch.optim, Optimizer)
    classes |= {"FusedAdam": Adam, "DeepSpeedCPUAdam": Adam}
    classes |= {"Lion": FusedLion, "Muon": muon.from_config(model)}
    remedy = "pass any other to initialize as `optimizer`"
    kind = find_class("optimizer", config["optimizer.type"], classes, remedy)
    settings = config.section("optimizer.params")
    for idle in ("fp32_optimizer_states", "set_grad_none"):
        settings.pop(idle, None)
    if kind not in (Adam, AdamW):
        return build("optimizer", kind, params, settings, config.auto)

    decoupled = settings.pop("adam_w_mode", True) or kind is AdamW
    if not settings.pop("torch_adam", False):
        settings.setdefault("weight_decay", 0.0)  # DeepSpeed's default. torch's AdamW has 0.01.
    bias_correction = settings.pop("bias_correction", True)
    optimizer = build("optimizer", AdamW if decoupled else Adam, params, settings, config.auto)
    set_bias_correction(optimizer, bias_correction)
    return optimizer


def set_bias_correction(optimizer: Optimizer, value: bool) -> None:
    """A setting of DeepSpeed's Adam, which torch's own `step` knows nothing of."""
    optimizer.defaults["bias_correction"] = value
    for group in optimizer.param_groups:
        group.setdefault("bias_correction", value)
    if not value:
        if any(group["amsgrad"] for group in optimizer.param_groups):
            raise ValueError("the optimizer option 'amsgrad' needs 'bias_correction'")
        optimizer.register_step_pre_hook(_refuse_plain_step)


def _refuse_plain_step(*_: Any) -> None:
    raise RuntimeError("an optimizer without 'bias_correction' steps only through engine.step()")
