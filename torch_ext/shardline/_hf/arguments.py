"""Makes `deepspeed=` in a class of training arguments mean Shardline."""

import datetime
import os
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from shardline._config.config import Config
from shardline._config.schema import MOST_TIMEOUT_S
from shardline._hf import loading
from shardline._hf.config import TrainerConfig, is_given, nested
from shardline._job.distributed import init_distributed
from shardline._job.gpu import gpu_by_default, unusable_accelerator
from shardline._job.launcher import LOOPBACK
from shardline._util.paths import expand

if TYPE_CHECKING:
    _Arguments = Any
else:
    _Arguments = object

_REFUSED = {
    "fsdp": "Shardline does the sharding",
    "auto_find_batch_size": "ranks would run out of memory one by one; see `shardline plan`",
    "save_on_each_node": "checkpoints need a directory that all ranks share",
    "parallelism_config": "all ranks are data-parallel",
}


class ArgumentsMixin(_Arguments):  # type: ignore[misc]
    """Goes before transformers.TrainingArguments, or a subclass, among a class's bases."""

    _shardline: TrainerConfig | None = None

    @property
    def deepspeed_plugin(self) -> Any:
        """Every Trainer reads it first, and one without our mixin would ignore the config."""
        if self._shardline and not self._shardline.has_trainer:
            loading.end()
            raise ValueError(
                "these arguments need shardline.hf.Trainer, or a Trainer with its TrainerMixin"
            )
        return self.__dict__.get("deepspeed_plugin")

    @deepspeed_plugin.setter
    def deepspeed_plugin(self, plugin: Any) -> None:
        self.__dict__["deepspeed_plugin"] = plugin

    @property
    def _timeout_s(self) -> float:
        return float(min(self.ddp_timeout, MOST_TIMEOUT_S))

    def __getstate__(self) -> dict[str, Any]:
        """A checkpoint has them as `training_args.bin`, which must name no private class."""
        config = self._shardline
        return vars(self) | {"_shardline": config and (nested(config.values), config.has_trainer)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if isinstance(stored := state.get("_shardline"), tuple):
            self._shardline = TrainerConfig(stored[0])
            self._shardline.has_trainer = stored[1]

    def __post_init__(self) -> None:
        source = self.deepspeed  # type: ignore[has-type]
        if not source:
            loading.end()
            super().__post_init__()
            return
        for name, reason in _REFUSED.items():
            if getattr(self, name, None):
                raise ValueError(f"`{name}` cannot be used with `deepspeed`: {reason}")
        config = TrainerConfig(source)
        if self.output_dir is not None:
            expand(self.output_dir, "`output_dir`")  # transformers would take a URL for a folder.
        self._start_ranks(config)
        self.deepspeed = None  # Or transformers would look for DeepSpeed.
        try:
            super().__post_init__()
        finally:
            self.deepspeed = source
        if self.world_size != dist.get_world_size():
            raise RuntimeError(
                f"Accelerate sees {self.world_size} of the {dist.get_world_size()} ranks. Create "
                "the training arguments before any Accelerator or PartialState"
            )
        self._shardline = config
        config.check_sections(self)
        filled = nested(config.filled(self))
        Config(filled, self.world_size)  # Raises now, and not after the model has been loaded.
        if config.shards_weights:
            loading.begin(filled)
        else:
            loading.end()

    def _start_ranks(self, config: TrainerConfig) -> None:
        on_cpu = config.values.get("shardline.transport") in ("shm", "gloo")
        self.use_cpu: bool
        if self.use_cpu and not on_cpu and (gpu_by_default() or unusable_accelerator()):
            config.values["shardline.transport"] = "gloo"
        self.use_cpu = self.use_cpu or on_cpu or not gpu_by_default()
        if is_given(self, "ddp_timeout"):  # The process group may be older than the arguments.
            config.values.setdefault("shardline.timeout_s", self._timeout_s)
        timeout = datetime.timedelta(seconds=self._timeout_s)
        init_distributed(self.ddp_backend, verbose=False, timeout=timeout)
        # Accelerate goes by these.
        os.environ.setdefault("MASTER_ADDR", LOOPBACK)  # It insists, and has no use for it now.
        os.environ.setdefault("RANK", str(dist.get_rank()))
        os.environ.setdefault("WORLD_SIZE", str(dist.get_world_size()))
        os.environ.setdefault("LOCAL_RANK", str(dist.get_node_local_rank(dist.get_rank())))
