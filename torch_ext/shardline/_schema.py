"""Every config key that Shardline knows, by its dotted path."""

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Callable
from typing import Any

# A reader returns the value to use, or raises ValueError with what it expected.
Reader = Callable[[Any], Any]

MAX_SIZE = 2**62


@dataclasses.dataclass(frozen=True)
class Key:
    read: Reader
    default: Any = None
    no_effect: str = ""  # Why the key is accepted and changes nothing.
    for_each_rank: bool = False  # Ranks may give different values.


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def _is_number(value: Any) -> bool:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return real and bool(-1e38 < value < 1e38)


def _number(least: float = 0, below: float = math.inf, *, above: bool = False) -> Reader:
    def read(value: Any) -> float:
        if not _is_number(value) or not least <= value < below or (above and value == least):
            bound = "" if below == math.inf else f" and below {below}"
            raise ValueError(f"a number {'above' if above else 'of at least'} {least}{bound}")
        return float(value)

    return read


def _whole(least: int, most: int = 2**31 - 1) -> Reader:
    def read(value: Any) -> int:
        if not _is_number(value) or value != int(value) or not least <= value <= most:
            raise ValueError(f"a whole number from {least} to {most}")
        return int(value)

    return read


def _size(least: int = 0) -> Reader:
    """A count of elements. People compute these, so fractions are dropped."""
    return lambda value: min(int(_number(least)(value)), MAX_SIZE)


def _one_of(*names: str) -> Reader:
    def read(value: Any) -> str:
        if not isinstance(value, str) or value.lower() not in map(str.lower, names):
            raise ValueError(f"one of {', '.join(names)}")
        return value.lower()

    return read


def _stage(value: Any) -> int | str:
    try:
        return "auto" if value == "auto" else int(_whole(0, 3)(value))
    except ValueError as expected:
        raise ValueError(f'{expected}, or "auto"') from None


def _some_of(*names: str) -> Reader:
    def read(value: Any) -> tuple[str, ...]:
        if not isinstance(value, list | tuple) or any(name not in names for name in value):
            raise ValueError(f"a list of some of {', '.join(names)}")
        return tuple(name for name in names if name in value)

    return read


def _betas(value: Any) -> tuple[float, float]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("a list of two numbers")
    return _number(0, 1)(value[0]), _number(0, 1)(value[1])


def _directory(value: Any) -> str | None:
    if value is None:
        return None
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or not path.isprintable():
        raise ValueError("the path of a directory")
    return os.path.abspath(os.path.expanduser(path))


def _bytes(value: Any) -> int:
    pattern = r"\s*(\d+\.?\d*(?:e\d\d?)?)\s*(?:([kmgt])(i?)b|b)?\s*"
    if isinstance(value, str) and (match := re.fullmatch(pattern, value.lower())):
        power = " kmgt".index(match[2] or " ")
        value = float(match[1]) * (1024 if match[3] else 1000) ** power
    if not _is_number(value) or value < 0:
        raise ValueError('a number of bytes, or a size such as "20GiB" or "500MB"')
    return min(int(value), MAX_SIZE)


_POSITIVE = _number(above=True)
_ALWAYS = "Shardline always does this"
_CHUNKS = "state streams in chunks, which shardline.memory_budget bounds"

_ORDERED = "events order all work; engine.record_timeline() shows it"
_REAL = "profiles come from real steps, and not from copies of inputs"
_FREED = "the compiled backward pass frees each input after its last use"

# The passes that only deepcompile runs, and those of the planner.
GRAPH_PASSES = ("recompute", "reduce", "order", "gather")
PLANNER_PASSES = ("prefetch", "keep", "defer")

# The offload sections of zero_optimization, each with the first stage that it applies to.
OFFLOADS = {"offload_optimizer": 1, "offload_param": 3}


# For each, the key that lets the planner bring back what there is room for.
MOVABLE = {
    "offload_optimizer": "compile.offload_opt_states",
    "offload_param": "compile.offload_parameters",
}


