"""Converts a checkpoint of DeepSpeed's."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardline import _native
from shardline._checkpoint import document
from shardline._checkpoint.deepspeed_files import DeepSpeedFiles, Joined
from shardline._checkpoint.model_state import EXTRA_STATE, plain_name
from shardline._checkpoint.open_checkpoint import (
    COMMON,
    DTYPE_NAMES,
    MOMENTS,
    WEIGHT,
    as_array,
    is_array,
    rank_key,
)
from shardline._util.bridge import text_proto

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
# What DeepSpeed's optimizers keep in their groups, or what chooses torch's kernels.
_NOT_SETTINGS = frozenset({"params", "param_names", "step", "foreach", "fused", "capturable"})


class Conversion:
    def __init__(self, source: Path) -> None:
        """Reads all but the tensors' bytes. A fault is a ValueError."""
        self.left_out: list[str] = []
        self._arrays: list[dict[str, Any]] = []
        self._data: dict[str, Joined] = {}
        self._others: set[str] = set()  # The entries of the state_dict that go into documents.
        try:
            files = DeepSpeedFiles(source)
            self.tag = files.path.resolve().name
            self._add_tensors(files)
            self._add_documents(files)
            self._loss_scale = _loss_scale(files.optimizer.get("loss_scaler"))
        except ValueError as error:
            raise ValueError(f"cannot import {str(source)!r}: {error}") from None
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise ValueError(
                f"cannot import {str(source)!r}: it is not laid out as DeepSpeed's stages 1 to 3 "
                f"do it ({error!r})"
            ) from None

    def write(self, directory: Path, tag: str, progress: Callable[[float], None]) -> None:
        done, total = 0, sum(map(len, self._data.values()))

        def fill(key: str, offset: int, memory: memoryview) -> None:
            nonlocal done
            dtype = self._data[key].slices(0, 1)[0].dtype
            to = torch.frombuffer(memory, dtype=dtype)
            torch.cat(self._data[key].slices(offset // dtype.itemsize, len(to)), out=to)
            progress((done := done + len(to)) / total)

        manifest = text_proto({"arrays": self._arrays} | self._loss_scale)
        _native.write_checkpoint((os.fsencode(directory), tag.encode(), True), manifest, fill)

    def _add(self, key: str, shape: list[int], parts: list[torch.Tensor], steps: int = 0) -> None:
        self._data[key] = Joined(parts)
        self._arrays.append(
            {"key": key, "dtype": DTYPE_NAMES[parts[0].dtype], "shape": shape}
            | {"piece_elements": max(math.prod(shape), 1), "steps": steps}
        )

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
                self.left_out.append(name)

    def _add_documents(self, files: DeepSpeedFiles) -> None:
        first = files.models[0]
        ties = {plain_name(a): plain_name(b) for a, b in first["shared_params"].items()}
        common = {key: first[key] for key in ("global_steps", "global_samples", "skipped_steps")}
        members: list[list[str]] = [[] for _ in files.groups]
        for group, _, shapes in files.flats():
            members[group] += map(plain_name, shapes)
        common |= {
            "world_size": files.world_size,
            "ties": {name: to for name, to in ties.items() if WEIGHT + to in self._data},
            "optimizer": {
                "state": files.state_keys,
                "members": members,
                "groups": [self._storable(g, _NOT_SETTINGS, "param_groups") for g in files.groups],
            },
        }
        if first.get("lr_scheduler"):
            state = self._storable(first["lr_scheduler"], frozenset(), "lr_scheduler")
            common["scheduler"] = {"type": None, "state": state}
        if metadata := getattr(first["module"], "_metadata", None):
            storable = self._storable(metadata, frozenset(), "_metadata")
            common["metadata"] = {plain_name(name): value for name, value in storable.items()}
        documents = {COMMON: common}
        for rank, model in enumerate(files.models):
            client_state = self._storable(model, _DEEPSPEED_KEYS, "client_state")
            others = {plain_name(n): v for n, v in model["module"].items() if n in self._others}
            others = self._storable(others, frozenset(), "module")
            documents[rank_key(rank)] = {"client_state": client_state, "model": others}
        for key, value in documents.items():
            data = as_array(value)
            self._add(key, [len(data)], [data])

    def _storable(self, values: dict[str, Any], skip: frozenset[str], what: str) -> dict[str, Any]:
        kept = {}
        for key in (key for key in values if key not in skip):
            try:
                document.dumps(values[key])
                kept[key] = values[key]
            except ValueError:
                if (name := f"{what}[{key!r}]") not in self.left_out:
                    self.left_out.append(name)
        return kept


def _loss_scale(scaler: Any) -> dict[str, Any]:
    if not getattr(scaler, "dynamic", False):
        return {}
    state = {
        "scale": float(scaler.cur_scale),
        "good_steps": int(scaler.cur_iter - scaler.last_overflow_iter - 1),
        "hysteresis": int(scaler.cur_hysteresis),
    }
    return {"loss_scale": state}
