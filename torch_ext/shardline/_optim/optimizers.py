"""Finds out how an optimizer can run. The engine's fused update takes the place of some."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from shardline._native import Algorithm, Hyperparameters, State
from shardline._optim.holdings import Holdings, with_wrapped
from shardline._optim.refusals import reason_to_refuse
from shardline._optim.step_call import is_torchs, without_torchs_wrappers
from shardline._options import Options

# What an optimizer must see to give its own numbers, by the class that defines its `step`.
_NEEDS = {
    **dict.fromkeys(("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD"), "elements"),
    **dict.fromkeys(("NAdam", "RAdam", "RMSprop", "Rprop", "SGD"), "elements"),
    **dict.fromkeys(("Adafactor", "Muon"), "tensors"),
}
_DECLARED: dict[object, str] = {}  # The same, by the function.
_Step = TypeVar("_Step")
_KNOWN_MODULES = ("torch.optim.", "transformers.", "shardline._optim.")


def _adam(optimizer: Any, group: dict[str, Any]) -> dict[str, Any]:
    corrects = group.get("bias_correction", optimizer.defaults.get("bias_correction", True))
    return _betas(group) | {
        "algorithm": Algorithm.ADAMW if group["decoupled_weight_decay"] else Algorithm.ADAM,
        "maximize": bool(group["maximize"]),
        "epsilon": float(group["eps"]),
        "bias_correction": bool(corrects),
    }


def _sgd(_: Any, group: dict[str, Any]) -> dict[str, Any]:
    return {
        "algorithm": Algorithm.SGD,
        "maximize": bool(group["maximize"]),
        "momentum": float(group["momentum"]),
        "dampening": float(group["dampening"]),
        "nesterov": bool(group["nesterov"]),
    }


def _lion(optimizer: Any, group: dict[str, Any]) -> dict[str, Any]:
    return _betas(group) | {"algorithm": Algorithm.LION, "zero_sign": optimizer.zero_sign}


def _betas(group: dict[str, Any]) -> dict[str, Any]:
    beta1, beta2 = map(float, group["betas"])
    return {"beta1": beta1, "beta2": beta2}


@dataclasses.dataclass(frozen=True)
class _FusedRule:
    """How the engine takes the place of an optimizer's `step`, and keeps its state."""

    # A group's Hyperparameters, besides the rate and the decay.
    settings: Callable[[Any, dict[str, Any]], dict[str, Any]]
    moments: tuple[str, ...]  # The optimizer's names for the first and the second.
    moments_need: str = ""  # The setting without which a group has no moments.


# By the package and the class that define `step`.
_FUSED = {
    ("torch", "Adam"): _FusedRule(_adam, ("exp_avg", "exp_avg_sq")),
    ("torch", "SGD"): _FusedRule(_sgd, ("momentum_buffer",), moments_need="momentum"),
    ("shardline", "Lion"): _FusedRule(_lion, ("exp_avg",)),
}


def _check(optimizer: Optimizer, holdings: Holdings) -> None:
    """Raises ValueError for one that the engine cannot take over."""
    for member in with_wrapped(optimizer):
        if why := reason_to_refuse(member):
            raise ValueError(f"the optimizer {type(member).__name__} {why}, which is not supported")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError("the optimizer option 'differentiable' is not supported")
    if name := holdings.aliased_parameter():
        raise ValueError(
            f"the optimizer {type(optimizer).__name__} keeps a view of the memory of {name!r}, "
            "which the engine replaces. That is not supported"
        )


def stepper(optimizer: Optimizer) -> tuple[str, str]:
    """The known package and its class whose `step` it has, or two empty names."""
    step = without_torchs_wrappers(type(optimizer).step)
    collect = getattr(type(optimizer), "_init_group", None)  # torch's steps begin with it.
    if collect is not None and not is_torchs(collect):
        return "", ""
    # A wrapper that the user has put on the class may have taken the wrapped function's names.
    known = step.__globals__["__name__"] if hasattr(step, "__globals__") else ""
    if not known.startswith(_KNOWN_MODULES):
        return "", ""
    return known.partition(".")[0], step.__qualname__.partition(".")[0]


def _fused_rule(optimizer: Optimizer) -> _FusedRule | None:
    amsgrad = any(group.get("amsgrad") for group in optimizer.param_groups)
    return None if amsgrad else _FUSED.get(stepper(optimizer))


def is_fused(optimizer: Optimizer) -> bool:
    """Whether the engine updates each element by itself, and keeps the state."""
    return _fused_rule(optimizer) is not None


def known_needs(optimizer: Optimizer) -> str | None:
    """`elements` or `tensors`."""
    step = without_torchs_wrappers(type(optimizer).step)
    return _DECLARED.get(step) or _NEEDS.get(stepper(optimizer)[1])