def _offload(name: str, **own: Key) -> dict[str, Key]:
    keys = {
        "device": Key(_one_of("none", "cpu", "nvme"), "none"),
        "nvme_path": Key(_directory, for_each_rank=True),
        "buffer_count": Key(_whole(0), no_effect=_CHUNKS),
        "pin_memory": Key(_flag, no_effect="what travels to or from a GPU is always pinned"),
    }
    return {f"zero_optimization.{name}.{key}": value for key, value in (keys | own).items()}


KEYS: dict[str, Key] = {
    "train_batch_size": Key(_whole(1)),
    "train_micro_batch_size_per_gpu": Key(_whole(1)),
    "gradient_accumulation_steps": Key(_whole(1)),
    "gradient_clipping": Key(_number(), 1.0),
    "prescale_gradients": Key(_flag, False),
    "gradient_predivide_factor": Key(_POSITIVE, 1.0),
    "steps_per_print": Key(_whole(1, MAX_SIZE)),
    "zero_allow_untested_optimizer": Key(_flag, no_effect="only tested optimizers are accepted"),
    "optimizer.type": Key(_one_of("Adam", "AdamW", "SGD")),
    "optimizer.params.lr": Key(_number()),
    "optimizer.params.weight_decay": Key(_number()),
    "optimizer.params.maximize": Key(_flag),
    "optimizer.params.betas": Key(_betas),
    "optimizer.params.eps": Key(_number()),
    "optimizer.params.bias_correction": Key(_flag),
    "optimizer.params.adam_w_mode": Key(_flag),
    "optimizer.params.torch_adam": Key(_flag),
    "optimizer.params.momentum": Key(_number()),
    "optimizer.params.dampening": Key(_number()),
    "optimizer.params.nesterov": Key(_flag),
    "bf16.enabled": Key(_flag, False),
    "fp16.enabled": Key(_flag, False),
    "fp16.auto_cast": Key(_flag, False),
    "fp16.loss_scale": Key(_number(), 0.0),
    "fp16.initial_scale_power": Key(_whole(0, 126), 16),
    "fp16.loss_scale_window": Key(_whole(1), 1000),
    "fp16.hysteresis": Key(_whole(1), 2),
    "fp16.consecutive_hysteresis": Key(_flag, False),
    "fp16.min_loss_scale": Key(_POSITIVE, 1.0),
    "zero_optimization.stage": Key(_stage, 0),
    "zero_optimization.reduce_bucket_size": Key(_size(1), 500_000_000),
    "zero_optimization.stage3_prefetch_bucket_size": Key(_size(), 50_000_000),
    "zero_optimization.stage3_max_live_parameters": Key(_size(), 1_000_000_000),
    "zero_optimization.stage3_param_persistence_threshold": Key(_size(), 100_000),
    "zero_optimization.stage3_model_persistence_threshold": Key(_size(), MAX_SIZE),
    "zero_optimization.stage3_max_reuse_distance": Key(
        _size(), no_effect="a weight stays gathered if its next use is within the prefetch size"
    ),
    "zero_optimization.stage3_gather_16bit_weights_on_model_save": Key(
        _flag, no_effect="save_16bit_model always saves, and gathers one weight at a time"
    ),
    "zero_optimization.overlap_comm": Key(_flag, no_effect=_ALWAYS),
    "zero_optimization.contiguous_gradients": Key(_flag, no_effect=_ALWAYS),
    "zero_optimization.reduce_scatter": Key(_flag, no_effect=_ALWAYS),
    "zero_optimization.allgather_partitions": Key(_flag, no_effect=_ALWAYS),
    "zero_optimization.allgather_bucket_size": Key(_size(), no_effect="weights gather in place"),
    "zero_optimization.sub_group_size": Key(_size(), no_effect="the update needs no buffers"),
    "zero_optimization.round_robin_gradients": Key(
        _flag, no_effect="every bucket is divided evenly among the ranks"
    ),
    **_offload(
        "offload_optimizer",
        pipeline_read=Key(_flag, no_effect=_ALWAYS),
        pipeline_write=Key(_flag, no_effect=_ALWAYS),
        fast_init=Key(_flag, no_effect="new state takes no time to write"),
        ratio=Key(_number(), no_effect="all of the optimizer's state is offloaded"),
        super_offload=Key(_flag, no_effect="the host's update is the same on every machine"),
        cpuadam_cores_perc=Key(_number(), no_effect="each rank takes its share of the processors"),
    ),
    **_offload(
        "offload_param",
        buffer_size=Key(_size(), no_effect=_CHUNKS),
        max_in_cpu=Key(_size(), no_effect="all sharded weights rest on the device that is named"),
    ),
    "aio.block_size": Key(_whole(1, 2**30)),
    "aio.queue_depth": Key(_whole(1, 4096)),
    "aio.single_submit": Key(_flag),
    "aio.overlap_events": Key(_flag),
    "aio.intra_op_parallelism": Key(_whole(1, 256)),
    "aio.use_gds": Key(_flag, no_effect="swapped blocks pass through the host for their checksums"),
    "compile.deepcompile": Key(_flag, False),
    "compile.offload_activation": Key(_flag, False),
    "compile.offload_opt_states": Key(_flag, False),
    "compile.offload_parameters": Key(_flag, False),
    "compile.symmetric_memory": Key(_flag, False),
    "compile.debug_log": Key(_flag, no_effect="TORCH_LOGS=post_grad_graphs shows the graphs"),
    "compile.double_buffer": Key(_flag, no_effect=_ALWAYS),
    "compile.free_activation": Key(_flag, no_effect=_FREED),
    "compile.free_activation_threshold": Key(_size(), no_effect=_FREED),
    "compile.keep_all_input_tensors": Key(_flag, no_effect=_REAL),
    "compile.keep_int_input_tensors": Key(_flag, no_effect=_REAL),
    "compile.offload_activation_pin_memory": Key(_flag, no_effect=_ALWAYS),
    **{
        f"compile.sync_{when}_{what}": Key(_flag, no_effect=_ORDERED)
        for when in ("before", "after")
        for what in ("allgather", "reduce")
    },
    "shardline.disabled_passes": Key(_some_of(*GRAPH_PASSES, *PLANNER_PASSES), ()),
    "shardline.transport": Key(_one_of("auto", "shm", "gloo", "nccl"), "auto"),
    "shardline.timeout_s": Key(_number(0, 1e6, above=True), 600.0),
    "shardline.reproducible": Key(_flag, False),
    "shardline.async_save": Key(_flag, False),
    "shardline.share_memory": Key(_flag),
    "shardline.memory_budget.device": Key(_bytes),
    "shardline.memory_budget.host": Key(_bytes),
}

