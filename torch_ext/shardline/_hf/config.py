"""Fills a config from the training arguments."""

import copy
import sys
import types
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
import transformers

from shardline._config import file as config_file
from shardline._config import keys as config_keys
from shardline._config.keys import Auto
from shardline._config.monitor_schema import MONITORS
from shardline._config.schema import MOST_TIMEOUT_S
from shardline._job import elastic
from shardline._job.gpu import gpu_by_default, unusable_accelerator
from shardline._util.logging import logger

# transformers derives these from the model's width. Our defaults suit any.
_OWN_DEFAULT = (
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.stage3_prefetch_bucket_size",
    "zero_optimization.stage3_param_persistence_threshold",
)
STATE_KEY = "shardline.optimizer_state"
_FOR_TRAINING = (
    *("optimizer.", "scheduler.", "compile.", *(f"{name}." for name in MONITORS)),
    *(STATE_KEY, "zero_optimization.zero_quantized_gradients"),
)
# The values of `optim` that name another library's optimizer and get a fused one: its type in a
# config, and the bits of its moments.
FUSED_OPTIMS = {
    **dict.fromkeys(
        ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit"), ("adamw", "8bit")
    ),
    **dict.fromkeys(("lion_8bit", "paged_lion_8bit"), ("lion", "8bit")),
    **dict.fromkeys(("lion_32bit", "paged_lion_32bit"), ("lion", "32bit")),
    "paged_adamw_32bit": ("adamw", "32bit"),
}
# For each value of `lr_scheduler_type`, the config's scheduler that does the same.
_SCHEDULERS = {
    "cosine": "warmupcosinelr",
    "constant_with_warmup": "warmuplr",
    "constant": "warmuplr",
}
_STAGE, _TENSOR_SIZE = "zero_optimization.stage", "tensor_parallel.autotp_size"
_NODE_LOCAL = "checkpoint.use_node_local_storage"
# Accelerate's plugin gives these values of its own.
_OVERWRITTEN = (
    "gradient_accumulation_steps",
    "steps_per_print",
    "bf16.enabled",
    "fp16.enabled",
    "fp16.auto_cast",
)
_FOR_CPU = {"shardline.transport": ("shm", "gloo"), "shardline.share_memory": (True,)}
_REFUSED = {
    "fsdp": "Shardline does the sharding",
    "auto_find_batch_size": "ranks would run out of memory one by one; see `shardline plan`",
}

# Stored checkpoints must open, and the `training_args.bin` of older ones has `Auto` in this module.
sys.modules["shardline._config_keys"] = config_keys


