"""Finds the model and the optimizer in a distributed checkpoint, which may hold any nested dict."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from shardline._checkpoint import document
from shardline._checkpoint.conversion import NOT_SETTINGS
from shardline._checkpoint.dcp_files import KeyPath, Value
from shardline._checkpoint.model_state import plain_name

Values = dict[KeyPath, Value]

NO_OPTIMIZER = "none"
_WITHOUT = f"To import the weights alone, pass --optimizer-key {NO_OPTIMIZER}"
_GROUPS, _STATE = "param_groups", "state"
_USUAL_MODEL_KEYS = ("model", "state_dict", "module")
# The settings that tell each of torch's optimizers from those after it. Adam has `amsgrad`.
_KINDS = {
    "SGD": {"dampening", "nesterov"},
    "RMSprop": {"alpha", "centered"},
    "Adagrad": {"lr_decay", "initial_accumulator_value"},
    "Adadelta": {"rho", "differentiable"},
    "ASGD": {"lambd", "t0"},
    "Rprop": {"etas", "step_sizes"},
    "Muon": {"ns_coefficients", "adjust_lr_fn"},
    "Adafactor": {"beta2_decay", "d"},
    "NAdam": {"betas", "differentiable", "momentum_decay"},
    "RAdam": {"betas", "differentiable", "decoupled_weight_decay"},
    "Adamax": {"betas", "differentiable"},
}


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def under(values: Values, prefix: KeyPath) -> Values:
    return {path[len(prefix) :]: v for path, v in values.items() if path[: len(prefix)] == prefix}


def read_nested(values: Values) -> Any:
    """The dicts and lists of which these are the leaves."""
    if () in values:
        return values[()].read()
    children: dict[Any, Values] = collections.defaultdict(dict)
    for path, value in values.items():
        children[path[0]][path[1:]] = value
    read = {key: read_nested(child) for key, child in children.items()}
    if read and all(isinstance(key, int) for key in read):
        return [read.get(i, {}) for i in range(max(read) + 1)]  # An empty dict has no leaf.
    return read


def _choose(found: list[KeyPath], key: str | None, what: str) -> KeyPath:
    chosen = found if key is None else [path for path in found if dotted(path) == key]
    if len(chosen) == 1:
        return chosen[0]
    listed = ", ".join(repr(dotted(path)) for path in found) or "none"
    if key is not None:
        raise ValueError(f"it has no {what} under the key {key!r}. It has {listed}")
    raise ValueError(f"it has several {what}s. Choose one of {listed} with --{what}-key")


def _section(key: str | int) -> str:
    return str(key).partition(".")[0]


def optimizer_places(values: Values) -> list[KeyPath]:
    places = (p[:i] for p in values for i, key in enumerate(p) if _section(key) == _GROUPS)
    return list(dict.fromkeys(places))


def without_optimizers(values: Values) -> Values:
    places = optimizer_places(values)
    return {
        path: value
        for path, value in values.items()
        if not any(
            path[: len(place)] == place and _section(path[len(place)]) in (_GROUPS, _STATE)
            for place in places
        )
    }


def find_model(values: Values, key: str | None, members: Iterable[str]) -> KeyPath:
    """A dict of tensors. Among several, the one with the optimizer's parameters or a usual key."""
    names: dict[KeyPath, set[str]] = collections.defaultdict(set)
    for path, value in values.items():
        if value.array is not None and isinstance(path[-1], str):
            names[path[:-1]].add(plain_name(path[-1]))
    if not (found := list(names)):
        raise ValueError("it has no model's weights")
    if key is None:
        wanted = set(members)
        found = [path for path in found if wanted & names[path]] or found
        found = [path for path in found if path and path[-1] in _USUAL_MODEL_KEYS] or found
        found = [path for path in found if any("weight" in n for n in names[path])] or found
    return _choose(found, key, "model")


@dataclasses.dataclass
class SavedOptimizer:
    """What `get_optimizer_state_dict` returned, nested or flattened."""

    groups: list[dict[str, Any]]
    members: list[list[str]]
    state: dict[str, dict[str, Value]]
    # The flattened form has each parameter's settings, so `groups` are those with equal ones.
    by_parameter: bool

    @classmethod
    def find(cls, values: Values, key: str | None) -> "SavedOptimizer | None":
        places = optimizer_places(values)
        if key == NO_OPTIMIZER or (key is None and not places):
            return None
        own = under(values, _choose(places, key, "optimizer"))
        return cls._nested(own) if any(path[0] == _GROUPS for path in own) else cls._flattened(own)

    @classmethod
    def _nested(cls, values: Values) -> "SavedOptimizer":
        groups = read_nested(under(values, (_GROUPS,)))
        members = [group.get("param_names", group["params"]) for group in groups]
        if not all(isinstance(name, str) for names in members for name in names):
            raise ValueError(
                "its optimizer's state has numbers for the parameters' names, so it is from "
                f"optimizer.state_dict() and not from get_state_dict. {_WITHOUT}"
            )
        # Where `params` has names, they are those of the model's state_dict.
        names = {
            str(key): plain_name(key if isinstance(key, str) else name)
            for group, own in zip(groups, members, strict=True)
            for key, name in zip(group["params"], own, strict=True)
        }
        state: dict[str, dict[str, Value]] = collections.defaultdict(dict)
        for path, value in under(values, (_STATE,)).items():
            state[names[str(path[0])]][dotted(path[1:])] = value
        return cls(groups, [[names[str(key)] for key in g["params"]] for g in groups], state, False)

    @classmethod
    def _flattened(cls, values: Values) -> "SavedOptimizer":
        sections: dict[str, dict[str, dict[str, Value]]] = {_GROUPS: {}, _STATE: {}}
        for path, value in values.items():
            section, _, rest = dotted(path).partition(".")
            name, _, key = rest.rpartition(".")
            if section in sections:
                sections[section].setdefault(plain_name(name), {})[key] = value
        groups, members = {}, collections.defaultdict(list)
        for name, own in sections[_GROUPS].items():
            settings = {key: own[key].read() for key in sorted(own.keys() - NOT_SETTINGS)}
            groups[text := document.dumps(settings)] = settings
            members[text].append(name)
        return cls(list(groups.values()), list(members.values()), sections[_STATE], True)

    @property
    def names(self) -> list[str]:
        return [name for names in self.members for name in names]

    def kind(self) -> str:
        """The name of its class, which only the names of its settings tell."""
        kinds = {_kind_of(group) for group in self.groups}
        if kinds == {"Adam", "AdamW"} or (len(kinds) == 1 and "" not in kinds):
            return min(kinds)
        settings = sorted({key for group in self.groups for key in group} - NOT_SETTINGS)
        raise ValueError(
            f"its optimizer, with the settings {', '.join(settings)}, is not one of torch.optim's. "
            f"{_WITHOUT}"
        )


def _kind_of(group: Mapping[str, Any]) -> str:
    if "amsgrad" in group:
        return "AdamW" if group.get("decoupled_weight_decay", True) else "Adam"
    return next((kind for kind, own in _KINDS.items() if own <= group.keys()), "")
