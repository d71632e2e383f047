"""One rank is killed, stalled or put out of step: no hang, no wrong result, nothing left behind.

SHARDLINE_FAULT_SEEDS chooses the seeds, as in "137", "0-499" or "3,20-29".
"""

import dataclasses
import functools
import os
import threading
import time

import pytest
import torch.distributed as dist
from backend_calls import Side
from backend_ranks import SHORT, Job, die, directory, meet, named, sleep, stop, table
from fault_plan import KILLS, MISMATCHES, STALLS, draw

pytestmark = pytest.mark.cpu_only
AT_ONCE = 3  # Jobs mostly sleep.
BOUND_S = 20  # From the fault to the error.


def seeds():
    ranges = [part.split("-") for part in os.getenv("SHARDLINE_FAULT_SEEDS", "0-11").split(",")]
    return [seed for ends in ranges for seed in range(int(ends[0]), int(ends[-1]) + 1)]


@dataclasses.dataclass
class Outcome:
    returned: list  # The steps that did.
    error: str | None
    time: float


def strike(plan):
    """Returns the timer of a fault that is still to come."""
    (directory() / "struck").write_text(repr(time.monotonic()))
    action = {"kill": die, "stop": stop, "sleep": sleep}.get(plan.fault.split()[0])
    if "inside" in plan.fault:
        timer = threading.Timer(plan.delay_s, action)
        timer.start()
        return timer
    if action:
        action()
    return None


def perform(plan, is_victim, sides, returned):
    pending = []

    def finish(step):
        sides[step].wait()
        returned.append(step)

    for step, side in enumerate(sides):
        if step == len(sides) - 1:
            while pending:
                finish(pending.pop(0))
        at_fault = is_victim and step == plan.step
        timer = strike(plan) if at_fault else None
        if at_fault and plan.fault == "skip":
            continue
        side.start()
        if side.call.async_op:
            pending.append(step)
        else:
            finish(step)
        if timer:  # Or the victim might finish the program first.
            timer.join()
        if len(pending) > 2:
            finish(pending.pop(0))


def play(plan, rank):
    program, is_victim = list(plan.program), rank == plan.victim
    if is_victim and plan.instead:
        program[plan.step] = plan.instead
    # Tensors are made before and compared after, so that no healthy rank is slow in between.
    sides = [Side(call) for call in program]
    dist.barrier()
    meet("ready")
    if plan.fault in STALLS:
        dist.group.WORLD.set_timeout(SHORT)

    returned, error = [], None
    try:
        perform(plan, is_victim, sides, returned)
    except RuntimeError as caught:  # torch's futures turn every error into a plain one.
        error = str(caught)
    outcome = Outcome(returned, error, time.monotonic())
    for step in returned:
        sides[step].verify()
    return dataclasses.astuple(outcome)


def start(plan):
    return Job(
        plan.layout,
        functools.partial(play, plan),
        killed=[plan.victim] if plan.fault in KILLS else [],
        late=[plan.victim] if plan.fault in STALLS else [],
    )


def judge(plan, rank, outcome, struck):
    assert outcome.error, f"rank {rank} raised nothing"
    said = f"rank {rank} raised: {outcome.error}"
    assert 0 < outcome.time - struck < BOUND_S, said
    if plan.fault in MISMATCHES:
        assert any(str(plan.victim) in ranks.split(", ") for ranks in table(outcome.error)), said
        step = plan.step + (plan.fault == "skip" and rank == plan.victim)
        assert step not in outcome.returned, said
    else:
        verb = "exited" if plan.fault in KILLS else "did not arrive"
        assert plan.victim in named(outcome.error, verb), said


@pytest.fixture(scope="module")
def started():
    """The jobs that run ahead of their tests, by seed."""
    jobs = {}
    yield jobs
    for job in jobs.values():
        job.close()


@pytest.mark.parametrize("seed", seeds())
def test_fault(request, started, seed):
    plan, items = draw(seed), request.session.items
    print(plan)
    for item in items[items.index(request.node) :][:AT_ONCE]:
        if getattr(item, "function", None) is test_fault:
            ahead = item.callspec.params["seed"]
            if ahead not in started:
                started[ahead] = start(draw(ahead))

    job = started.pop(seed)
    try:
        outcomes = job.wait()
        for rank, outcome in enumerate(outcomes):
            # A stalled victim goes on after the others have left. Its results need only be right.
            if rank != plan.victim or plan.fault in MISMATCHES:
                struck = float((job.directory / "struck").read_text())
                judge(plan, rank, Outcome(*outcome), struck)
        assert job.left_behind() == []
    finally:
        job.close()