class TrainerConfig:
    """Checked values by dotted path."""

    _shared: dict[str, Any] | None = None  # What the plugin's config held after `share`.
    model_tensor_size = 1  # Of a model that came split.

    def __init__(self, source: Any) -> None:
        if isinstance(source, str) and source.lstrip().startswith("{"):
            source = config_file.loads(source)
        found = config_keys.read(
            source if isinstance(source, Mapping) else config_file.load(source)
        )
        self.values = {p: v for p, v in found.items() if v is not Auto or p not in _OWN_DEFAULT}

    @classmethod
    def of(cls, args: Any) -> "TrainerConfig":
        """That of the arguments' plugin, less what transformers and Accelerate have filled in."""
        refuse_arguments(args)
        config, written = cls(args.deepspeed_plugin.deepspeed_config), vars(args).get("_shardline")
        for path, value in vars(args.deepspeed_plugin).get("shardline_added", {}).items():
            if config.values.get(path) == value:
                config.values.pop(path, None)
        if written is None and args.deepspeed:
            written = cls(args.deepspeed)
        if written is not None:
            config.values = {p: v for p, v in config.values.items() if p not in _OVERWRITTEN} | {
                p: v for p, v in written.values.items() if v in (Auto, "auto") or p in _OVERWRITTEN
            }
        config.follow(args)
        if (key := config.key_for_cpu) and args.device.type == "cuda":
            raise ValueError(
                f"config key {key!r} puts the engine on the CPU, but the Trainer would put its "
                f"batches on {args.device}. Pass `use_cpu=True` to the arguments, or remove the key"
            )
        if (conflict := config.conflict(args)) and args.process_index == 0:
            logger.warning("%s. The config's counts, as in DeepSpeed", conflict)
        return config

    def follow(self, args: Any) -> None:
        """Takes the device, the deadline and the mesh from the arguments.

        It gives them the accumulation of an elastic job, and a config's `use_node_local_storage`.
        """
        self._follow_hosts(args)
        if args.save_on_each_node or self.values.get(_NODE_LOCAL) is True:
            args.save_on_each_node = self.values[_NODE_LOCAL] = True
        if (sizes := getattr(args, "parallelism_config", None)) is not None:
            self._follow_sizes(sizes)
        if args.use_cpu and not self.key_for_cpu and (gpu_by_default() or unusable_accelerator()):
            self.values["shardline.transport"] = "gloo"
        if is_given(args, "ddp_timeout"):  # The process group may be older than the arguments.
            self.values.setdefault("shardline.timeout_s", timeout_of(args))

    def _follow_hosts(self, args: Any) -> None:
        """The user's number of steps is that for the most hosts."""
        if elastic.hosts() is None:
            return
        if "_shardline_window" not in vars(args):
            args._shardline_window = args.gradient_accumulation_steps
            args.gradient_accumulation_steps = elastic.accumulation_steps(args._shardline_window)
        if self.values.get("gradient_accumulation_steps") == args._shardline_window:
            self.values["gradient_accumulation_steps"] = args.gradient_accumulation_steps

    def _follow_sizes(self, sizes: Any) -> None:
        if dist.is_initialized() and sizes.total_size not in (sizes.tp_size, dist.get_world_size()):
            raise ValueError(
                f"`parallelism_config` is for {sizes.total_size} ranks, but the job has "
                f"{dist.get_world_size()}"
            )
        wanted = {_TENSOR_SIZE: sizes.tp_size} if sizes.tp_size > 1 else {}
        if sizes.dp_replicate_size > 1:
            wanted["shardline.shard_size"] = sizes.dp_shard_size
        for path, size in wanted.items():
            if (given := self.values.setdefault(path, size)) != size:
                raise ValueError(
                    f"config key {path!r} is {given}, but `parallelism_config` has {size}"
                )

    @property
    def tensor_size(self) -> int:
        """How many ranks have the same batch."""
        size = self.values.get(_TENSOR_SIZE)
        return size if isinstance(size, int) and size > 1 else self.model_tensor_size

    def for_plugin(self, args: Any, steps: int | None = None) -> dict[str, Any]:
        """The filled values, with those that Accelerate and TRL take for granted."""
        values = {_STAGE: 0, "bf16.enabled": False, "fp16.enabled": False}
        return values | self.filled(args, steps) | ({_STAGE: 3} if self.shards_weights else {})

    def note_added(self, plugin: Any, values: dict[str, Any]) -> None:
        """Lets `of` tell the keys of the plugin's config that nobody wrote."""
        added = {p: v for p, v in values.items() if p not in self.values and v is not Auto}
        vars(plugin).setdefault("shardline_added", {}).update(added)

    def share(self, plugin: Any, args: Any, steps: int | None = None) -> None:
        """Fills the plugin's config, which TRL starts its other engines with.

        What a script has changed there since the last call, it takes in first.
        """
        if (shared := self._shared) is not None:
            now = TrainerConfig(plugin.deepspeed_config).values
            self.values |= {path: value for path, value in now.items() if shared.get(path) != value}
        self.note_added(plugin, values := self.for_plugin(args, steps))
        config = nested(values, plugin.deepspeed_config)
        for name in (path.partition(".")[2] for path in _OWN_DEFAULT):
            if config["zero_optimization"].get(name) == "auto":
                del config["zero_optimization"][name]
        _note_dtype_of_inputs(plugin.hf_ds_config, args)
        self._shared = copy.deepcopy(TrainerConfig(config).values)

    @property
    def key_for_cpu(self) -> str | None:
        """One whose value needs the CPU."""
        return next((p for p, choices in _FOR_CPU.items() if self.values.get(p) in choices), None)

    @property
    def shards_weights(self) -> bool:
        return self.values.get(_STAGE) in (3, "auto")

    def has(self, section: str) -> bool:
        return f"{section}.type" in self.values

    def conflict(self, args: Any) -> str | None:
        """Says so if the arguments and the config ask for different optimizers or schedulers."""
        for section, name in (("optimizer", "optim"), ("scheduler", "lr_scheduler_type")):
            choice = getattr(args, name)
            given, kind = getattr(choice, "value", choice), self.values.get(f"{section}.type")
            is_default = given.startswith(("adamw_torch", "linear")) and given not in FUSED_OPTIMS
            if not isinstance(kind, str) or is_default:
                continue  # The defaults, which say nothing of what the user wants.
            # Other implementations of AdamW differ from it only in speed and memory.
            same = "adamw" if given.startswith(("adamw", "paged_adamw")) else given
            same = FUSED_OPTIMS.get(given, (same,))[0]
            if _SCHEDULERS.get(given, same) != kind.lower():
                return f"config key '{section}.type' is {kind}, but {name} is {given}"
        return None

    def _left_to_arguments(self, args: Any) -> list[str]:
        """The keys that count as "auto" if the config lacks them, since their argument is set."""
        optimizer, scheduler = (
            str(self.values.get(f"{name}.type", "")).lower() for name in ("optimizer", "scheduler")
        )
        has_betas, warms_up = "adam" in optimizer, scheduler.startswith("warmup")
        rows = [
            ("optimizer.params.lr", "learning_rate", optimizer),
            ("optimizer.params.weight_decay", "weight_decay", optimizer),
            ("optimizer.params.betas", "adam_beta1", has_betas),
            ("optimizer.params.betas", "adam_beta2", has_betas),
            ("optimizer.params.eps", "adam_epsilon", has_betas),
            ("scheduler.params.warmup_num_steps", "warmup_steps", warms_up),
            ("scheduler.params.warmup_max_lr", "learning_rate", scheduler == "warmupdecaylr"),
        ]
        return [path for path, name, applies in rows if applies and is_given(args, name)]

    def filled(self, args: Any, steps: int | None = None) -> dict[str, Any]:
        """A value that contradicts the arguments is a ValueError."""
        micro, window = args.per_device_train_batch_size, args.gradient_accumulation_steps
        data_ranks = max(args.world_size // self.tensor_size, 1)
        always: dict[str, tuple[str, Any]] = {
            "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", micro),
            "gradient_accumulation_steps": ("gradient_accumulation_steps", window),
            "train_batch_size": ("their product with the data ranks", micro * window * data_ranks),
            "gradient_clipping": ("max_grad_norm", max(args.max_grad_norm or 0, 0)),
        }
        if_present: dict[str, tuple[str, Any]] = {
            "optimizer.params.lr": ("learning_rate", args.learning_rate),
            "optimizer.params.betas": ("adam_beta1 and 2", (args.adam_beta1, args.adam_beta2)),
            "optimizer.params.eps": ("adam_epsilon", args.adam_epsilon),
            "optimizer.params.weight_decay": ("weight_decay", args.weight_decay),
            "scheduler.params.warmup_max_lr": ("learning_rate", args.learning_rate),
        }
        values = dict.fromkeys(self._left_to_arguments(args), Auto) | self.values
        if (named := FUSED_OPTIMS.get(optim_of(args))) is not None:
            replaced_by = str(values.get("optimizer.type", named[0])).lower()
            if replaced_by == named[0]:
                if_present[STATE_KEY] = (f"that of optim={optim_of(args)!r}", named[1])
                if self.has("optimizer") and named[1] == "8bit":
                    values.setdefault(STATE_KEY, Auto)
        if values.get(STATE_KEY) is Auto and STATE_KEY not in if_present:
            del values[STATE_KEY]
        if values.get("torch_autocast.enabled") is Auto:
            values["torch_autocast.enabled"] = bool(args.fp16 or args.bf16)
        autocast = values.get("torch_autocast.enabled") is True
        for name, dtype in (("fp16", torch.float16), ("bf16", torch.bfloat16)):
            wanted = bool(getattr(args, name) or getattr(args, f"{name}_full_eval"))
            if f"{name}.enabled" not in values:  # `accelerate launch` may have asked for it.
                wanted = wanted or getattr(args, "mixed_precision", None) == name
            if autocast and wanted:
                always["torch_autocast.dtype"] = (name, dtype)
            if not autocast and wanted:
                values.setdefault(f"{name}.enabled", Auto)
            if not autocast or values.get(f"{name}.enabled") is Auto:
                if_present[f"{name}.enabled"] = (name, wanted and not autocast)
        if steps is not None:
            if_present["scheduler.params.total_num_steps"] = ("the number of steps", steps)
            warmup = args.get_warmup_steps(steps)
            if_present["scheduler.params.warmup_num_steps"] = ("warmup_steps", warmup)
        if values.get("scheduler.params.warmup_min_lr") is Auto:
            values["scheduler.params.warmup_min_lr"] = 0

        clashes = []
        for path, (name, value) in (always | if_present).items():
            given = values.get(path, Auto if path in always else value)
            if given is Auto:
                values[path] = value
            elif given != value:
                clashes.append(f"config key {path!r} is {given}, but {name} is {value}")
        if clashes:
            raise ValueError("; ".join(clashes) + '. Write "auto" in the config')
        return values

    def for_training(self, args: Any, steps: int) -> dict[str, Any]:
        values = self.filled(args, steps)
        if values.pop("shardline.async_save", False) and args.process_index == 0:
            logger.warning(
                "config key 'shardline.async_save' has no effect: the Trainer goes on only once "
                "a checkpoint is whole"
            )
        if values.pop("shardline.keep_checkpoints", None):
            raise ValueError(
                "config key 'shardline.keep_checkpoints' is for save_checkpoint. Give the Trainer "
                "`save_total_limit`"
            )
        return nested(values)

    def for_evaluation(self, args: Any) -> dict[str, Any]:
        values = {p: v for p, v in self.filled(args).items() if not p.startswith(_FOR_TRAINING)}
        if not self.shards_weights:
            values = {p: v for p, v in values.items() if not p.startswith("zero_optimization.")}
        return nested(values)


