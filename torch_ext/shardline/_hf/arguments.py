"""Makes `deepspeed=` in a class of training arguments mean Shardline."""

import datetime
import os
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
import transformers
from accelerate.utils import DeepSpeedPlugin
from transformers.integrations import deepspeed as integration

from shardline._alias.finder import install
from shardline._config.config import Config
from shardline._hf import loading
from shardline._hf.config import TrainerConfig, nested, refuse_arguments, timeout_of
from shardline._job.distributed import init_distributed
from shardline._job.gpu import gpu_by_default
from shardline._job.launcher import LOOPBACK
from shardline._util.paths import expand

if TYPE_CHECKING:
    _Arguments = Any
else:
    _Arguments = object


class ArgumentsMixin(_Arguments):  # type: ignore[misc]
    """Goes before transformers.TrainingArguments, or a subclass, among a class's bases."""

    deepspeed_plugin: Any = None
    _shardline: TrainerConfig | None = None  # As it was written.

    def __getstate__(self) -> dict[str, Any]:
        """A checkpoint has them as `training_args.bin`, which must name no private class."""
        config = self._shardline
        return vars(self) | {"_shardline": config and (nested(config.values),)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if isinstance(stored := state.get("_shardline"), tuple):
            self._shardline = TrainerConfig(stored[0])

    def __post_init__(self) -> None:
        source = self.deepspeed  # type: ignore[has-type]
        if not source:
            loading.end()
            super().__post_init__()
            return
        refuse_arguments(self)
        config = TrainerConfig(source)
        if self.output_dir is not None:
            expand(self.output_dir, "`output_dir`")  # transformers would take a URL for a folder.
        config.follow(self)
        self._start_ranks(config)
        self.deepspeed = None  # transformers reads only strict JSON, and changes the whole process.
        try:
            super().__post_init__()
        finally:
            self.deepspeed = source
        if self.world_size != dist.get_world_size():
            raise RuntimeError(
                f"Accelerate sees {self.world_size} of the {dist.get_world_size()} ranks. Create "
                "the training arguments before any Accelerator or PartialState"
            )
        if conflict := config.conflict(self):
            raise ValueError(f"{conflict}. Remove one")
        filled = nested(config.filled(self))
        # It raises now, and not after the model has been loaded.
        Config(filled, max(self.world_size // config.tensor_size, 1))
        self._shardline = config
        add_plugin(self)
        if config.shards_weights:
            loading.begin(filled)
        else:
            loading.end()

    def _start_ranks(self, config: TrainerConfig) -> None:
        self.use_cpu: bool = self.use_cpu or bool(config.key_for_cpu) or not gpu_by_default()
        timeout = datetime.timedelta(seconds=timeout_of(self))
        init_distributed(self.ddp_backend, verbose=False, timeout=timeout)
        # Accelerate goes by these.
        os.environ.setdefault("MASTER_ADDR", LOOPBACK)  # It insists, and has no use for it now.
        os.environ.setdefault("RANK", str(dist.get_rank()))
        os.environ.setdefault("WORLD_SIZE", str(dist.get_world_size()))
        os.environ.setdefault("LOCAL_RANK", str(dist.get_node_local_rank(dist.get_rank())))


def add_plugin(args: Any) -> None:
    """Gives shardline.hf's arguments what transformers' own have for DeepSpeed."""
    install()
    values = args._shardline.for_plugin(args)
    config = integration.HfTrainerDeepSpeedConfig(nested(values))
    config.trainer_config_process(args)
    args.hf_deepspeed_config, args.deepspeed_plugin = config, DeepSpeedPlugin(hf_ds_config=config)
    args._shardline.note_added(args.deepspeed_plugin, values)
    # Our block shards any model, and transformers' usual loader then reads one weight at a time.
    # That of release 4 cannot fill a sharded model, so there its loader for DeepSpeed stays on.
    if not transformers.__version__.startswith("4."):
        integration.unset_hf_deepspeed_config()
