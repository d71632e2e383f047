"""Tells the attributes in which an optimizer keeps its settings from those that are its state."""

from typing import Any

import torch
from torch.optim import Optimizer

from shardline._optim.object_graph import Classes, Encoder, attributes

_ALWAYS_STATE = ("state", "param_groups")
_OF_THE_JOB = ("rank", "world")


class Settings:
    """A setting holds no tensor, and has the value that it had at `initialize`.

    It belongs to the program, which may resume with another one, or on another number of ranks.
    """

    def __init__(self, family: list[Optimizer], classes: Classes) -> None:
        self._classes = classes
        self._initial = [
            {
                name: self._fingerprint(value)
                for name, value in attributes(member).items()
                if name not in _ALWAYS_STATE and not _may_count_steps(member, name, value)
            }
            for member in family
        ]

    def _fingerprint(self, value: Any) -> str | None:
        """None for a value with tensors or arrays."""
        encoder = Encoder(self._classes, lambda value: torch.is_tensor(value) or None)
        graph = encoder.graph(value)
        if encoder.optimizers or any(node["kind"] == "outside" for node in graph.nodes):
            return None
        # An array's text leaves out elements.
        has_arrays = "array(" in (text := repr((graph.root, graph.nodes)))
        return None if has_arrays else text

    def unchanged(self, place: int, member: Optimizer) -> list[str]:
        """The names of the settings of the optimizer at that place in the family."""
        initial = self._initial[place]
        return [
            name
            for name, value in attributes(member).items()
            if initial.get(name) is not None and initial[name] == self._fingerprint(value)
        ]


def _may_count_steps(optimizer: Optimizer, name: str, value: Any) -> bool:
    """An optimizer that comes with state may have stepped already."""
    is_number = isinstance(value, int | float) and not any(word in name for word in _OF_THE_JOB)
    return is_number and bool(getattr(optimizer, "state", None))
