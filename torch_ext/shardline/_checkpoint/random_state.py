"""The global random generators of one process."""

import random
import sys
from typing import Any

import torch


def capture(device: torch.device) -> dict[str, Any]:
    state: dict[str, Any] = {"python": random.getstate(), "cpu": torch.get_rng_state()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state(legacy=False)
    return state


def restore(state: dict[str, Any], device: torch.device) -> None:
    """Sets those that `state` has."""
    if "python" in state:
        random.setstate(state["python"])
    if "cpu" in state:
        torch.set_rng_state(state["cpu"])
    if "cuda" in state and device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device)
    if "numpy" in state:
        sys.modules["numpy"].random.set_state(state["numpy"])  # Decoding it has imported numpy.
