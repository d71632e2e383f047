"""The keys of the four monitors' sections."""

from shardline._config import value_types as r
from shardline._config.key import Key, under

MONITORS = ("tensorboard", "csv_monitor", "wandb", "comet")


def _enabled(how: str) -> Key:
    return Key(r.flag, False, f"rank 0 writes [each step's figures](monitoring.md) {how}")


def _text(meaning: str, default: str | None = None, secret: bool = False) -> Key:
    """Only rank 0's value is used, so scripts may put the time or a random name into it."""
    return Key(r.text, default, meaning, for_each_rank=True, secret=secret)


_FILES = {
    "output_path": _text("the directory for the logs", ""),
    "job_name": _text("the name of a directory in `output_path`", "DeepSpeedJobName"),
}

MONITOR_KEYS = {
    **under("tensorboard", enabled=_enabled("for TensorBoard"), **_FILES),
    **under("csv_monitor", enabled=_enabled("as CSV files"), **_FILES),
    **under(
        "wandb",
        enabled=_enabled("to Weights & Biases. A run that has been started is used as it is"),
        project=_text("the project of a new run", "deepspeed"),
        team=_text("its team, which wandb calls the entity"),
        group=_text("its group"),
    ),
    **under(
        "comet",
        enabled=_enabled("to Comet. Keys that are left out come from Comet's own settings"),
        samples_log_interval=Key(
            r.whole(0, r.MAX_SIZE), 100, "the fewest samples between two values of a series"
        ),
        project=_text("the project of a new experiment"),
        workspace=_text("its workspace"),
        api_key=_text("Comet's API key, which is never printed", secret=True),
        experiment_name=_text("the experiment's name"),
        experiment_key=_text("the key of the experiment to continue or create"),
        online=Key(r.flag, None, "false keeps the experiment in a local file"),
        mode=Key(r.one_of("get", "create", "get_or_create"), None, "as for `comet_ml.start`"),
    ),
}
