"""Changes that a script makes to a running session: its window, and where its state rests."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from shardline import _native
from shardline._session.session import Session
from shardline._util import interrupts
from shardline._util.freed_memory import return_freed_memory


@interrupts.atomic
def set_passes(session: Session[Any], passes: int) -> bool:
    """Collective, between windows. Replaces `options.passes`, and returns whether that changed."""
    runtime = session.runtime
    found = runtime.native.exchange([passes, session.has_gradients], "the change of the batch size")
    if rank := next((rank for rank, other in enumerate(found[::2]) if other != found[0]), 0):
        name = runtime.mesh.name
        raise ValueError(f"{name([rank])} and {name([0])} have asked for different batch sizes")
    if passes == session.options.passes:
        return False
    if any(found[1::2]):
        raise RuntimeError(
            "the number of micro-batches can change only between updates, since this window's "
            "gradients have been divided by the old one"
        )
    runtime.native.set_passes(passes)
    session.options = runtime.options = dataclasses.replace(session.options, passes=passes)
    session.scaler.passes = passes
    return True


@interrupts.atomic
def park(session: Session[Any], parts: Sequence["_native.Part"], pinned: bool) -> None:
    """Collective. As zero/parking.h, with what Python holds of these parts."""
    runtime = session.runtime
    if not runtime.on_gpu:
        return
    session.release_holds()
    if session.saw_backward:
        session.end_pass()
    with session.passes.settled():
        for part in parts:
            runtime.native.park(part, pinned)
        if _native.Part.MOMENTS in parts and session.managed is not None:
            session.managed.park(pinned)
        if _native.Part.WEIGHT_SHARDS in parts:
            session.write_guard.park(pinned)
    return_freed_memory(runtime.device)  # Other processes cannot use what torch has cached.


@interrupts.atomic
def unpark(session: Session[Any]) -> None:
    """Collective."""
    session.runtime.native.unpark()
    unpark_tensors(session)


def unpark_tensors(session: Session[Any]) -> None:
    """Those of the model and the optimizer, which outlast the session. It needs no other rank."""
    session.write_guard.unpark()
    if session.managed is not None:
        session.managed.parked.unpark()
