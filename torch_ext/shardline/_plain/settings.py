"""What `shard` takes besides the model and the optimizer: the stage, the mesh and the config."""

from collections.abc import Mapping
from typing import Any

from shardline._config import file as config_file
from shardline._config import keys as config_keys
from shardline._config.config import Config, ConfigSource

_STAGE = "zero_optimization.stage"
_MICRO_BATCH = "train_micro_batch_size_per_gpu"
# The keys and sections for what the loop does by itself, with the values that say just that.
_THE_LOOPS: dict[str, tuple[Any, str]] = {
    "train_batch_size": (None, "The loop chooses its batches"),
    "gradient_accumulation_steps": (1, "Call optimizer.step() after the last micro-batch"),
    "gradient_clipping": (0, "Call torch.nn.utils.clip_grad_norm_"),
    "optimizer": (None, "Pass the optimizer as an argument"),
    "scheduler": (None, "Make a scheduler, and step it in the loop"),
    "sequence_parallel_size": (1, "Pass a mesh with a dimension named 'sp'"),
    "data_parallel_size": (None, "Pass a mesh"),
    "tensor_parallel": (None, "Split the model with parallelize_module or a tp_plan"),
    "fp16.enabled": (False, "Use torch.autocast with a GradScaler"),
    "torch_autocast.enabled": (False, "Use torch.autocast"),
}
_LOGS = ("steps_per_print", "wall_clock_breakdown", "tensorboard", "csv_monitor", "wandb", "comet")


class _Default(int):
    """It tells a stage that nobody has passed, which the config's may replace."""


DEFAULT_STAGE = _Default(3)


def read_config(source: ConfigSource | None, stage: int | str, ranks: int) -> Config:
    """Raises ValueError for a key that would have the engine do a job of the loop's."""
    raw = {} if source is None else source
    raw = raw if isinstance(raw, Mapping) else config_file.load(raw)
    given = config_keys.read(raw)
    refused = {}
    for path, value in given.items():
        name = path if path in _THE_LOOPS else _section(path)
        harmless, remedy = _THE_LOOPS.get(name, (value, ""))
        if value != harmless and value is not config_keys.Auto:
            refused[name] = f"\n  {name}: {remedy}"
    if refused:
        raise ValueError(
            "shard() leaves the jobs of these config keys to the loop. Remove them, or call "
            "shardline.initialize, which does them:" + "".join(refused.values())
        )
    if isinstance(stage, _Default):
        stage = given.get(_STAGE, 3)
    if given.get(_STAGE, stage) != stage:
        raise ValueError(
            f"config key {_STAGE!r} is {given[_STAGE]!r}, but shard() has stage={stage!r}. "
            "Remove one of them"
        )
    if isinstance(stage, bool) or stage not in (0, 1, 2, 3, "auto"):
        raise ValueError(f"`stage` must be 0, 1, 2, 3 or 'auto', not {stage!r}")
    zero = raw.get("zero_optimization")
    fixed = {
        "zero_optimization": {**(zero if isinstance(zero, Mapping) else {}), "stage": stage},
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0,
        _MICRO_BATCH: 1,
    }
    config = Config({**raw, **fixed}, ranks)
    config.refuse_auto()
    config.given = {path: config.given[path] for path in given if path in config.given}
    return config


def without_effect(config: Config) -> dict[str, str]:
    """As `Config.without_effect`, for the keys that only an engine has a use for."""
    sections = {_section(path) for path in config.given}
    reasons = dict.fromkeys(_LOGS, "under shard() the loop does its own logging")
    reasons |= dict.fromkeys((_MICRO_BATCH, "dataloader_drop_last"), "the loop loads its own data")
    reasons["managed_gradient_accumulation"] = "under shard() every step is an update"
    return {section: reason for section, reason in reasons.items() if section in sections}


def _section(path: str) -> str:
    return path.partition(".")[0]