def check_needs(optimizer: Optimizer | None, options: Options) -> None:
    """Refuses a setting weaker than what it, or a class that it extends, is known to need."""
    for kind in type(optimizer).__mro__ if options.optimizer_needs == "elements" else ():
        is_known = f"{kind.__module__}.".startswith(_KNOWN_MODULES)
        step, known = vars(kind).get("step"), _NEEDS.get(kind.__name__) if is_known else None
        if step and _DECLARED.get(without_torchs_wrappers(step), known) == "tensors":
            raise ValueError(
                f'{options.name("optimizer_needs")} is "elements", but {kind.__name__} needs whole '
                'tensors. Remove the key, or set it to "tensors"'
            )


def needs(what: Literal["elements", "tensors"]) -> Callable[[_Step], _Step]:
    """For the `step` of one of Shardline's own optimizers: says what `known_needs` is to answer."""

    def declare(step: _Step) -> _Step:
        _DECLARED[step] = what
        return step

    return declare


def hyperparameters_of(optimizer: Optimizer) -> Callable[[dict[str, Any]], Hyperparameters]:
    """Reads the groups of an optimizer that is fused, also once its `step` has been wrapped."""
    return functools.partial(_hyperparameters, optimizer, _FUSED[stepper(optimizer)])


def _hyperparameters(
    optimizer: Optimizer, rule: _FusedRule, group: dict[str, Any]
) -> Hyperparameters:
    for option in ("amsgrad", "differentiable"):
        if group.get(option):
            raise ValueError(f"the optimizer option {option!r} cannot be turned on in mid-run")
    hyper = Hyperparameters()
    hyper.learning_rate = float(group["lr"])
    hyper.weight_decay = float(group["weight_decay"])
    for name, value in rule.settings(optimizer, group).items():
        setattr(hyper, name, value)
    return hyper


def state_keys(optimizer: Optimizer) -> dict[str, State]:
    """The names under which `optimizer` would keep the state that the engine holds for it."""
    names = rule.moments if (rule := _fused_rule(optimizer)) else ()
    return dict(zip(names, (State.FIRST_MOMENT, State.SECOND_MOMENT), strict=False))


def count_moments(optimizer: Optimizer | None) -> int:
    """The most arrays of state that the engine keeps for a parameter, as it is set now."""
    if optimizer is None or (rule := _fused_rule(optimizer)) is None:
        return 0
    setting, groups = rule.moments_need, optimizer.param_groups
    return len(rule.moments) * (not setting or any(group[setting] for group in groups))


def describe(optimizer: Optimizer | None, model: nn.Module) -> dict[str, str]:
    """Checks the optimizer, and returns what must be the same on all ranks."""
    facts = {"the optimizer": type(optimizer).__name__}
    if optimizer is None:
        return facts
    if not hasattr(optimizer, "param_groups"):
        raise ValueError(f"the optimizer {type(optimizer).__name__} has no `param_groups`")
    holdings = Holdings(optimizer, model)
    _check(optimizer, holdings)
    facts["the tensors that the optimizer has"] = holdings.summary()
    names = {id(param): name for name, param in model.named_parameters()}
    for number, group in enumerate(optimizer.param_groups):
        for key in optimizer.defaults:
            if " at 0x" not in (text := str(group.get(key))):  # As a function's has.
                facts[f"{key!r} of parameter group {number}"] = text
        for param in group["params"]:
            if id(param) not in names:
                raise foreign_parameter(param)
            if (fact := f"the group of parameter {names[id(param)]!r}") in facts:
                raise ValueError(f"parameter {names[id(param)]!r} is in the optimizer twice")
            facts[fact] = str(number)
    return facts


def numeric_settings(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """Those of a parameter group, as values whose text is the same on all ranks."""
    values = {key: group[key] for key in sorted(optimizer.defaults) if key in group}
    plain = {k: v.tolist() if torch.is_tensor(v) else v for k, v in values.items()}
    return {k: v for k, v in plain.items() if isinstance(v, int | float | tuple | list)}


def takes_elements(optimizer: Optimizer, options: Options) -> bool:
    """Whether it gives its own numbers on any part of a parameter, and keeps its state itself."""
    if is_fused(optimizer):
        return True
    is_simple = len(with_wrapped(optimizer)) == 1 and "state" in vars(optimizer)
    return is_simple and (options.optimizer_needs or known_needs(optimizer)) == "elements"


def needs_whole_error(optimizer: Optimizer, name: str, options: Options) -> ValueError:
    return ValueError(
        f"the optimizer {type(optimizer).__name__} may need whole tensors, but parameter {name!r} "
        "is spread over a mesh. If it updates each element by itself and wraps no other, set "
        f'{options.name("optimizer_needs")} to "elements"'
    )


def foreign_parameter(param: torch.Tensor) -> ValueError:
    return ValueError(
        f"the optimizer holds a tensor of shape {list(param.shape)} that is not a parameter of "
        "the model given to initialize or shard. Make the optimizer after any change to the "
        "model's parameters, such as parallelize_module"
    )
