"""Lets a sharded model be a stage of `torch.distributed.pipelining`.

torch's stages know DDP and FSDP by their classes, and have no hook for others. So this goes around
the `step` of its schedules, and leaves those alone whose stages Shardline does not train.

At ZeRO stage 2 each backward pass reduces. That cannot deadlock with the schedule's sends and
receives: a pass has launched all its reductions when it returns, and the data ranks of a stage run
the same schedule. So they all have one order of reductions, sends and receives, which would also
work if each had to end before the next began.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from shardline._optim.stand_in import Call, StandIn
from shardline._params.handle import find_handle
from shardline._plain.loop import Loop, loops_in
from shardline._plain.lost_ranks import naming_lost_ranks
from shardline._session.session import Session

_SCHEDULES = "torch.distributed.pipelining.schedules"
_REMEDY = (
    "Make a mesh with a dimension named 'pp', call shardline.shard(module, optimizer, stage=1, "
    "mesh=mesh['dp']) on every stage, and give PipelineStage group=mesh['pp'].get_group()"
)


@functools.cache
def watch_schedules() -> None:
    """For the rest of the process's life. torch's optimizers have imported most of it."""
    module = importlib.import_module(_SCHEDULES)
    for kind in (module.PipelineScheduleSingle, module.PipelineScheduleMulti):
        kind.step = _watched(kind.step)


def _watched(own_step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(own_step)
    def step(schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for stage in vars(schedule).get("_stages") or [schedule._stage]:
                if loops := _checked_loops(schedule, stage):
                    stack.enter_context(_Step(loops).around(stage))
            return own_step(schedule, *args, **kwargs)

    return step


def _checked_loops(schedule: Any, stage: Any) -> list[Loop]:
    """Those that train the stage's module. Raises ValueError if they cannot in this schedule."""
    loops = [loop for loop in loops_in(stage.submod) if loop.session.optimizer is not None]
    handles = (find_handle(id(param)) for param in stage.submod.parameters())
    for session in dict.fromkeys(handle.owner() for handle in handles if handle):
        if not isinstance(session, Session) or session.optimizer is None:
            continue
        if stage.num_stages > 1 or session.runtime.mesh.stages > 1:
            if not any(loop.session is session for loop in loops):
                raise ValueError(f"an engine cannot be a pipeline stage. {_REMEDY}")
            _check_schedule(schedule)
            _check_mesh(session, stage)
    return loops


def _check_schedule(schedule: Any) -> None:
    module = importlib.import_module(_SCHEDULES)
    if not isinstance(schedule, module.ScheduleGPipe | module.Schedule1F1B):
        raise ValueError(
            f"{type(schedule).__name__} is not supported for a model that shard() has taken. "
            "Use ScheduleGPipe or Schedule1F1B, with one stage on each rank"
        )


def _check_mesh(session: Session[Any], stage: Any) -> None:
    mesh = session.runtime.mesh
    ranks = dist.get_process_group_ranks(stage.group or dist.group.WORLD)
    if mesh.stages == 1:
        raise ValueError(
            f"pipeline stage {stage.stage_index} was sharded on a mesh without the pipeline's "
            f"dimension, so it would have a gradient norm and a skip of its own. {_REMEDY}"
        )
    if stage.num_stages != mesh.stages or sorted(ranks) != sorted(mesh.stage_job_ranks):
        raise ValueError(
            f"the pipeline has {stage.num_stages} stage(s) on the ranks {ranks}, but the 'pp' "
            f"dimension of the mesh has the ranks {list(mesh.stage_job_ranks)}. Give PipelineStage "
            "one stage for each, and group=mesh['pp'].get_group()"
        )


class _Step:
    """One call of a schedule's `step` or `eval`."""

    def __init__(self, loops: list[Loop]) -> None:
        self._loops = loops

    @contextlib.contextmanager
    def around(self, stage: Any) -> Iterator[None]:
        stand_ins = [
            StandIn(stage, "backward_maybe_with_nosync", self._backward),
            StandIn(stage, "perform_reduce_grad", self._finish),
        ]
        try:
            with naming_lost_ranks(self._loops[0].session.runtime, "a step of the pipeline"):
                yield
        finally:
            for stand_in in stand_ins:
                stand_in.remove()

    def _backward(self, _name: str, call: Call) -> Any:
        """The schedule says which micro-batch is its last, and only that may end a window."""
        with contextlib.ExitStack() as stack:
            for loop in self._loops:
                loop.ties.expect_gradients()
                if not call.keywords["last_backward"]:
                    stack.enter_context(loop.session.window())
            return call()

    def _finish(self, _name: str, call: Call) -> Any:
        """After the last send, and before the gradients are divided by the micro-batches.

        Under the user's `no_sync`, the ties wait until something reads a gradient.
        """
        for loop in self._loops:
            if loop.session.window.is_last_pass() or call.args[1] != 1:
                loop.ties.hand_in()
        return call()
