"""The model's `state_dict` as a checkpoint has it."""

import dataclasses
from collections.abc import Container
from typing import Any

import torch

from shardline._checkpoint.all_ranks import AllRanks
from shardline._checkpoint.model_state import ModelState
from shardline._checkpoint.open_checkpoint import Array, OpenCheckpoint
from shardline._checkpoint.weights_file import Contents
from shardline._checkpoint.whole_model import merged
from shardline._params.handle import ParamHandle


def describe(
    ranks: AllRanks, whole: ModelState, saved: ModelState, trained: Container[ParamHandle]
) -> dict[str, Any]:
    """Collective. The fields of the common document that `SavedModel` reads."""
    stages = ranks.of_stages(_describe_stage(whole, saved, trained))
    fields = {field: merged([stage[field] for stage in stages]) for field in stages[0]}
    for name, adapter in (adapters := fields.pop("adapters")).items():
        parts = [stage["adapters"][name] for stage in stages if name in stage["adapters"]]
        adapters[name] = adapter | {"entries": merged([part["entries"] for part in parts])}
    return fields | ({"adapters": adapters} if adapters else {})


def _describe_stage(whole: ModelState, saved: ModelState, trained: Container[ParamHandle]) -> Any:
    names = {handle: name for name, handle in saved.handles.items()}
    excluded = whole.keys.keys() - saved.keys.keys()
    excluded |= {
        name for name, handle in whole.attributes.items() if excluded and handle not in names
    }
    return {
        "entries": list(saved.keys),
        "metadata": saved.metadata,
        "ties": saved.ties,
        "parameters": {name: names[h] for name, h in saved.attributes.items() if h in names},
        "trained": [name for handle, name in names.items() if handle in trained],
        "frozen": sorted(saved.frozen(trained) & saved.keys.keys()),
        "excluded": sorted(excluded),
        "uncast": sorted(saved.uncast),
        "adapters": saved.adapters,
    }


class SavedModel:
    """`own` is the document of the rank whose buffers and extra state it has.

    The SDK, an import and earlier releases write fewer fields, and every array is an entry then.
    """

    def __init__(self, checkpoint: OpenCheckpoint, own: dict[str, Any]) -> None:
        common, weights = checkpoint.common, checkpoint.weights
        self.checkpoint = checkpoint
        self.ties = checkpoint.ties
        self.others: dict[str, Any] = own.get("model", {})
        self.lists_entries = "entries" in common
        listed = common.get("entries", [*weights, *self.ties])
        # For each entry, the array that has its value. That is None for those in `others`.
        self.entries: dict[str, str | None] = {
            name: None if name in self.others else self.ties.get(name, name)
            for name in (*listed, *self.others)
            if name in self.others or self.ties.get(name, name) in weights
        }
        self.metadata: dict[str, Any] | None = common.get("metadata")
        # The array of each of the engine's parameters, by the names of `named_parameters`.
        self.parameters: dict[str, str] = common.get("parameters") or (
            {} if self.lists_entries else {name: name for name in weights} | self.ties
        )
        self.excluded = set(common.get("excluded", ()))
        stepped = {name for name, array in weights.items() if array.steps}
        self.frozen = set(common.get("frozen", ())) - stepped
        self.trained = set(common.get("trained", weights.keys() - self.frozen))

    def shape(self, name: str) -> list[int] | None:
        if (array := self.entries[name]) is not None:
            return self.checkpoint.weights[array].shape
        return list(value.shape) if torch.is_tensor(value := self.others[name]) else None

    def contents(self, dtype: torch.dtype | None, without_frozen: bool = False) -> Contents:
        """For an export. `dtype` is that of floating-point tensors, unless they are quantized."""
        left_out = self.frozen if without_frozen else set()
        uncast = set(self.checkpoint.common.get("uncast", ()))
        names = [n for n, array in self.entries.items() if left_out.isdisjoint((n, array))]

        def exported(name: str) -> Array:
            array = self.checkpoint.weights[name]
            casts = array.dtype.is_floating_point and array.dtype.itemsize > 1
            if dtype is None or not casts or name in uncast:
                return array
            return dataclasses.replace(array, dtype=dtype)

        return Contents(
            names,
            {name: exported(name) for name in names if self.entries[name] == name},
            {name: self.ties[name] for name in names if name in self.ties},
            self.others,
            self.metadata or {},
        )
