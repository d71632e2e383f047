"""What the mixin keeps for a Trainer that has a DeepSpeed config."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardline._deepspeed.engine import DeepSpeedEngine, session_of
from shardline._hf.config import TrainerConfig
from shardline._util.fail_together import fail_together


@dataclasses.dataclass
class Run:
    """It is the Trainer's `_shardline`. A subclass may have any other attribute or method."""

    config: TrainerConfig
    given_optimizer: Any = None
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
    return fail_together(session.runtime.native, "the Trainer's save")


@contextlib.contextmanager
def reading_alone(trainer: Any) -> Iterator[None]:
    """Collective. Goes around code that only rank 0 may run, and that may read weights."""
    engine = engine_if_any(trainer)
    with contextlib.nullcontext() if engine is None else session_of(engine).serving():
        yield
