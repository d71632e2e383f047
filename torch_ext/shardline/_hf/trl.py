"""The one thing in TRL's trainers that cannot work on shards as it is."""

import functools
import hashlib
import sys
from collections.abc import Callable

import torch
from torch import nn

from shardline._params.sharded_tensor import ShardedTensor


def hash_shards_too(trainer: type) -> None:
    """DPO and KTO name their cache of reference probabilities by a hash of the weights.

    Their constructors take it through NumPy, which needs a weight's own memory, and no method of
    theirs stands in between.
    """
    for home in {base.__module__ for base in trainer.__mro__ if base.__module__.startswith("trl.")}:
        names = vars(sys.modules[home])
        if "hash_module" in names and not isinstance(names["hash_module"], functools.partial):
            names["hash_module"] = functools.partial(_hash_of_weights, names["hash_module"])


def _hash_of_weights(stock: Callable[[nn.Module], str], model: nn.Module) -> str:
    """Collective. It gathers one weight at a time."""
    if not any(isinstance(param, ShardedTensor) for param in model.parameters()):
        return stock(model)
    digest = hashlib.sha256()
    for name, value in model.state_dict().items():
        whole = value.to("cpu", copy=True).reshape(-1)
        digest.update(f"{name} {whole.dtype}".encode())
        digest.update(whole.view(torch.uint8).numpy().data)
    return digest.hexdigest()
