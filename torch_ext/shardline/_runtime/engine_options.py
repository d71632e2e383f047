"""Translates a config into the C++ engine's options."""

import enum
from typing import Any

import torch

from shardline._config.config import Config
from shardline._util.bridge import ParamType


class _Reduction(enum.Enum):
    """EngineOptions.Reduction in zero/options.proto."""

    ORDERED = enum.auto()
    LIBRARY = enum.auto()


def initial_loss_scale(config: Config, on_gpu: bool) -> float:
    if not config.scales_loss(on_gpu):
        return 1.0
    return float(config["fp16.loss_scale"] or 2 ** config["fp16.initial_scale_power"])


def engine_options(config: Config, world_size: int, on_gpu: bool) -> dict[str, Any]:
    def zero(name: str) -> Any:
        return config[f"zero_optimization.{name}"]

    reproducible = config["shardline.reproducible"]
    divisor = world_size if config["prescale_gradients"] else config["gradient_predivide_factor"]
    travels_in = config["communication_data_type"]
    # NCCL would also sum in 16 bits.
    library = (
        on_gpu and not reproducible and (travels_in in (None, torch.float32) or not zero("stage"))
    )
    rounding = {} if library or not travels_in else {"communication_type": ParamType(travels_in)}
    return rounding | {
        "stage": zero("stage"),
        "passes": config["gradient_accumulation_steps"],
        "reduction": _Reduction.LIBRARY if library else _Reduction.ORDERED,
        "bf16_masters": config["bf16.enabled"] and config["bf16.bf16_master_weights_and_grads"],
        "bf16_moments": config["bf16.enabled"] and config["bf16.bf16_optimizer_states"],
        "reproducible": reproducible,
        "persistence_threshold": zero("stage3_param_persistence_threshold"),
        "persistence_total": zero("stage3_model_persistence_threshold"),
        "prefetch_size": min(
            zero("stage3_prefetch_bucket_size"), zero("stage3_max_live_parameters")
        ),
        "reduce_bucket_size": zero("reduce_bucket_size"),
        "predivide_factor": 1 if reproducible else divisor,
        "max_norm": config["gradient_clipping"],
        "loss_scale": {
            "initial": initial_loss_scale(config, on_gpu),
            "dynamic": config.scales_loss(on_gpu) and config["fp16.loss_scale"] == 0,
            "minimum": config["fp16.min_loss_scale"],
            "window": config["fp16.loss_scale_window"],
            "hysteresis": config["fp16.hysteresis"],
            "consecutive_hysteresis": config["fp16.consecutive_hysteresis"],
        },
    }