# Sections that a value such as null, or the device "none", turns off whatever else they hold.
SWITCHABLE = frozenset(
    {"aio", "shardline.memory_budget", *(f"zero_optimization.{name}" for name in OFFLOADS)}
)

# Features of DeepSpeed or of Shardline's design that this release lacks. They are refused unless
# the value turns them off.
UNSUPPORTED = frozenset(
    {
        "activation_checkpointing",
        "amp",
        "bf16.bf16_master_weights_and_grads",
        "bf16.bf16_optimizer_states",
        "communication_data_type",
        "compile.passes",
        "csv_monitor",
        "flops_profiler",
        "fp16.fp16_master_weights_and_grads",
        "optimizer.params.amsgrad",
        "pipeline",
        "scheduler",
        "sparse_gradients",
        "tensor_parallel",
        "tensorboard",
        "torch_autocast",
        "wall_clock_breakdown",
        "wandb",
        "zero_optimization.cpu_offload",
        "zero_optimization.zero_quantized_gradients",
        "zero_optimization.zero_quantized_weights",
    }
)

REMEDIES = {
    "compile.passes": "remove it; the stage decides which passes run",
    "scheduler": "pass a torch scheduler to initialize as `lr_scheduler`",
    "zero_optimization.cpu_offload": 'write "offload_optimizer": {"device": "cpu"}',
}
