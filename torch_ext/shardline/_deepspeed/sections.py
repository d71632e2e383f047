"""DeepSpeed's config classes, which show a checked config as attributes.

They are for scripts that read them. An engine takes the config itself.
"""

import enum
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch.distributed as dist

from shardline import _native
from shardline._config import keys as config_keys
from shardline._config.config import Config, ConfigSource
from shardline._config.schema import KEYS
from shardline._config.zero_schema import OFFLOADS
from shardline._deepspeed.monitors.config import monitor_config_of
from shardline._deepspeed.parallelism import Parallelism
from shardline._util.logging import logger

_ZERO = "zero_optimization"
# Keys without effect have no default in the schema. For those that are not false, DeepSpeed's.
_IDLE_DEFAULTS = {
    **{
        f"{_ZERO}.{name}": True
        for name in (
            *("contiguous_gradients", "reduce_scatter", "allgather_partitions"),
            *("use_multi_rank_bucket_allreduce", "ignore_unused_parameters"),
            *("load_from_fp32_weights", "memory_efficient_linear", "override_module_apply"),
        )
    },
    f"{_ZERO}.allgather_bucket_size": 500_000_000,
    f"{_ZERO}.sub_group_size": 1_000_000_000,
    f"{_ZERO}.stage3_prefetch_bucket_size": 50_000_000,
    f"{_ZERO}.stage3_max_reuse_distance": 1_000_000_000,
    f"{_ZERO}.stage3_module_granularity_threshold": 0,
    f"{_ZERO}.offload_optimizer.buffer_count": 4,
    f"{_ZERO}.offload_optimizer.ratio": 1.0,
    f"{_ZERO}.offload_optimizer.cpuadam_cores_perc": 0.8,
    f"{_ZERO}.offload_param.buffer_count": 5,
    f"{_ZERO}.offload_param.buffer_size": 100_000_000,
    f"{_ZERO}.offload_param.max_in_cpu": 1_000_000_000,
}


class OffloadDeviceEnum(enum.StrEnum):
    none = enum.auto()
    cpu = enum.auto()
    nvme = enum.auto()


class _Section:
    """Takes a section's keys as arguments, checks them, and has each as an attribute."""

    _PATH: ClassVar[str]

    def __init__(self, /, **keys: Any) -> None:
        nested: dict[str, Any] = keys
        for name in reversed(self._PATH.split(".")):
            nested = {name: nested}
        self._fill(config_keys.read(nested))

    @classmethod
    def _of(cls, given: Mapping[str, Any]) -> Self:
        section = cls.__new__(cls)
        section._fill(given)
        return section

    def _fill(self, given: Mapping[str, Any]) -> None:
        for path in KEYS:
            section, _, name = path.rpartition(".")
            if section == self._PATH:
                setattr(self, name.removeprefix("stage3_"), _value(given, path))

    def model_dump(self) -> dict[str, Any]:
        return {
            name: value.model_dump() if isinstance(value, _Section) else value
            for name, value in vars(self).items()
        }

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"


def _value(given: Mapping[str, Any], path: str) -> Any:
    key = KEYS[path]
    default = False if key.no_effect or key.refused else key.default
    value = given.get(path, _IDLE_DEFAULTS.get(path, default))
    if value is config_keys.Auto:
        return "auto"
    if path.endswith(".device"):
        return OffloadDeviceEnum(value)
    return list(value) if isinstance(value, tuple) else value


class DeepSpeedZeroOffloadParamConfig(_Section):
    _PATH = f"{_ZERO}.offload_param"


class DeepSpeedZeroOffloadOptimizerConfig(_Section):
    _PATH = f"{_ZERO}.offload_optimizer"

    @property
    def pipeline(self) -> bool:
        return bool(vars(self)["pipeline_read"] or vars(self)["pipeline_write"])


class DeepSpeedZeroLeafModuleConfig(_Section):
    _PATH = f"{_ZERO}.leaf_module"


