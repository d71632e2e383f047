"""`deepspeed.initialize`: ours, with the liberties that libraries take with DeepSpeed's."""

import argparse
import functools
import gc
import inspect
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from shardline._alias.finder import VERSION
from shardline._deepspeed import initialize as ours
from shardline._deepspeed.engine import DeepSpeedEngine, session_of
from shardline._deepspeed.library_methods import show_given_config
from shardline._job.default_group import default_timeout_s
from shardline._job.rendezvous import Rendezvous
from shardline._params.handle import find_handle
from shardline._session.meshes import named_ranks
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
_ACCELERATES_KEY = "stage3_gather_16bit_weights_on_model_save"

_engines: weakref.WeakSet[DeepSpeedEngine] = weakref.WeakSet()


@functools.wraps(ours.initialize)
def initialize(*args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(ours.initialize).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    written = given["config"] or given["config_params"]
    for name in ("config", "config_params"):
        if isinstance(config := given[name], Mapping):
            given[name] = _without_stray_keys(config)
    try:
        return _one_engine_for_a_weight(argparse.Namespace(**given), written)
    finally:  # Only now is the rank known. Launchers import the package too, and say nothing.
        if dist.is_initialized() and dist.get_rank() == 0:
            _say_so()


def _without_stray_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in _STRAY_KEYS}
    if isinstance(section := kept.get("zero_optimization"), Mapping):
        kept["zero_optimization"] = {k: v for k, v in section.items() if k != _ACCELERATES_KEY}
    return kept


def is_live(engine: DeepSpeedEngine) -> bool:
    return engine._live_session is not None


def _one_engine_for_a_weight(given: argparse.Namespace, written: Any) -> Any:
    """DeepSpeed lets several engines have a weight, as a second Trainer or TRL's DPO makes them.

    Here it has one owner. A model's training engine also serves for evaluating it, and in all other
    cases the new engine ends the earlier ones.
    """
    if _engines_with_weights_of(given.model):
        gc.collect()  # An engine that the script has dropped serves no more.
    earlier = _engines_with_weights_of(given.model)
    same = next((engine for engine in earlier if engine.module is given.model), None)
    trains = same is not None and same.optimizer is not None
    if _on_every_rank(given, trains and _only_evaluates(given)):
        return same, None, None, None
    results = ours.start_engine(given, earlier)
    _engines.add(results[0])
    if isinstance(written, Mapping):
        results[0]._config.source = written  # For `engine.config`, with the stray keys.
    show_given_config(results[0], always=True)
    if same is not None and not trains:
        object.__setattr__(same, "__dict__", vars(results[0]))  # TRL goes on using it.
    return results


def _engines_with_weights_of(model: object) -> list[DeepSpeedEngine]:
    """In the order of the weights, which is the same on all ranks."""
    by_session = {session_of(engine): engine for engine in _engines if is_live(engine)}
    params = model.parameters() if isinstance(model, nn.Module) else ()
    handles = filter(None, (find_handle(id(param)) for param in params))
    owners: dict[Any, None] = dict.fromkeys(handle.owner() for handle in handles)
    return [by_session[owner] for owner in owners if owner in by_session]


def _on_every_rank(given: argparse.Namespace, condition: bool) -> bool:
    """Collective. One rank may still hold an engine that the others have dropped."""
    if not dist.is_initialized():
        return condition
    try:
        ranks: Sequence[int] = (
            ours.parallelism_of(given).find_mesh(given.model, given.mesh).job_ranks
        )
    except ValueError:  # `start_engine` raises it on these ranks.
        ranks = named_ranks(given.mesh)
    rendezvous = Rendezvous.of_ranks(ranks, "deepspeed.initialize")
    return all(rendezvous.exchange("condition", condition, default_timeout_s()))


def _only_evaluates(given: argparse.Namespace) -> bool:
    config = given.config or given.config_params
    trains = given.optimizer is not None or given.training_data is not None
    return isinstance(config, Mapping) and not config.get("optimizer") and not trains


@functools.cache
def _say_so() -> None:
    """As a warning, since transformers gives our logger its own level."""
    logger.warning("Shardline %s stands in for DeepSpeed %s", __version__, VERSION)
