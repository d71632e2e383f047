"""Reads torch optimizers as settings for the engine's fused update. They never step themselves."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from shardline._config import Config
from shardline._native import Algorithm, Hyperparameters, State

OptimizerSource = Optimizer | Callable[..., Optimizer] | None

_ADAM_ONLY = {"betas", "eps", "bias_correction", "adam_w_mode", "torch_adam"}
_SGD_ONLY = {"momentum", "dampening", "nesterov"}


def make_optimizer(
    given: OptimizerSource, params: Iterable[Any] | None, model: nn.Module, config: Config
) -> Optimizer | None:
    params = list(model.parameters() if params is None else params)
    if given is None:
        return _from_config(params, config) if config["optimizer.type"] else None
    optimizer = given(params) if callable(given) else given
    if type(optimizer) not in (Adam, AdamW, SGD):
        raise ValueError(
            f"the optimizer is a {type(optimizer).__name__}; "
            "this release supports torch.optim's Adam, AdamW and SGD"
        )
    if any(optimizer.state.values()):
        raise ValueError(
            "the optimizer has state, which the engine cannot take over. Pass a new one, and "
            "restore its state with engine.load_checkpoint or utils.safe_set_full_optimizer_state"
        )
    return optimizer


def _from_config(params: list[Any], config: Config) -> Optimizer:
    kind = config["optimizer.type"]
    settings = config.section("optimizer.params")
    if foreign := sorted(settings.keys() & (_ADAM_ONLY if kind == "sgd" else _SGD_ONLY)):
        raise ValueError(f"config key 'optimizer.params.{foreign[0]}' is not a setting of {kind}")
    if kind == "sgd":
        return SGD(params, **settings)

    decoupled = settings.pop("adam_w_mode", True) or kind == "adamw"
    if not settings.pop("torch_adam", False):
        settings.setdefault("weight_decay", 0.0)  # DeepSpeed's default. torch's AdamW has 0.01.
    bias_correction = settings.pop("bias_correction", True)
    optimizer = (AdamW if decoupled else Adam)(params, **settings)
    optimizer.defaults["bias_correction"] = bias_correction
    for group in optimizer.param_groups:
        group.setdefault("bias_correction", bias_correction)
    return optimizer


def hyperparameters(optimizer: Optimizer, group: dict[str, Any]) -> Hyperparameters:
    for option in ("amsgrad", "differentiable"):
        if group.get(option):
            raise ValueError(f"the optimizer option {option!r} is not supported")
    hyper = Hyperparameters()
    hyper.learning_rate = float(group["lr"])
    hyper.weight_decay = float(group["weight_decay"])
    hyper.maximize = bool(group["maximize"])
    if isinstance(optimizer, SGD):
        hyper.algorithm = Algorithm.SGD
        hyper.momentum = float(group["momentum"])
        hyper.dampening = float(group["dampening"])
        hyper.nesterov = bool(group["nesterov"])
    else:
        hyper.algorithm = Algorithm.ADAMW if group["decoupled_weight_decay"] else Algorithm.ADAM
        hyper.beta1, hyper.beta2 = map(float, group["betas"])
        hyper.epsilon = float(group["eps"])
        hyper.bias_correction = bool(group.get("bias_correction", True))
    return hyper


def state_keys(optimizer: Optimizer) -> dict[str, State]:
    """The names under which `optimizer` would keep its per-element state."""
    if isinstance(optimizer, SGD):
        return {"momentum_buffer": State.FIRST_MOMENT}
    return {"exp_avg": State.FIRST_MOMENT, "exp_avg_sq": State.SECOND_MOMENT}


def count_moments(optimizer: Optimizer | None) -> int:
    """The most arrays of state that it keeps for a parameter, as it is set now."""
    if isinstance(optimizer, SGD):
        return int(any(group["momentum"] for group in optimizer.param_groups))
    return 0 if optimizer is None else 2


def describe(optimizer: Optimizer | None, model: nn.Module) -> dict[str, str]:
    """Checks the optimizer, and returns what must be the same on all ranks."""
    facts = {"the optimizer": type(optimizer).__name__}
    if optimizer is None:
        return facts
    names = {id(param): name for name, param in model.named_parameters()}
    for number, group in enumerate(optimizer.param_groups):
        hyperparameters(optimizer, group)
        for key in optimizer.defaults:
            facts[f"{key!r} of parameter group {number}"] = str(group[key])
        for param in group["params"]:
            if id(param) not in names:
                raise foreign_parameter(param)
            if (fact := f"the group of parameter {names[id(param)]!r}") in facts:
                raise ValueError(f"parameter {names[id(param)]!r} is in the optimizer twice")
            facts[fact] = str(number)
    return facts


def foreign_parameter(param: torch.Tensor) -> ValueError:
    return ValueError(
        f"the optimizer holds a tensor of shape {list(param.shape)} that is not a parameter of "
        "the model given to initialize"
    )