class DeepSpeedBF16Config(_Section):
    _PATH = "bf16"


class DeepSpeedFP16Config(_Section):
    _PATH = "fp16"


_OFFLOAD_SECTIONS: dict[str, type[_Section]] = {
    "offload_optimizer": DeepSpeedZeroOffloadOptimizerConfig,
    "offload_param": DeepSpeedZeroOffloadParamConfig,
}


class DeepSpeedZeroConfig(_Section):
    """An offload section is None unless it was given."""

    _PATH = _ZERO
    stage: int

    def __init__(self, /, **keys: Any) -> None:
        keys = {k: v.model_dump() if isinstance(v, _Section) else v for k, v in keys.items()}
        super().__init__(**keys)
        for name in OFFLOADS:
            if getattr(self, name) is None and keys.get(name) is not None:
                setattr(self, name, _OFFLOAD_SECTIONS[name]())

    def _fill(self, given: Mapping[str, Any]) -> None:
        super()._fill(given)
        self.overlap_comm = given.get(f"{_ZERO}.overlap_comm", self.stage == 3)
        self.leaf_module = DeepSpeedZeroLeafModuleConfig._of(given)
        for name, kind in _OFFLOAD_SECTIONS.items():
            is_given = any(path.startswith(f"{kind._PATH}.") for path in given)
            setattr(self, name, kind._of(given) if is_given else None)


class DeepSpeedConfig:
    """Checks a config as `initialize` does. Its keys at the top level are attributes."""

    def __init__(self, config: ConfigSource, mpu: Any = None, mesh_device: Any = None) -> None:
        self.global_rank, self.world_size = _rank_and_size()
        parallelism = Parallelism(config, mpu)
        if dist.is_initialized():
            self.world_size = parallelism.find_mesh(None, mesh_device).samples
        read = Config(parallelism.config, self.world_size, is_job=True)
        given = read.given | dict.fromkeys(read.auto, config_keys.Auto)
        for path, key in KEYS.items():
            if "." not in path and not key.is_feature:
                setattr(self, path, read[path] if key.meaning else _value(given, path))
        self.zero_config = DeepSpeedZeroConfig._of(given)
        self.zero_optimization_stage = read[f"{_ZERO}.stage"]
        self.zero_enabled = self.zero_optimization_stage > 0
        self.bfloat16_config = DeepSpeedBF16Config._of(given)
        self.float16_config = DeepSpeedFP16Config._of(given)
        self.bfloat16_enabled, self.fp16_enabled = read["bf16.enabled"], read["fp16.enabled"]
        self.torch_autocast_enabled = read["torch_autocast.enabled"]
        self.torch_autocast_dtype = read["torch_autocast.dtype"]
        self.monitor_config = monitor_config_of(read)
        self.optimizer_name = read.optimizer_name()
        self.optimizer_params = read.section("optimizer.params") or None
        self.scheduler_name = read["scheduler.type"]
        self.scheduler_params = read.section("scheduler.params") or None

    def print(self, name: str) -> None:
        settings = (
            f"  {key} = {value}" for key, value in sorted(vars(self).items()) if key[0] != "_"
        )
        logger.info("%s:\n%s", name, "\n".join(settings))


def _rank_and_size() -> tuple[int, int]:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    tasks = _native.find_tasks()
    return tasks.rank, tasks.size


def get_bfloat16_config(param_dict: Mapping[str, Any]) -> DeepSpeedBF16Config:
    return DeepSpeedBF16Config._of(_read(param_dict, "bf16", "bfloat16"))


def get_float16_config(param_dict: Mapping[str, Any]) -> DeepSpeedFP16Config:
    return DeepSpeedFP16Config._of(_read(param_dict, "fp16"))


def get_gradient_clipping(param_dict: Mapping[str, Any]) -> Any:
    return _value(_read(param_dict, "gradient_clipping"), "gradient_clipping")


def _read(config: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return config_keys.read({name: config[name] for name in names if name in config})
