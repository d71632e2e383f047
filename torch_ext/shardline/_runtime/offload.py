"""Turns the config's offload, `aio` and budget keys into the engine's options."""

import enum
from typing import Any

from shardline._config.config import Config

_IO_KEYS = ("block_size", "queue_depth", "single_submit", "overlap_events", "intra_op_parallelism")


class Tier(enum.Enum):
    """Tier in zero/options.proto, by DeepSpeed's names."""

    DEVICE = "none"
    HOST = "cpu"
    DISK = "nvme"


def offload_options(config: Config) -> dict[str, Any]:
    """Part of EngineOptions."""

    def section(name: str) -> dict[str, Any]:
        directory = config[f"zero_optimization.{name}.nvme_path"]
        return {"tier": Tier(config.offload_device(name)), "directory": directory or ""}

    return {
        "offload_state": section("offload_optimizer"),
        "offload_weights": section("offload_param"),
        "memory_budget": config.section("shardline.memory_budget"),
    }


def io_options(config: Config) -> dict[str, Any]:
    """IoOptions in aio/options.proto."""
    given = {key: value for key, value in config.section("aio").items() if key in _IO_KEYS}
    return given | {"timeout_s": config["shardline.timeout_s"]}