def _note_dtype_of_inputs(config: Any, args: Any) -> None:
    """The Trainer casts float inputs to `config.dtype()`, which is fp32 without a 16-bit section.

    Under DDP they stay as they are, and so they do with None. The arguments must still pickle.
    """
    vars(config).pop("dtype", None)
    config.trainer_config_process(args)
    if config.dtype() == torch.float32:
        config.dtype = types.NoneType


def refuse_arguments(args: Any) -> None:
    for name, reason in _REFUSED.items():
        if getattr(args, name, None):
            raise ValueError(f"`{name}` cannot be used with `deepspeed`: {reason}")
    sizes = getattr(args, "parallelism_config", None)
    for name in ("cp_size", "sp_size"):
        if (getattr(sizes, name, None) or 1) > 1:
            raise ValueError(
                f"`parallelism_config` cannot have a {name} with `deepspeed`: the Trainer would "
                "not split the sequences. Pass a mesh to shardline.shard in a loop of your own"
            )


def optim_of(args: Any) -> str:
    return str(getattr(args.optim, "value", args.optim))


def timeout_of(args: Any) -> float:
    return float(min(args.ddp_timeout, MOST_TIMEOUT_S))


def is_given(args: Any, name: str) -> bool:
    """Whether an argument departs from its default in transformers."""
    return bool(getattr(args, name) != getattr(transformers.TrainingArguments, name))


def nested(values: dict[str, Any], into: dict[str, Any] | None = None) -> dict[str, Any]:
    config = {} if into is None else into
    for path, value in values.items():
        *sections, name = path.split(".")
        section = config
        for key in sections:
            if not isinstance(section.get(key), dict):
                section[key] = {}
            section = section[key]
        section[name] = "auto" if value is Auto else value
    return config
