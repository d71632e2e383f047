"""Converts a checkpoint of DeepSpeed's."""

import math
from pathlib import Path
from typing import Any

import torch

from shardline._checkpoint.conversion import NOT_SETTINGS, Conversion, Joined
from shardline._checkpoint.deepspeed_files import DeepSpeedFiles
from shardline._checkpoint.model_state import EXTRA_STATE, plain_name
from shardline._checkpoint.open_checkpoint import COMMON, MOMENTS, WEIGHT, is_array, rank_key

# The rest of a model's file is the script's client_state.
_DEEPSPEED_KEYS = frozenset(
    [
        "buffer_names",
        "checkpoint_parallel_dimensions",
        "data_sampler",
        "dp_world_size",
        "ds_config",
        "ds_version",
        "frozen_param_fragments",
        "frozen_param_shapes",
        "global_samples",
        "global_steps",
        "lr_scheduler",
        "module",
        "mp_world_size",
        "optimizer",
        "param_shapes",
        "random_ltd",
        "shared_params",
        "skipped_steps",
        "sparse_tensor_module_names",
        "universal_checkpoint_info",
    ]
)


class DeepSpeedConversion(Conversion):
    def __init__(self, source: Path) -> None:
        super().__init__(source)
        self._others: set[str] = set()  # The entries of the state_dict that go into documents.
        with self._reading("DeepSpeed's stages 1 to 3"):
            files = DeepSpeedFiles(source)
            self.tag = files.path.resolve().name
            self._add_tensors(files)
            self._add_documents(files)
            self._manifest = _loss_scale(files.optimizer.get("loss_scaler"))

    def _add_tensors(self, files: DeepSpeedFiles) -> None:
        first = files.models[0]
        trained = files.trained()
        updates = first["global_steps"] - first["skipped_steps"]
        for name, param in trained.items():
            steps = (updates if param.steps is None else param.steps) * (len(param.arrays) > 1)
            for prefix, array in zip((WEIGHT, *MOMENTS), param.arrays, strict=False):
                parts = array.slices(0, math.prod(param.shape)) or [torch.empty(0)]
                self._add(prefix + plain_name(name), param.shape, parts, steps * (prefix == WEIGHT))
        frozen = first.get("frozen_param_shapes") or {}
        for name, value in first["module"].items():
            key = WEIGHT + plain_name(name)
            if name in trained or name in first["shared_params"]:
                continue
            if name.endswith(EXTRA_STATE) or not is_array(value):
                self._others.add(name)
            elif files.stage3 and name in frozen:
                joined = Joined([model["frozen_param_fragments"][name] for model in files.models])
                self._add(key, list(frozen[name]), joined.slices(0, math.prod(frozen[name])))
            elif not files.stage3 or name in first["buffer_names"]:
                self._add(key, list(value.shape), [value])
            else:
                self.left_out[name] = "the files do not have its value"

    def _add_documents(self, files: DeepSpeedFiles) -> None:
        first = files.models[0]
        ties = {plain_name(a): plain_name(b) for a, b in first["shared_params"].items()}
        common = {key: first[key] for key in ("global_steps", "global_samples", "skipped_steps")}
        members: list[list[str]] = [[] for _ in files.groups]
        for group, _, shapes in files.flats():
            members[group] += map(plain_name, shapes)
        common |= {
            "world_size": files.world_size,
            "ties": {name: to for name, to in ties.items() if WEIGHT + to in self._arrays},
            "optimizer": {
                "state": files.state_keys,
                "members": members,
                "groups": [self._storable(g, NOT_SETTINGS, "param_groups") for g in files.groups],
            },
        }
        if first.get("lr_scheduler"):
            state = self._storable(first["lr_scheduler"], (), "lr_scheduler")
            common["scheduler"] = {"type": None, "state": state}
        if metadata := getattr(first["module"], "_metadata", None):
            storable = self._storable(metadata, (), "_metadata")
            common["metadata"] = {plain_name(name): value for name, value in storable.items()}
        documents = {COMMON: common}
        for rank, model in enumerate(files.models):
            client_state = self._storable(model, _DEEPSPEED_KEYS, "client_state")
            others = {plain_name(n): v for n, v in model["module"].items() if n in self._others}
            others = self._storable(others, (), "module")
            documents[rank_key(rank)] = {"client_state": client_state, "model": others}
        for key, value in documents.items():
            self._add_document(key, value)


def _loss_scale(scaler: Any) -> dict[str, Any]:
    if not getattr(scaler, "dynamic", False):
        return {}
    state = {
        "scale": float(scaler.cur_scale),
        "good_steps": int(scaler.cur_iter - scaler.last_overflow_iter - 1),
        "hysteresis": int(scaler.cur_hysteresis),
    }
    return {"loss_scale": state}
