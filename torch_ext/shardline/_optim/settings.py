"""Tells what the program has given an optimizer from what is the optimizer's state."""

import collections
from typing import Any

import torch
from torch.optim import Optimizer

from shardline._optim import foreign_objects
from shardline._optim.classes import Classes
from shardline._optim.object_graph import Encoder, attributes

_ALWAYS_STATE = ("state", "param_groups")
_OF_THE_JOB = ("rank", "world")
# Attributes in which an engine leaves names for the next: of those that are no settings, and of
# those that were not given.
_CHANGED, _ADDED = "_shardline_changed", "_shardline_added"


class Settings:
    """A setting holds no tensor, and has the value that it had at `initialize`.

    It belongs to the program, which may resume with another one, or on another number of ranks.
    """

    def __init__(self, optimizers: list[Optimizer], classes: Classes) -> None:
        self._optimizers, self._classes = optimizers, classes
        self._initial = [
            {
                name: self._fingerprint(value)
                for name, value in attributes(member).items()
                if name not in _ALWAYS_STATE and not _may_count_steps(member, name, value)
                if name not in vars(member).get(_CHANGED, ())
            }
            for member in optimizers
        ]
        self._foreign = set(map(foreign_objects.fingerprint, self._walk().kept))
        self._given: dict[type, set[str]] | None = None

    def _walk(self) -> Encoder:
        """An encoder that has met all that the optimizers hold outside their `state`."""
        states = {id(vars(member).get("state")) for member in self._optimizers}
        encoder = Encoder(self._classes, lambda v: torch.is_tensor(v) or id(v) in states or None)
        for member in self._optimizers:
            encoder.add(attributes(member))
        return encoder

    def _fingerprint(self, value: Any) -> str | None:
        """None for a value with tensors or arrays."""
        encoder = Encoder(self._classes, lambda value: torch.is_tensor(value) or None)
        graph = encoder.graph(value)
        if encoder.optimizers or any(node["kind"] == "outside" for node in graph.nodes):
            return None
        # An array's text leaves out elements.
        has_arrays = "array(" in (text := repr((graph.root, graph.nodes)))
        return None if has_arrays else text

    def unchanged(self, place: int) -> list[str]:
        """The names of the settings of the optimizer at that place in the list."""
        initial = self._initial[place]
        return [
            name
            for name, value in attributes(self._optimizers[place]).items()
            if initial.get(name) is not None and initial[name] == self._fingerprint(value)
        ]

    def foreign_state(self, kept: list[Any] | None = None) -> str | None:
        """The class of another package's object that has changed, or has come, since `initialize`.

        It looks among an encoder's `kept`, or else among all that the optimizers hold.
        """
        for value in self._walk().kept if kept is None else kept:
            found = foreign_objects.fingerprint(value)
            if found is not None and (found[1] is None or found not in self._foreign):
                return found[0]
        return None

    def given(self) -> dict[type, set[str]]:
        """By class, the attributes that the optimizers and their helpers had at the first call.

        That comes before the first update, save or load. Any other attribute is state.
        """
        if self._given is None:
            self._given = collections.defaultdict(set)
            for each in (*self._optimizers, *self._walk().objects):
                added = getattr(each, "__dict__", {}).get(_ADDED, set())
                self._given[type(each)] |= attributes(each).keys() - added
        return self._given

    def hand_on(self) -> None:
        """Lets a later engine know which of the optimizers' attributes have proved to be state."""
        for place, member in enumerate(self._optimizers):
            names = attributes(member).keys()
            added = names - self.given()[type(member)]
            changed = self._initial[place].keys() - self.unchanged(place)
            vars(member)[_CHANGED] = vars(member).get(_CHANGED, set()) | changed | added
            vars(member)[_ADDED] = added


def _may_count_steps(optimizer: Optimizer, name: str, value: Any) -> bool:
    """An optimizer that comes with state may have stepped already."""
    is_number = isinstance(value, int | float) and not any(word in name for word in _OF_THE_JOB)
    return is_number and bool(getattr(optimizer, "state", None))
