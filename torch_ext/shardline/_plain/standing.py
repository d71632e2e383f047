"""Where a run stands, for an engine and for a sharded model alike."""

from typing import Any

from torch import nn

from shardline._plain.loop import find_loop
from shardline._session.session import Session


def session_and_steps(model: nn.Module) -> tuple[Session[Any], int]:
    if (loop := find_loop(model)) is not None:
        return loop.session, loop.steps
    if isinstance(session := getattr(model, "_session", None), Session):
        return session, model.global_steps  # type: ignore[return-value]
    raise ValueError(
        "`model` must be an engine or a model that shard() has returned, and this "
        f"{type(model).__name__} is neither"
    )


def step_count(model: nn.Module) -> int:
    """The updates that the run has had, with those of any state that it has gone on from.

    `model` is an engine, or a model that `shard` has returned. No other rank takes part.
    """
    return session_and_steps(model)[1]


def live_replicas(model: nn.Module) -> tuple[int, ...]:
    """The numbers of the replicas under torchft that took the last step together, in order.

    It is empty in a replica that has yet to take the others' state. No other rank takes part.
    """
    session = session_and_steps(model)[0]
    if (replica := session.passes.replicas.replica) is None:
        raise ValueError(f"live_replicas needs {session.options.name('torchft')}")
    return replica.live
