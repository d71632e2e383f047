"""Makes DeepSpeed's module paths importable under `shardline`."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch.optim import Optimizer

from shardline._config.config import DeepSpeedConfigError
from shardline._deepspeed import memory, schedulers, sections
from shardline._deepspeed.compat import (
    accelerator,
    adam,
    checkpointing,
    comm,
    estimators,
    helpers,
    library_functions,
    lion,
    muon,
    zero_to_fp32,
)
from shardline._deepspeed.data_loader import DeepSpeedDataLoader, RepeatingLoader
from shardline._deepspeed.engine import DeepSpeedEngine
from shardline._deepspeed.errors import missing_names_of
from shardline._deepspeed.monitors import base, config, files, master, services
from shardline._util.public import claim_classes


def _of(module: ModuleType, *names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names or module.__all__}


def install(utils: ModuleType, zero: ModuleType) -> None:
    """Takes the public modules of those names, whose members have further paths."""
    offloads = _of(
        sections,
        "DeepSpeedZeroOffloadOptimizerConfig",
        "DeepSpeedZeroOffloadParamConfig",
        "OffloadDeviceEnum",
    )
    modules: dict[str, dict[str, Any]] = {
        "accelerator": _of(accelerator),
        "checkpoint": {},
        "checkpoint.utils": _of(library_functions, "clone_tensors_for_torch_save"),
        "checkpointing": _of(checkpointing),
        "comm": _of(comm),
        "launcher": {},
        "launcher.runner": {"DEEPSPEED_ENVIRONMENT_NAME": ".deepspeed_env"},
        "moe": {},
        "moe.utils": _of(
            helpers, "is_moe_param", "split_params_into_different_moe_groups_for_optimizer"
        ),
        "monitor": {},
        "monitor.comet": _of(services, "CometMonitor"),
        "monitor.config": _of(config, "DeepSpeedMonitorConfig", "get_monitor_config"),
        "monitor.csv_monitor": _of(files, "csvMonitor"),
        "monitor.monitor": _of(base, "Monitor") | _of(master, "MonitorMaster"),
        "monitor.tensorboard": _of(files, "TensorBoardMonitor"),
        "monitor.wandb": _of(services, "WandbMonitor"),
        "ops.adagrad": _of(adam, "DeepSpeedCPUAdagrad"),
        "ops.adam": _of(adam),
        "ops.lion": _of(lion),
        "runtime": {},
        "runtime.activation_checkpointing": {},
        "runtime.activation_checkpointing.checkpointing": _of(checkpointing),
        "runtime.base_optimizer": {"DeepSpeedOptimizer": Optimizer},
        "runtime.config": _of(sections, "DeepSpeedConfig", "get_gradient_clipping")
        | {"DeepSpeedConfigError": DeepSpeedConfigError},
        "runtime.dataloader": {
            "DeepSpeedDataLoader": DeepSpeedDataLoader,
            "RepeatingLoader": RepeatingLoader,
        },
        "runtime.engine": {"DeepSpeedEngine": DeepSpeedEngine},
        "runtime.lr_schedules": {
            **schedulers.SCHEDULES,
            "VALID_LR_SCHEDULES": list(schedulers.SCHEDULES),
        },
        "runtime.precision_config": _of(
            sections,
            "DeepSpeedBF16Config",
            "DeepSpeedFP16Config",
            "get_bfloat16_config",
            "get_float16_config",
        ),
        "runtime.utils": _of(helpers, "see_memory_usage"),
        "runtime.zero": _of(zero),
        "runtime.zero.config": _of(sections, "DeepSpeedZeroConfig") | offloads,
        "runtime.zero.leaf_module_config": _of(sections, "DeepSpeedZeroLeafModuleConfig")
        # Any module may hold experts here, so none is a leaf by default.
        | {f"DEFAULT_LEAF_MODULE_{kind}": [] for kind in ("CLASSES", "NAMES", "NAME_SUFFIXES")},
        "runtime.zero.mics": _of(zero, "MiCS_Init"),
        "runtime.zero.muon": {},
        "runtime.zero.muon.muon_optimizer": _of(muon),
        "runtime.zero.muon.original_muon": _of(muon),
        "runtime.zero.offload_config": offloads | _of(memory, "OffloadStateTypeEnum"),
        "runtime.zero.partition_parameters": _of(zero)
        | _of(library_functions, "zero_wrapper_for_fp_tensor_constructor"),
        "runtime.zero.stage3": _of(estimators, *estimators.STAGE_3),
        "runtime.zero.stage_1_and_2": _of(estimators, *estimators.STAGE_2),
        "runtime.zero.tiling": _of(zero, "TiledLinear"),
        "utils.logging": _of(utils, "logger", "log_dist"),
        "utils.zero_to_fp32": _of(zero_to_fp32),
    }
    for path, members in modules.items():
        parent, _, name = f"shardline.{path}".rpartition(".")
        module = sys.modules[f"{parent}.{name}"] = ModuleType(f"{parent}.{name}")
        vars(module).update(members, __all__=sorted(members), __path__=[])
        module.__spec__ = ModuleSpec(module.__name__, None, is_package=True)  # For find_spec.
        setattr(sys.modules[parent], name, module)
        claim_classes(module)
    for path in (*modules, "ops", "ops.op_builder", "utils", "zero"):
        module = sys.modules[f"shardline.{path}"]
        vars(module)["__getattr__"] = missing_names_of(module)
