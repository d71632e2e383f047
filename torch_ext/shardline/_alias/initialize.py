"""`deepspeed.initialize`: ours, with the liberties that libraries take with DeepSpeed's."""

import functools
import gc
import inspect
import weakref
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from shardline._alias.finder import VERSION
from shardline._deepspeed import initialize as ours
from shardline._deepspeed.engine import DeepSpeedEngine
from shardline._util.logging import logger
from shardline._version import __version__

# Libraries add these to the user's config, who should not be told about them.
_STRAY_KEYS = (
    "zero_allow_untested_optimizer",
    # TRL puts them at the top of its reference model's config, where DeepSpeed does not look.
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.stage3_param_persistence_threshold",
    "zero_optimization.stage3_prefetch_bucket_size",
)

# By the id of the model, which its engine keeps alive.
_engines: weakref.WeakValueDictionary[int, DeepSpeedEngine] = weakref.WeakValueDictionary()


@functools.wraps(ours.initialize)
def initialize(*args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(ours.initialize).bind(*args, **kwargs).arguments
    for name in ("config", "config_params"):
        if isinstance(config := given.get(name), Mapping):
            given[name] = {key: value for key, value in config.items() if key not in _STRAY_KEYS}
    try:
        return _one_engine_for_a_model(given)
    finally:  # Only now is the rank known. Launchers import the package too, and say nothing.
        if dist.is_initialized() and dist.get_rank() == 0:
            _say_so()


def _one_engine_for_a_model(given: dict[str, Any]) -> Any:
    """DeepSpeed lets a model have a second engine that only evaluates, as TRL's DPO makes one.

    Here a weight has one owner, so the engine that trains serves for both.
    """
    key = id(given.get("model"))
    if key in _engines:
        gc.collect()  # Or ranks could differ in whether an engine that was dropped is still there.
    earlier = _engines.get(key)
    is_live = earlier is not None and earlier._live_session is not None
    if earlier is not None and is_live:
        if earlier.optimizer is None:
            earlier.destroy()
        elif _only_evaluates(given):
            return earlier, None, None, None
    results = ours.initialize(**given)
    _engines[key] = results[0]
    if earlier is not None and is_live:
        object.__setattr__(earlier, "__dict__", vars(results[0]))  # For those who hold it.
    return results


def _only_evaluates(given: dict[str, Any]) -> bool:
    config = given.get("config") or given.get("config_params")
    trains = any(given.get(name) is not None for name in ("optimizer", "training_data"))
    return isinstance(config, Mapping) and not config.get("optimizer") and not trains


@functools.cache
def _say_so() -> None:
    """As a warning, since transformers gives our logger its own level."""
    logger.warning("Shardline %s stands in for DeepSpeed %s", __version__, VERSION)
