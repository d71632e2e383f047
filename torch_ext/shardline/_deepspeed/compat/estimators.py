"""DeepSpeed's memory estimators, with the figures of Shardline's own footprint.

They are for Adam with 16-bit weights on GPUs, and leave out activations. `additional_buffer_factor`
multiplies the host's figure, as in DeepSpeed. The engine's buffers are counted without it.
"""

import dataclasses
import itertools
from typing import Any

import torch
from torch import nn

from shardline import _native
from shardline._config import value_types
from shardline._config.config import Config
from shardline._options import Leaves
from shardline._params.units import find_units
from shardline._runtime.engine_options import engine_options
from shardline._util.bridge import ParamType, text_proto
from shardline._util.report import by_tier

STAGE_2 = [f"estimate_zero2_model_states_mem_needs{end}" for end in ("", "_all_live", "_all_cold")]
STAGE_3 = [name.replace("zero2", "zero3") for name in STAGE_2]

# Of a model that is known only by its size.
_ASSUMED_LAYERS = 32
_MOST_LAYERS = 1024


@dataclasses.dataclass(frozen=True)
class _Job:
    params: list[dict[str, Any]]  # ParamSpec messages.
    gpus_per_host: int
    hosts: int
    host_factor: float

    def __post_init__(self) -> None:
        _count("num_gpus_per_node", self.gpus_per_host)
        _count("num_nodes", self.hosts)
        value_types.checked("`additional_buffer_factor`", value_types.number(), self.host_factor)

    def needs(self, stage: int, state: bool, weights: bool, zero_init: bool) -> tuple[int, int]:
        """The bytes of a host and of a GPU, with `state` and `weights` offloaded or not."""
        offloads = {"offload_optimizer": state, "offload_param": weights}
        zero = {name: {"device": "cpu"} for name, on in offloads.items() if on}
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "bf16": {"enabled": True},
            "zero_optimization": {"stage": stage, **zero},
        }
        ranks = int(self.gpus_per_host * self.hosts)
        options = engine_options(Config(config, ranks).options, on_gpu=True)
        request = {
            "options": options | {"params": self.params, "moments": 2},
            "world_size": ranks,
            "machine": _native.assumed_machine(False),
        }
        memory = by_tier(_native.forecast(text_proto(request), False)["memory"])
        # Without `zero.Init`, each rank first builds the whole model on the host, in fp32.
        building = 0 if zero_init else 4 * sum(param["numel"] for param in self.params)
        host = self.gpus_per_host * max(sum(memory["host"].values()), building)
        return int(host * self.host_factor), sum(memory["device"].values())

    def print(self, stage: int) -> None:
        total = sum(param["numel"] for param in self.params)
        print(
            f"Shardline's memory for weights, gradients and Adam's state at stage {stage}, without "
            f"activations:\n{total:,} parameters on {self.hosts} host(s) with "
            f"{self.gpus_per_host} GPU(s) each.\n{'per host':>12} | {'per GPU':>11} | options"
        )
        third = (True, False) if stage == 3 else (False,)
        for state, weights, zero_init in itertools.product((True, False), third, third):
            host, gpu = self.needs(stage, state, weights, zero_init)
            options = f"offload_optimizer={'cpu' if state else 'none'}"
            if stage == 3:
                options += (
                    f", offload_param={'cpu' if weights else 'none'}, zero_init={zero_init:d}"
                )
            print(f"{host / 2**30:8.2f} GiB | {gpu / 2**30:7.2f} GiB | {options}")


def _count(name: str, value: object) -> int:
    return int(value_types.checked(f"`{name}`", value_types.whole(1, 2**56), value))


def _spec(name: str, numel: int, trainable: bool = True, unit: int = 0) -> dict[str, Any]:
    dtype = ParamType(torch.bfloat16)
    return {"name": name, "type": dtype, "numel": numel, "trainable": trainable, "unit": unit}


def _live(model: nn.Module) -> list[dict[str, Any]]:
    units = find_units(model, Leaves()).of_params
    named = [(name, param) for name, param in model.named_parameters() if param.numel()]
    if not named:
        raise ValueError("the model has no parameters")
    return [_spec(name, p.numel(), p.requires_grad, units[id(p)]) for name, p in named]


def _cold(total_params: float, largest_layer_params: float | None = None) -> list[dict[str, Any]]:
    """Layers that are all as large as the largest."""
    total = _count("total_params", total_params)
    size = -(-total // _ASSUMED_LAYERS)
    if largest_layer_params is not None:
        size = max(_count("largest_layer_params", largest_layer_params), -(-total // _MOST_LAYERS))
    return [_spec(f"layer{at}", min(size, total - at)) for at in range(0, total, size)]


def estimate_zero2_model_states_mem_needs(
    total_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    cpu_offload: bool = True,
    additional_buffer_factor: float = 1.5,
) -> tuple[int, int]:
    """The bytes of a host and of a GPU."""
    job = _Job(_cold(total_params), num_gpus_per_node, num_nodes, additional_buffer_factor)
    return job.needs(2, cpu_offload, False, False)


def estimate_zero2_model_states_mem_needs_all_live(
    model: nn.Module,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    """Prints them for each choice of offload. The model may be on the meta device."""
    _Job(_live(model), num_gpus_per_node, num_nodes, additional_buffer_factor).print(2)


def estimate_zero2_model_states_mem_needs_all_cold(
    total_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    """The same from the model's size."""
    _Job(_cold(total_params), num_gpus_per_node, num_nodes, additional_buffer_factor).print(2)


def estimate_zero3_model_states_mem_needs(
    total_params: float,
    largest_layer_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    cpu_offload: bool = True,
    cpu_offload_params: bool = True,
    zero_init: bool = True,
    additional_buffer_factor: float = 1.5,
) -> tuple[int, int, int]:
    """The bytes of a host, of a GPU, and of the largest layer with its gradient."""
    params = _cold(total_params, largest_layer_params)
    job = _Job(params, num_gpus_per_node, num_nodes, additional_buffer_factor)
    needs = job.needs(3, cpu_offload, cpu_offload and cpu_offload_params, zero_init)
    return *needs, 4 * int(largest_layer_params)


def estimate_zero3_model_states_mem_needs_all_live(
    model: nn.Module,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    """Prints the first two for each choice of offload. The model may be on the meta device."""
    _Job(_live(model), num_gpus_per_node, num_nodes, additional_buffer_factor).print(3)


def estimate_zero3_model_states_mem_needs_all_cold(
    total_params: float,
    largest_layer_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    """The same from the model's sizes."""
    params = _cold(total_params, largest_layer_params)
    _Job(params, num_gpus_per_node, num_nodes, additional_buffer_factor).print(3)
