"""What the mixin keeps for a Trainer that has a DeepSpeed config."""

import contextlib
import dataclasses
import inspect
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch.distributed as dist

from shardline._checkpoint.all_ranks import AllRanks
from shardline._deepspeed.engine import DeepSpeedEngine, session_of
from shardline._hf.config import TrainerConfig

# The methods of a process group that all its ranks call.
_COLLECTIVE = re.compile(r"_?(all|reduce|gather|scatter|broadcast|barrier|monitored_barrier)")


@dataclasses.dataclass
class Run:
    """It is the Trainer's `_shardline`. A subclass may have any other attribute or method."""

    config: TrainerConfig
    given_optimizer: Any = None
    found: Path | None = None  # The checkpoint that this call of `train` resumes from.
    missing: str | None = None  # Why none was found, which is no error if the job has a snapshot.
    restored: DeepSpeedEngine | None = None  # Between the two starts of a restarted job's loop.
    random: dict[str, Any] | None = None  # The generators' state, where no file has it.
    resumes_from: Path | None = None  # Until it has been loaded.
    staging: Path | None = None  # Where transformers writes, while a checkpoint is being saved.


def engine_if_any(trainer: Any) -> DeepSpeedEngine | None:
    engines = trainer.accelerator.live_engines() if trainer._shardline else {}
    return engines.get(id(trainer.model))


def attached_engine(trainer: Any) -> DeepSpeedEngine:
    """Collective. The model's engine, which it also puts where DeepSpeed's would be."""
    engine: DeepSpeedEngine = trainer.accelerator.engine_of(trainer.model)
    trainer.deepspeed = trainer.model_wrapped = engine
    if engine is trainer.accelerator.training_engine:
        engine.lr_scheduler = trainer.lr_scheduler  # For checkpoints. The Trainer steps it.
    return engine


def together(trainer: Any) -> contextlib.AbstractContextManager[None]:
    session = session_of(trainer.accelerator.engine_of(trainer.model))
    return AllRanks(session.runtime, "the Trainer's save").together()


@contextlib.contextmanager
def reading_alone(trainer: Any) -> Iterator[None]:
    """Collective. Goes around code that only rank 0 may run, and that may read weights."""
    if (engine := engine_if_any(trainer)) is None:
        yield
        return
    session = session_of(engine)
    if session.scopes.is_served:  # As for `save_model` in a callback's `on_save`.
        try:
            yield
        finally:
            session.serving.meet()
        return
    with session.serving(), _meeting_before_collectives(session.serving.meet):
        yield


@contextlib.contextmanager
def _meeting_before_collectives(meet: Callable[[], None]) -> Iterator[None]:
    """A rank that waited in one, as in `barrier`, could not give rank 0 its share of a weight."""
    thread, outermost = threading.current_thread(), threading.Lock()

    def after_meeting(collective: Callable[..., Any]) -> Callable[..., Any]:
        def call(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            if threading.current_thread() is not thread or outermost.locked():
                return collective(group, *args, **kwargs)
            with outermost:
                if group.size() == dist.get_world_size():
                    meet()
                return collective(group, *args, **kwargs)

        return call

    kind = type(dist.group.WORLD)  # Our backend's is a subclass, with methods of its own.
    with contextlib.ExitStack() as stack:
        for name in filter(_COLLECTIVE.match, dir(dist.ProcessGroup)):
            method = getattr(kind, name)
            if kind is dist.ProcessGroup or inspect.isfunction(method):
                stack.enter_context(mock.patch.object(kind, name, after_meeting(method)))
        yield
