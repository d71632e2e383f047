"""Makes DeepSpeed's module paths importable under `shardline`."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from shardline._deepspeed import schedulers
from shardline._deepspeed.compat import (
    accelerator,
    adam,
    checkpointing,
    comm,
    helpers,
    library_paths,
    zero_to_fp32,
)
from shardline._deepspeed.data_loader import DeepSpeedDataLoader, RepeatingLoader
from shardline._deepspeed.engine import DeepSpeedEngine
from shardline._deepspeed.monitors.paths import MONITOR_PATHS
from shardline._util.public import claim_classes


def _of(module: ModuleType, *names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names or module.__all__}


def install(utils: ModuleType, zero: ModuleType) -> None:
    """Takes the public modules of those names, whose members have further paths."""
    modules: dict[str, dict[str, Any]] = {
        "accelerator": _of(accelerator),
        "checkpointing": _of(checkpointing),
        "comm": _of(comm),
        "moe": {},
        "moe.utils": _of(
            helpers, "is_moe_param", "split_params_into_different_moe_groups_for_optimizer"
        ),
        **MONITOR_PATHS,
        "ops.adam": _of(adam),
        "runtime": {},
        "runtime.activation_checkpointing": {},
        "runtime.activation_checkpointing.checkpointing": _of(checkpointing),
        "runtime.dataloader": {
            "DeepSpeedDataLoader": DeepSpeedDataLoader,
            "RepeatingLoader": RepeatingLoader,
        },
        "runtime.engine": {"DeepSpeedEngine": DeepSpeedEngine},
        "runtime.lr_schedules": schedulers.SCHEDULES,
        "runtime.utils": _of(helpers, "see_memory_usage"),
        "runtime.zero": _of(zero),
        "runtime.zero.partition_parameters": _of(zero),
        "utils.logging": _of(utils, "logger", "log_dist"),
        "utils.zero_to_fp32": _of(zero_to_fp32),
    }
    for path, members in library_paths.MEMBERS.items():
        modules[path] = modules.get(path, {}) | members
    for path, members in modules.items():
        parent, _, name = f"shardline.{path}".rpartition(".")
        module = sys.modules[f"{parent}.{name}"] = ModuleType(f"{parent}.{name}")
        vars(module).update(members, __all__=sorted(members), __path__=[])
        module.__spec__ = ModuleSpec(module.__name__, None, is_package=True)  # For find_spec.
        setattr(sys.modules[parent], name, module)
        claim_classes(module)
