"""Lets a config stand for those flags of `shardline plan` that the command line does not have."""

import argparse
from typing import Any

from shardline._cli.optimizer_state import OPTIMIZERS
from shardline._config import file as config_file
from shardline._config import keys as config_keys
from shardline._config.schema import key_at

_ZERO = "zero_optimization."
_FLAGS = {
    f"{_ZERO}stage": "stage",
    "train_micro_batch_size_per_gpu": "micro_batch_size",
    "gradient_accumulation_steps": "accumulation_steps",
    "train_batch_size": "global_batch_size",
    "optimizer.type": "optimizer",
    "shardline.optimizer_state": "optimizer_state",
    "bf16.bf16_master_weights_and_grads": "no_master_weights",
    f"{_ZERO}zero_quantized_weights": "quantized_weights",
    f"{_ZERO}zero_quantized_gradients": "quantized_gradients",
    f"{_ZERO}zero_hpz_partition_size": "hpz_partition_size",
    f"{_ZERO}mics_shard_size": "shard_size",
    "shardline.shard_size": "shard_size",
    "shardline.disabled_passes": "disabled_passes",
    "shardline.memory_budget.device": "device_memory",
    "shardline.memory_budget.host": "host_memory",
}
# The flags that settle the same thing, so that any of them on the command line outranks the key.
_RIVALS = {
    "accumulation_steps": ("global_batch_size",),
    "global_batch_size": ("accumulation_steps",),
    "shard_size": ("mesh",),
    "hpz_partition_size": ("mesh",),
}
_ADAMS = ("adam", "fusedadam", "deepspeedcpuadam")
# These change neither memory nor time.
_IRRELEVANT = ("optimizer.params.", "scheduler.", "fp16.", "gradient_clipping", "steps_per_print")


def read_config(args: argparse.Namespace) -> dict[str, Any]:
    return {} if args.config is None else config_keys.read(config_file.load(args.config))


def dropped_keys(found: dict[str, Any], config: dict[str, Any]) -> list[str]:
    """Those of `found` to which the command's own `config` gives another value, or none."""
    kept = config_keys.read(config) if found else {}
    return [path for path, value in found.items() if value != kept.get(path, key_at(path).default)]


def take_config(args: argparse.Namespace, found: dict[str, Any]) -> list[str]:
    """Fills in `args`, and returns the keys that would matter and that no flag stands for."""
    if args.config is None:
        return []
    given = {path: value for path, value in found.items() if value is not config_keys.Auto}
    halves = [name for name in ("bf16", "fp16") if given.pop(f"{name}.enabled", False)]
    if len(halves) > 1:
        raise ValueError("config keys 'fp16.enabled' and 'bf16.enabled' cannot both be true")
    if not any(found.get(f"{name}.enabled") is config_keys.Auto for name in ("bf16", "fp16")):
        halves.append("fp32")
    args.dtype = args.dtype or next(iter(halves), None)
    if "gradient_accumulation_steps" in given:
        given.pop("train_batch_size", None)  # It follows from the ranks.
    if f"{_ZERO}stage" not in found:
        given[f"{_ZERO}stage"] = 0

    typed = {flag for flag, value in vars(args).items() if value is not None}
    left = []
    for path, value in given.items():
        flag = _FLAGS.get(path)
        if flag is None or value == "host":
            key = key_at(path)
            is_idle = key.no_effect or path.startswith(_IRRELEVANT) or value == key.default
            left += [] if is_idle else [path]
        elif typed.isdisjoint((flag, *_RIVALS.get(flag, ()))):
            setattr(args, flag, _as_flag(flag, path, value))
    return left


def _as_flag(flag: str, path: str, value: Any) -> Any:
    if flag == "stage":
        if value == 0:
            raise ValueError("the config's stage is 0, which is not priced: give --stage")
        return str(value)
    if flag == "optimizer":
        name = "adamw" if value.lower() in _ADAMS else value.lower()
        if name not in OPTIMIZERS:
            raise ValueError(
                f"config key {path!r} is {value!r}, whose state is not known. Give the nearest "
                f"--optimizer of {', '.join(OPTIMIZERS)}"
            )
        return name
    return value
