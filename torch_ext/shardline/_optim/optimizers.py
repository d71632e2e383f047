"""Finds out how an optimizer can run. The engine's fused update takes the place of some."""

from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Optimizer

from shardline._native import Algorithm, Hyperparameters, State

# What an optimizer must see to give its own numbers, by the class that defines its `step`.
_NEEDS = {
    **dict.fromkeys(("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD"), "elements"),
    **dict.fromkeys(("NAdam", "RAdam", "RMSprop", "Rprop", "SGD"), "elements"),
    **dict.fromkeys(("Adafactor", "Muon"), "tensors"),
}
_IMPOSSIBLE = {"LBFGS": "evaluates the model itself", "SparseAdam": "needs sparse gradients"}


def _check(optimizer: Optimizer) -> None:
    """Raises ValueError for one that the engine cannot take over."""
    if why := _IMPOSSIBLE.get(_stepper(optimizer)):
        raise ValueError(f"the optimizer {type(optimizer).__name__} {why}, which is not supported")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError("the optimizer option 'differentiable' is not supported")
    # Some keep marks there from the start, and SGD counts no steps.
    if any(
        state.get("step", "momentum_buffer" in state) != 0 for state in optimizer.state.values()
    ):
        raise ValueError(
            "the optimizer has state, which the engine cannot take over. Pass a new one, and "
            "restore its state with engine.load_checkpoint or utils.safe_set_full_optimizer_state"
        )


def _stepper(optimizer: Optimizer) -> str:
    """The name of torch's or transformers' class whose `step` it has, or nothing."""
    kinds = type(optimizer).__mro__
    step = _unwrapped(type(optimizer).step)
    origin = [k for k in kinds if "step" in vars(k) and _unwrapped(vars(k)["step"]) is step][-1]
    known = origin.__module__.startswith(("torch.optim", "transformers."))
    return origin.__name__ if known else ""


def _unwrapped(function: Any) -> Any:
    """torch gives every subclass a wrapper of its parent's `step`."""
    return _unwrapped(function.__wrapped__) if hasattr(function, "__wrapped__") else function


def is_fused(optimizer: Optimizer) -> bool:
    amsgrad = any(group.get("amsgrad") for group in optimizer.param_groups)
    return _stepper(optimizer) in ("Adam", "AdamW", "SGD") and not amsgrad


def known_needs(optimizer: Optimizer) -> str | None:
    """`elements` or `tensors`."""
    return _NEEDS.get(_stepper(optimizer))


def hyperparameters(optimizer: Optimizer, group: dict[str, Any]) -> Hyperparameters:
    """For an optimizer that is fused."""
    for option in ("amsgrad", "differentiable"):
        if group.get(option):
            raise ValueError(f"the optimizer option {option!r} cannot be turned on in mid-run")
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
    """The names under which `optimizer` would keep the state that the engine holds for it."""
    if not is_fused(optimizer):
        return {}
    if isinstance(optimizer, SGD):
        return {"momentum_buffer": State.FIRST_MOMENT}
    return {"exp_avg": State.FIRST_MOMENT, "exp_avg_sq": State.SECOND_MOMENT}


def count_moments(optimizer: Optimizer | None) -> int:
    """The most arrays of state that the engine keeps for a parameter, as it is set now."""
    if optimizer is None or not is_fused(optimizer):
        return 0
    if isinstance(optimizer, SGD):
        return int(any(group["momentum"] for group in optimizer.param_groups))
    return 2


def describe(optimizer: Optimizer | None, model: nn.Module) -> dict[str, str]:
    """Checks the optimizer, and returns what must be the same on all ranks."""
    facts = {"the optimizer": type(optimizer).__name__}
    if optimizer is None:
        return facts
    _check(optimizer)
    names = {id(param): name for name, param in model.named_parameters()}
    for number, group in enumerate(optimizer.param_groups):
        for key in optimizer.defaults:
            if not callable(group[key]):  # Its text would have an address.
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
