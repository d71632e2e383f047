"""Reads and sets the state of torch's, Python's and NumPy's random number generators."""

import importlib
import random
import sys
from typing import Any

import torch

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def kind_of(value: Any) -> str | None:
    """What `create` needs to make such a generator. None for any other value."""
    if isinstance(value, torch.Generator):
        return f"torch {value.device.type}"
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else "python"
    if (numpy := sys.modules.get("numpy.random")) is None:
        return None
    if isinstance(value, numpy.Generator):
        return "numpy"
    if isinstance(value, numpy.RandomState):
        return "numpy legacy"
    return "numpy bits" if isinstance(value, numpy.BitGenerator) else None


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.as_tensor(state, dtype=torch.uint8, device="cpu"))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def create(kind: str, state: Any) -> Any:
    """A generator that can take `state`."""
    if kind.startswith("torch"):
        if kind != "torch cpu" and not torch.cuda.is_available():
            raise ValueError("the optimizer's state has a GPU's random number generator")
        return torch.Generator("cpu" if kind == "torch cpu" else "cuda")
    if kind == "python":
        return random.Random()
    if (name := state["bit_generator"]) not in _BIT_GENERATORS:
        raise ValueError(f"the optimizer's state has an unknown random number generator, {name}")
    numpy = importlib.import_module("numpy.random")
    wrap = {"numpy": numpy.Generator, "numpy legacy": numpy.RandomState}.get(kind)
    bits = getattr(numpy, name)()
    return bits if wrap is None else wrap(bits)


def is_state(tensor: torch.Tensor) -> bool:
    """Whether it looks like a result of `torch.get_rng_state`, which has to stay on the CPU."""
    is_bytes = tensor.dtype == torch.uint8 and tensor.is_cpu
    return is_bytes and tensor.shape == torch.default_generator.get_state().shape


def _global_generators(device: torch.device) -> dict[str, Any]:
    found = {"python": random.getstate.__self__, "cpu": torch.default_generator}  # type: ignore[attr-defined]
    if device.type == "cuda" and torch.cuda.default_generators:
        found["cuda"] = torch.cuda.default_generators[device.index or 0]
    if numpy := sys.modules.get("numpy"):
        found["numpy"] = numpy.random.mtrand._rand
    return found


def capture(device: torch.device) -> dict[str, Any]:
    """The states of the process's global generators."""
    return {name: state_of(each) for name, each in _global_generators(device).items()}


def restore(states: dict[str, Any], device: torch.device) -> None:
    """Sets the global generators that `states` has."""
    for name, generator in _global_generators(device).items():
        if name in states:
            set_state(generator, states[name])
