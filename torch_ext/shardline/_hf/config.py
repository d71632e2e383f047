"""Fills a config from the training arguments."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from shardline._config import file as config_file
from shardline._config import keys as config_keys
from shardline._config.keys import Auto
from shardline._util.logging import logger

# transformers derives these from the model's width. Our defaults suit any.
_OWN_DEFAULT = (
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.stage3_prefetch_bucket_size",
    "zero_optimization.stage3_param_persistence_threshold",
)
_FOR_TRAINING = ("optimizer.", "scheduler.", "tensorboard.", "csv_monitor.", "compile.")
# For each value of `lr_scheduler_type`, the config's scheduler that does the same.
_SCHEDULERS = {
    "cosine": "warmupcosinelr",
    "constant_with_warmup": "warmuplr",
    "constant": "warmuplr",
}

# Stored checkpoints must open, and the `training_args.bin` of older ones has `Auto` in this module.
sys.modules["shardline._config_keys"] = config_keys


class TrainerConfig:
    """Checked values by dotted path."""

    has_trainer = False

    def __init__(self, source: Any) -> None:
        if isinstance(source, str) and source.lstrip().startswith("{"):
            source = config_file.loads(source)
        found = config_keys.read(
            source if isinstance(source, Mapping) else config_file.load(source)
        )
        self.values = {p: v for p, v in found.items() if v is not Auto or p not in _OWN_DEFAULT}

    @property
    def shards_weights(self) -> bool:
        return self.values.get("zero_optimization.stage") in (3, "auto")

    def has(self, section: str) -> bool:
        return f"{section}.type" in self.values

    def check_sections(self, args: Any) -> None:
        """Raises if the arguments and the config ask for different optimizers or schedulers."""
        for section, name in (("optimizer", "optim"), ("scheduler", "lr_scheduler_type")):
            given, kind = getattr(args, name).value, self.values.get(f"{section}.type")
            if not isinstance(kind, str) or given.startswith(("adamw_torch", "linear")):
                continue  # The defaults, which say nothing of what the user wants.
            # Other implementations of AdamW differ from it only in speed and memory.
            same = "adamw" if given.startswith(("adamw", "paged_adamw")) else given
            if _SCHEDULERS.get(given, same) != kind.lower():
                raise ValueError(
                    f"config key '{section}.type' is {kind}, but {name} is {given}. Remove one"
                )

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
        always: dict[str, tuple[str, Any]] = {
            "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", micro),
            "gradient_accumulation_steps": ("gradient_accumulation_steps", window),
            "train_batch_size": ("their product with the ranks", micro * window * args.world_size),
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
        if values.get("torch_autocast.enabled") is Auto:
            values["torch_autocast.enabled"] = bool(args.fp16 or args.bf16)
        autocast = values.get("torch_autocast.enabled") is True
        for name, dtype in (("fp16", torch.float16), ("bf16", torch.bfloat16)):
            wanted = bool(getattr(args, name) or getattr(args, f"{name}_full_eval"))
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
        return nested(values)

    def for_evaluation(self, args: Any) -> dict[str, Any]:
        values = {p: v for p, v in self.filled(args).items() if not p.startswith(_FOR_TRAINING)}
        if not self.shards_weights:
            values = {p: v for p, v in values.items() if not p.startswith("zero_optimization.")}
        return nested(values)


def is_given(args: Any, name: str) -> bool:
    """Whether an argument departs from its default in transformers."""
    return bool(getattr(args, name) != getattr(transformers.TrainingArguments, name))


def nested(values: dict[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for path, value in values.items():
        *sections, name = path.split(".")
        section = config
        for key in sections:
            section = section.setdefault(key, {})
        section[name] = "auto" if value is Auto else value
    return config
