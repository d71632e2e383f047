"""Converts a distributed checkpoint of torch's, as FSDP2, Accelerate and the Trainer write it."""

import collections
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardline._checkpoint import dcp_layout
from shardline._checkpoint.conversion import NOT_SETTINGS, Conversion, Joined
from shardline._checkpoint.dcp_files import INDEX, DcpFolder, KeyPath, Value
from shardline._checkpoint.dcp_layout import SavedOptimizer, Values, dotted, read_nested, under
from shardline._checkpoint.foreign_pickles import load_archive
from shardline._checkpoint.model_state import EXTRA_STATE, plain_name
from shardline._checkpoint.open_checkpoint import (
    COMMON,
    DTYPE_NAMES,
    MOMENTS,
    WEIGHT,
    Array,
    rank_key,
)
from shardline._checkpoint.parameter_state import DOCUMENT, TENSOR
from shardline._util.checksum import checksum

# Accelerate and the Trainer write one distributed checkpoint for each model and each optimizer,
# and beside them the small files that they read again when they resume.
_FOLDER = re.compile(r"(pytorch_model_fsdp|optimizer)_\d+")
_SIDE_FILE = re.compile(
    r"trainer_state\.json|(rng_state|random_states|scheduler|scaler|sampler|dl_state_dict"
    r"|custom_checkpoint)(_\d+)?\.(pt|pth|bin|pkl)"
)
_SCHEDULER_KEYS = ("scheduler", "lr_scheduler")
_ENGINE_STATE = {
    "Adam": ["exp_avg", "exp_avg_sq"],
    "AdamW": ["exp_avg", "exp_avg_sq"],
    "SGD": ["momentum_buffer"],
}
# Of one value of the client state, which every rank reads whole.
_MOST_CLIENT_BYTES = 16 << 20


def _is_folder(path: Path) -> bool:
    return (path / INDEX).exists() or any(path.glob("*.distcp"))


def recognises(path: Path) -> bool:
    """Whether it is such a checkpoint, or a directory of them."""
    return _is_folder(path) or any(path.glob("*/*.distcp")) or any(path.glob("*/*/*.distcp"))


def _open(path: Path) -> dict[KeyPath, DcpFolder]:
    if _is_folder(path):
        return {(): DcpFolder(path)}
    if folders := sorted(child for child in path.iterdir() if _FOLDER.fullmatch(child.name)):
        return {(folder.name,): DcpFolder(folder) for folder in folders}
    inner = sorted(child.name for child in path.iterdir() if recognises(child))
    raise ValueError(f"it is no checkpoint itself. Give one of its directories: {', '.join(inner)}")


