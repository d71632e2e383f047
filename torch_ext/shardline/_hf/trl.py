"""The one thing in TRL's trainers that cannot work on shards as it is."""

import contextlib
import hashlib
import sys
from collections.abc import Iterator
from unittest import mock

import torch
from torch import nn


@contextlib.contextmanager
def hashing_of_shards(trainer: type) -> Iterator[None]:
    """DPO and KTO name their cache of reference probabilities by a hash of the weights.

    Their constructors take it through NumPy, which needs a weight's own memory, and no method of
    theirs stands in between.
    """
    homes = {base.__module__ for base in trainer.__mro__ if base.__module__.startswith("trl.")}
    with contextlib.ExitStack() as stack:
        for module in map(sys.modules.get, homes):
            if hasattr(module, "hash_module"):
                stack.enter_context(mock.patch.object(module, "hash_module", _hash_of_weights))
        yield


def _hash_of_weights(model: nn.Module) -> str:
    """Collective. It gathers one weight at a time."""
    digest = hashlib.sha256()
    for name, value in model.state_dict().items():
        whole = value.to("cpu", copy=True).reshape(-1)
        digest.update(f"{name} {whole.dtype}".encode())
        digest.update(whole.view(torch.uint8).numpy().data)
    return digest.hexdigest()
