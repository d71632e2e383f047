"""`resume`: tells a run of the script's own objects, and the script where the run has come to."""

from collections.abc import MutableMapping
from typing import Any

from torch import nn

from shardline._checkpoint import document
from shardline._checkpoint.followed import Followed
from shardline._plain.standing import session_and_steps, step_count


def resume(
    model: nn.Module,
    scheduler: Any = None,
    scaler: Any = None,
    client_state: MutableMapping[str, Any] | None = None,
) -> int:
    """On every rank, before the loop. Returns the number of updates that the run has had.

    `model` is an engine, or a model that `shard` has returned. From now on snapshots include the
    scheduler, the GradScaler and what the dict `client_state` holds. In a job that has been
    restarted, the call gives them their state back. An entry that has `state_dict` and
    `load_state_dict`, such as a data loader, is saved and restored through those.
    Under torchft it meets the other replicas, and takes all of that from a live one.
    """
    session = session_and_steps(model)[0]
    for name, value in (("scheduler", scheduler), ("scaler", scaler)):
        if value is not None and not hasattr(value, "load_state_dict"):
            raise ValueError(f"`{name}` has no load_state_dict: it is a {type(value).__name__}")
    if not isinstance(client_state, MutableMapping | None):
        raise ValueError(f"`client_state` must be a dict, not {type(client_state).__name__}")
    document.dumps(Followed(client_state=client_state).position())  # Raises if it cannot be saved.

    followed = session.followed
    followed.is_registered = True
    given = {"scheduler": scheduler, "scaler": scaler, "client_state": client_state}
    vars(followed).update({name: value for name, value in given.items() if value is not None})
    if session.snapshots is not None and session.snapshots.start is not None:
        session.snapshots.start.apply(session)
    session.passes.replicas.resume()
    return step_count(model)
