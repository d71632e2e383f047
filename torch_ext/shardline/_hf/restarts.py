"""Has the Trainer go on from the state that its engine has restored in a restarted job.

The Trainer learns where it is from a checkpoint's directory, before it starts the engine. So its
loop is entered a second time, with a directory that says where the engine has turned out to be.
"""

import contextlib
import functools
import json
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from shardline._checkpoint.recovery import Resumed
from shardline._deepspeed.engine import DeepSpeedEngine, session_of
from shardline._hf import checkpoints

_PREFIX = "shardline-resume-"


class Restarted(Exception):
    """Leaves the Trainer's loop before its first step."""


def follow(trainer: Any, engine: DeepSpeedEngine) -> None:
    """For a new engine. Raises Restarted if that has restored a state."""
    session = session_of(engine)
    if (snapshots := session.snapshots) is None:
        return
    session.followed.framework = functools.partial(_state_text, weakref.ref(trainer))
    snapshots.final_directory = checkpoints.final_path
    run = trainer._shardline
    missing, run.missing = run.missing, None
    if snapshots.start is not None and snapshots.start.resumed is not None:
        run.restored = engine
        raise Restarted
    if missing is not None:
        raise ValueError(missing)


def _state_text(trainer_ref: Callable[[], Any]) -> str:
    """As the file of a checkpoint has it."""
    if (trainer := trainer_ref()) is None:
        return "{}"
    callbacks: dict[str, list[Any]] = {}
    for callback in [*trainer.callback_handler.callbacks, trainer.control]:
        if isinstance(callback, ExportableState):
            callbacks.setdefault(type(callback).__name__, []).append(callback.state())
    state = trainer.state
    return json.dumps(
        {name: getattr(state, name) for name in state.__dataclass_fields__}
        | {"stateful_callbacks": {n: s if len(s) > 1 else s[0] for n, s in callbacks.items()}}
    )


def restored_state(engine: DeepSpeedEngine) -> Path | str:
    """The checkpoint that the engine has restored, or else the Trainer's state in the snapshot."""
    snapshots = session_of(engine).snapshots
    resumed = snapshots and snapshots.start and snapshots.start.resumed
    assert isinstance(resumed, Resumed)
    return resumed.settings["framework"] if resumed.snapshot else Path(resumed.path).parent


def is_stand_in(checkpoint: str) -> bool:
    return Path(checkpoint).name.startswith(_PREFIX)


@contextlib.contextmanager
def directory_with(state: str) -> Iterator[Path]:
    """One from which the Trainer resumes. The engine's state is elsewhere."""
    best = json.loads(state).get("best_model_checkpoint")
    if best:  # The Trainer would forget it on a host that is new, and there alone.
        Path(best).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as name:
        (Path(name) / TRAINER_STATE_NAME).write_text(state)
        (Path(name) / "latest").touch()
        yield Path(name)
