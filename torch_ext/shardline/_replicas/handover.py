"""Carries a replica's whole training state to the same ranks of another."""

import copy
from typing import Any

import torch

from shardline._checkpoint import document
from shardline._checkpoint.images import from_image, to_image
from shardline._checkpoint.open_checkpoint import as_array
from shardline._checkpoint.source import CheckpointSource, Stateful
from shardline._replicas.quorum import Quorum
from shardline._util.fail_together import fail_together

# The image of a checkpoint, and a document with the state of what `resume` has registered.
Parcel = tuple[torch.Tensor, torch.Tensor]
_LABEL = "the state for another replica"


class Handover:
    """Each replica keeps its own random generators, so that their batches and dropout differ."""

    def __init__(self, source: CheckpointSource, progress: Stateful) -> None:
        self._source, self._progress = source, progress
        self._position: dict[str, Any] | None = None
        self._received: dict[str, Any] | None = None

    def note_position(self) -> None:
        """At the end of an update. By the next forward pass the loop has drawn another batch."""
        self._position = copy.deepcopy(self._source.followed.position())

    def forget(self) -> None:
        """The state is about to change."""
        self._position = self._received = None

    def send(self, quorum: Quorum, places: list[int]) -> None:
        """Collective."""
        source, followed = self._source, self._source.followed
        assert source.optimizer is not None
        with fail_together(source.runtime.native, _LABEL):
            position = self._position or followed.position()
            own = {"settings": followed.settings(source.optimizer), "position": position}
            text = as_array(self._received or own)
        image = to_image(source, self._progress)
        for place in places:
            quorum.send(image, place)
            quorum.send(text, place)

    def receive(self, quorum: Quorum, place: int) -> Parcel:
        """It is garbage unless the round commits."""
        return quorum.receive(place), quorum.receive(place)

    def load(self, parcel: Parcel) -> None:
        """Collective."""
        image, text = parcel
        from_image(self._source, self._progress, image)
        with fail_together(self._source.runtime.native, _LABEL):
            self._received = document.loads(document.bytes_of(text))
            self.load_followed()

    def load_followed(self) -> None:
        """Until the next step it may come again, for objects that are registered later."""
        if self._received is not None:
            source, received = self._source, copy.deepcopy(self._received)
            assert source.optimizer is not None
            source.followed.load_settings(source.optimizer, received["settings"])
            source.followed.load_position(received["position"])