class DcpConversion(Conversion):
    """The keys choose among several models or optimizers. They are dotted paths in the dict."""

    def __init__(self, source: Path, model_key: str | None, optimizer_key: str | None) -> None:
        super().__init__(source)
        self.tag = source.resolve().name
        self._weights: dict[str, Value] = {}
        with self._reading("torch's distributed checkpoints"):
            folders = _open(source)
            values = {
                place + path: value
                for place, folder in folders.items()
                for path, value in folder.values.items()
            }
            self._side_files = [
                file for file in source.iterdir() if _SIDE_FILE.fullmatch(file.name)
            ]
            self._optimizer = optimizer = SavedOptimizer.find(values, optimizer_key)
            values = dcp_layout.without_optimizers(values)
            place = dcp_layout.find_model(values, model_key, optimizer.names if optimizer else ())
            others, rest = self._split_model(values, place)
            common: dict[str, Any] = {"world_size": max(f.ranks for f in folders.values())}
            steps = self._add_optimizer(optimizer, common) if optimizer else {}
            common["ties"] = ties = self._find_ties()
            for name, value in self._weights.items():
                if name not in ties:
                    self._add_value(WEIGHT + name, value, steps.get(name, 0))
            client_state = self._client_state(rest, place)
            self._add_progress(common, client_state)
            self._add_document(COMMON, common)
            self._add_document(rank_key(0), {"client_state": client_state, "model": others})

    @property
    def has_optimizer(self) -> bool:
        return self._optimizer is not None

    def write(self, directory: Path, tag: str, progress: Callable[[float], None]) -> None:
        with self._reading("torch's distributed checkpoints"):
            super().write(directory, tag, progress)
        if not directory.samefile(self.source):
            for file in self._side_files:
                shutil.copyfile(file, directory / file.name)

    def _add_value(self, key: str, value: Value, steps: int = 0) -> None:
        assert value.array is not None
        shape = value.array.shape
        self._arrays[key] = Array(value.array.dtype, shape, steps), lambda: Joined([value.read()])

    def _split_model(self, values: Values, place: KeyPath) -> tuple[dict[str, Any], Values]:
        """Notes the weights. Returns the model's other entries, and what is not the model's."""
        others: dict[str, Values] = collections.defaultdict(dict)
        rest = {path: value for path, value in values.items() if path[: len(place)] != place}
        for path, value in under(values, place).items():
            name = plain_name(str(path[0]))
            is_extra = name.endswith(EXTRA_STATE)
            if len(path) == 1 and _is_array(value) and not is_extra:
                self._weights[name] = value
            elif place or is_extra:
                others[name][path[1:]] = value
            else:  # torchtitan puts the model's entries among all the rest.
                rest[path] = value
        read = {name: read_nested(leaves) for name, leaves in others.items()}
        return self._storable(read, (), "model"), rest

    def _find_ties(self) -> dict[str, str]:
        """A tied weight is stored under each name, and in the optimizer under only one.

        So an entry that the optimizer lacks counts as a further name of one with the same bytes.
        If the two are not tied in the model that loads them, each gets that value.
        """
        trained = set(self._optimizer.names if self._optimizer else ())
        alike = collections.defaultdict(list)
        for name in sorted(self._weights, key=lambda name: name not in trained):
            alike[str(self._weights[name].array)].append(name)
        ties = {}
        for names in alike.values():
            if len(names) == 1 or trained.issuperset(names):
                continue
            firsts: dict[int, list[str]] = collections.defaultdict(list)
            for name in names:
                same = firsts[checksum(self._weights[name].read())]
                if same and name not in trained:
                    ties[name] = same[0]
                same.append(name)
        return ties

    def _add_optimizer(self, optimizer: SavedOptimizer, common: dict[str, Any]) -> dict[str, int]:
        """Returns the number of updates that each parameter's moments have had."""
        kind, groups = optimizer.kind(), optimizer.groups
        keys = [] if any(g.get("amsgrad") for g in groups) else _ENGINE_STATE.get(kind, [])
        for name in optimizer.names:
            self._require_weight(name)
        steps, counted = {}, []
        for name, state in optimizer.state.items():
            counted += [count := int(state["step"].read())] if "step" in state else []
            if not keys:
                self._add_own_state(name, state)
            elif moments := {k: v for k, v in state.items() if k != "step" and v.array is not None}:
                self._add_moments(name, moments, keys)
                steps[name] = count if "step" in state else 1
        common["optimizer"] = {
            "type": None if keys else kind,
            "state": keys,
            "members": optimizer.members,
            "groups": [self._storable(group, NOT_SETTINGS, "param_groups") for group in groups],
            "by_parameter": optimizer.by_parameter,
        }
        common["global_steps"] = max(counted, default=0)
        return steps

    def _require_weight(self, name: str) -> None:
        # PEFT saves an adapter's weights without the adapter's name.
        if name not in self._weights and (short := name.replace(".default", "")) in self._weights:
            self._weights[name] = self._weights.pop(short)
        if name not in self._weights:
            raise ValueError(f"its optimizer trains {name!r}, which its model does not have")

    def _add_moments(self, name: str, moments: dict[str, Value], keys: list[str]) -> None:
        weight = self._weights[name].array
        assert weight is not None
        shapes = {key: value.array and value.array.shape for key, value in moments.items()}
        if shapes != dict.fromkeys(keys, weight.shape):
            raise ValueError(
                f"the optimizer's state of {name!r} is {shapes}, and should be "
                f"{' and '.join(keys)} of the shape {weight.shape}"
            )
        for prefix, key in zip(MOMENTS, keys, strict=False):
            self._add_value(prefix + name, moments[key])

    def _add_own_state(self, name: str, state: dict[str, Value]) -> None:
        """For an optimizer that runs its own step."""
        shapes, values = {}, {}
        for key, value in state.items():
            if value.array is not None and value.array.shape and _is_array(value):
                shapes[key] = value.array.shape
                self._add_value(f"{TENSOR}{key}/{name}", value)
            else:
                values[key] = value.read()
        weight = self._weights[name].array
        is_scalar = weight is not None and not weight.shape
        on_device = [
            k for k, v in values.items() if is_scalar and k != "step" and torch.is_tensor(v)
        ]
        described = {"shapes": shapes, "values": values, "on_device": on_device}
        self._add_document(DOCUMENT + name, described)

    def _client_state(self, values: Values, model: KeyPath) -> dict[str, Any]:
        """All the rest, without the keys that wrap both it and the model, as "app" does."""
        while len(model) > 1 and all(path[0] == model[0] for path in values):
            values, model = under(values, model[:1]), model[1:]
        state = {}
        for key in dict.fromkeys(path[0] for path in values):
            own = under(values, (key,))
            if sum(v.array.nbytes for v in own.values() if v.array) > _MOST_CLIENT_BYTES:
                self.left_out[dotted((key,))] = "it is too large for the client state"
            else:
                state[str(key)] = _mended(read_nested(own))
        return self._storable(state, (), "client_state")

    def _add_progress(self, common: dict[str, Any], client_state: dict[str, Any]) -> None:
        files = {file.name: file for file in self._side_files}
        schedulers = [client_state[key] for key in _SCHEDULER_KEYS if key in client_state]
        for name in files.keys() & {"scheduler.pt", "scheduler.bin"}:
            saved = self._storable(load_archive(files[name], name), (), "scheduler")
            schedulers.append(client_state.setdefault("scheduler", saved))
        if len(schedulers) == 1 and isinstance(schedulers[0], dict):
            common["scheduler"] = {"type": None, "state": schedulers[0]}
        if trainer := files.get("trainer_state.json"):
            common["global_steps"] = int(json.loads(trainer.read_text())["global_step"])
        if "global_steps" in common:
            common |= {"global_samples": 0, "skipped_steps": 0}


def _is_array(value: Value) -> bool:
    return value.array is not None and value.array.dtype in DTYPE_NAMES


def _mended(value: Any) -> Any:
    """Gives schedulers' states back what saving loses: keys that are numbers, and empty dicts."""
    if type(value) is list:
        return list(map(_mended, value))
    if type(value) is not dict:
        return value
    value = {key: _mended(item) for key, item in value.items()}
    if "base_lrs" in value and isinstance(counts := value.get("milestones"), dict):
        value["milestones"] = collections.Counter({int(k): n for k, n in counts.items()})
    if {key for key in value if str(key)[:1] != "_"} - {"verbose"} == {"base_lrs", "last_epoch"}:
        value["lr_lambdas"] = [None] * len(value["base_lrs"])
    return value
