"""`zero.Init`: checks DeepSpeed's arguments, and turns them into the settings of a block."""

import contextlib
import enum
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardline._config import file as config_file
from shardline._config.config import Config, ConfigSource
from shardline._deepspeed.parallelism import dimensions_of
from shardline._init.block import Settings, block, say_once
from shardline._init.construction import Construction
from shardline._job.default_group import default_timeout_s
from shardline._job.distributed import init_distributed
from shardline._session.meshes import find_mesh
from shardline._util.bridge import PARAM_DTYPES


class DeepSpeedTensorOverride(enum.Enum):
    """What `Init` may change about a parameter. It never changes the device."""

    dtype = 1
    device = 2


_OVERRIDES = [DeepSpeedTensorOverride.dtype, DeepSpeedTensorOverride.device]
_OFFLOAD = "zero_optimization.offload_param"


class Init(contextlib.ContextDecorator):
    """Shards each parameter as a module registers it, so that the model is never whole.

    Every rank enters the block and builds the same model. It gets the values that plain
    construction gives on rank 0. The shards rest in host memory, or on disk if `remote_device` or
    the config's `offload_param` says "nvme". `dtype`, or else the config's bf16 or fp16, casts the
    parameters when the block ends. With `module`, the call itself shards a model that exists.

    With `data_parallel_group` or `mpu`, only the ranks of that group build this model.

    Bad or differing arguments raise ValueError on every rank. In nested blocks the outermost one's
    settings hold.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: Any = None,
        mem_efficient_linear: bool = True,
        remote_device: str | torch.device | None = None,
        pin_memory: bool = False,
        config_dict_or_path: ConfigSource | None = None,
        config: ConfigSource | None = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
        zero_param_parallel_group: Any = None,
        zero_quantized_weights: bool = False,
        zero_quantized_nontrainable_weights: bool = False,
        sequence_data_parallel_group: Any = None,
        param_swapper: Any = None,
        tensor_overrides: Sequence[DeepSpeedTensorOverride] = _OVERRIDES,
    ) -> None:
        self.module = module
        self.enabled = enabled
        self._configs = [source for source in (config_dict_or_path, config) if source is not None]
        self._remote_device = "none" if remote_device is None else str(remote_device)
        self._dtype = dtype
        self._overrides = tensor_overrides
        self._groups = {
            "data_parallel_group": data_parallel_group,
            "sequence_data_parallel_group": sequence_data_parallel_group,
        }
        self._mpu = mpu
        self._has_swapper = param_swapper is not None
        self._no_effect: dict[str, str] = {}
        if zero_quantized_weights:
            self._no_effect["zero_quantized_weights"] = (
                "config key 'zero_optimization.zero_quantized_weights' decides, in initialize"
            )
        if zero_quantized_nontrainable_weights:
            self._no_effect["zero_quantized_nontrainable_weights"] = (
                "frozen weights rest in their own type"
            )
        if not mem_efficient_linear:
            self._no_effect["mem_efficient_linear"] = "no function of torch is ever replaced"
        if zero_param_parallel_group is not None:
            self._no_effect["zero_param_parallel_group"] = "initialize makes the second shards"
        if pin_memory:
            self._no_effect["pin_memory"] = "the engine pins what a GPU reads"
        self._exits: list[contextlib.ExitStack] = []
        if enabled and module is not None:
            with self._block() as construction:
                construction.take_all(module)

    def __enter__(self) -> None:
        with contextlib.ExitStack() as stack:
            if self.enabled:
                stack.enter_context(self._block())
            self._exits.append(stack.pop_all())

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._exits.pop().__exit__(kind, error, traceback)

    def _block(self) -> contextlib.AbstractContextManager[Construction]:
        chosen = (self._dtype, self._mpu, *self._groups.values())
        given = bool(self._configs or any(chosen) or self._remote_device != "none")
        init_distributed(verbose=False)
        for name, group in self._groups.items():
            if group == dist.GroupMember.NON_GROUP_MEMBER:  # No other rank expects this one.
                raise ValueError(f"rank {dist.get_rank()} is not in zero.Init's `{name}`")
        ranks: Sequence[int] = range(dist.get_world_size())
        with contextlib.suppress(ValueError):  # `_read_settings` raises it on all of these.
            ranks = self._job_ranks() or ranks
        return block(ranks, self._read_settings, given, default_timeout_s())

    def _job_ranks(self) -> Sequence[int] | None:
        """Those that build the same model, unless all do."""
        groups = {name: group for name, group in self._groups.items() if group is not None}
        if len({id(group) for group in groups.values()}) > 1:
            raise ValueError(f"zero.Init takes {' or '.join(f'`{n}`' for n in groups)}, not both")
        for name, group in groups.items():
            if not isinstance(group, dist.ProcessGroup):
                raise ValueError(f"`{name}` must be a process group, not {type(group).__name__}")
            return dist.get_process_group_ranks(group)
        if self._mpu is None:
            return None
        return find_mesh(None, None, dimensions_of(self._mpu)).data_job_ranks

    def _read_settings(self) -> Settings:
        self._check_arguments()
        source = self._configs[0] if self._configs else {}
        source = source if isinstance(source, Mapping) else config_file.load(source)
        if isinstance(source, Mapping):
            # A library's copy may lack it or not add up yet, and only `initialize` goes by it.
            source = {key: value for key, value in source.items() if key != "train_batch_size"}
            source.setdefault("train_micro_batch_size_per_gpu", 1)
        config = Config(source, 1)
        options, no_effect = config.options, dict(self._no_effect)
        on_disk = "nvme" in (self._remote_device, config[f"{_OFFLOAD}.device"])
        directory = config[f"{_OFFLOAD}.nvme_path"] if on_disk else None
        if on_disk and not directory:
            raise ValueError(
                f"`remote_device` is 'nvme', which needs config key '{_OFFLOAD}.nvme_path'"
            )
        if on_disk and self._remote_device not in ("none", "nvme"):
            no_effect["remote_device"] = "the config keeps weights on the disk"
        elif self._remote_device.startswith("cuda"):
            no_effect["remote_device"] = "shards rest in host memory until initialize"
        dtype = self._dtype or options.param_dtype
        if DeepSpeedTensorOverride.dtype not in self._overrides:
            dtype = None
            if self._dtype:
                no_effect["dtype"] = "`tensor_overrides` leaves it out"
        for name, reason in no_effect.items():
            say_once(f"the argument `{name}` has no effect: {reason}")
        gloo_only = options.transport == "gloo"
        io = options.io_options() if on_disk else {}
        return Settings(dtype, options.timeout_s, gloo_only, directory, io, options.uses_disk())

    def _check_arguments(self) -> None:
        if self._has_swapper:
            raise ValueError("this release does not support zero.Init's argument `param_swapper`")
        self._job_ranks()
        if not isinstance(self.module, nn.Module | None):
            raise ValueError(
                f"`module` must be a torch.nn.Module, not {type(self.module).__name__}. "
                "A config goes in `config_dict_or_path`"
            )
        if len(self._configs) > 1:
            raise ValueError("zero.Init takes `config_dict_or_path` or `config`, not both")
        if self._remote_device.partition(":")[0] not in ("none", "cpu", "nvme", "cuda"):
            raise ValueError(
                f"`remote_device` must be 'cpu' or 'nvme', not {self._remote_device!r}"
            )
        if self._dtype not in (None, *PARAM_DTYPES):
            raise ValueError(
                f"`dtype` must be torch.float32, bfloat16 or float16, not {self._dtype!r}"
            )
        listed = isinstance(self._overrides, list | tuple | set)
        if not listed or any(override not in _OVERRIDES for override in self._overrides):
            raise ValueError("`tensor_overrides` must be a list of zero.DeepSpeedTensorOverride")


class MiCS_Init(Init):
    """`Init`. The shards lie on all ranks until `initialize` divides them by `mics_shard_size`."""
