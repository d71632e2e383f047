"""A rank that dies, stalls or differs is named on every rank of a mesh, whatever each waits in."""

import datetime
import os
import signal
import time

import gpus
import pytest
import torch
import torch.distributed as dist
from backend_ranks import die, named, on, one_host, post, sleep, stop, table, two_hosts, wait_for
from mesh_parity import WIDTH, mesh_of
from plain_loops import loop_config
from ranks import Setup
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import parallel

import shardline
from shardline._plain.checkpoints import loop_of

ONE, TWO = one_host(4), two_hosts(0, 0, 1, 1)
CULPRIT = 3  # On every mesh, rank 0 has no subgroup in common with it.
DEADLINE_S = 6 if gpus.MODE else 2  # On a GPU the start must fit in it too.
MESHES = {
    "hybrid": {"dp_replicate": 2, "dp_shard": 2},
    "tensor": {"dp": 2, "tp": 2},
    "pipeline": {"pp": 2, "dp": 2},
}


class Training:
    """It has made one step. Its deadline is beyond the test's own, unless it is `impatient`."""

    def __init__(self, kind, impatient=False):
        gpus.start(dist.get_rank(), 4)
        torch.manual_seed(0)
        self.mesh = mesh = mesh_of(**MESHES[kind])
        self.model = nn.Sequential(nn.Linear(WIDTH, 6), nn.Linear(6, WIDTH))
        if kind == "tensor":
            plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
            parallel.parallelize_module(self.model, mesh["tp"], plan)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        setup = Setup(2 if kind == "pipeline" else 3, 4, "gpu" if gpus.MODE else "copying")
        config = loop_config(setup)
        config["shardline"].pop("transport")
        config["shardline"]["timeout_s"] = DEADLINE_S if impatient and gpus.MODE else 3000
        shardline.shard(self.model, self.optimizer, mesh=mesh, config=config)
        self.schedule = None
        if kind == "pipeline":
            line, cpu = mesh["pp"], torch.device("cpu")
            stage = PipelineStage(self.model, line.get_local_rank(), 2, cpu, group=line.get_group())
            self.schedule = ScheduleGPipe(stage, 8, loss_fn=nn.functional.mse_loss)
        self.step()
        if impatient:
            loop_of(self.model).session.runtime.connection.native.set_timeout(DEADLINE_S)
            for group in mesh.get_all_groups():
                group.set_timeout(datetime.timedelta(seconds=DEADLINE_S))
        meet_among(range(4), "trained")

    def passes(self):
        data = torch.ones(8, WIDTH)
        if self.schedule is None:
            self.model(data).square().mean().backward()
        elif self.mesh["pp"].get_local_rank() == 0:
            self.schedule.step(data)
        else:
            self.schedule.step(target=data)

    def step(self):
        self.passes()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def error(self, among=range(CULPRIT), act=None):
        """No rank exits before all have theirs, so an exit cannot be what ends a wait."""
        with pytest.raises(RuntimeError) as caught:
            for _ in range(3):
                (act or self.step)()
        meet_among(among, "failed")
        error = caught.value
        while error.__cause__:  # A schedule wraps a stage's error.
            error = error.__cause__
        return str(error)


def meet_among(ranks, event):
    post(f"{event}.{dist.get_rank()}")
    for rank in ranks:
        wait_for(f"{event}.{rank}")


def cases(*chosen):
    return pytest.mark.parametrize(("kind", "layout"), chosen, ids=str)


@cases(("hybrid", TWO), ("tensor", ONE), ("pipeline", TWO))
def test_a_dead_rank_is_named(kind, layout):
    @on(layout, killed=[CULPRIT])
    def errors(rank):
        training = Training(kind)
        return die() if rank == CULPRIT else training.error()

    assert [named(error, "exited") for error in errors[:CULPRIT]] == [{CULPRIT}] * 3, errors


@cases(("hybrid", ONE), ("tensor", TWO), ("pipeline", ONE))
def test_a_stalled_rank_is_named_at_the_deadline_of_a_rank_that_waits_for_another(kind, layout):
    @on(layout, late=[CULPRIT])
    def errors(rank):
        training = Training(kind, impatient=rank == 0 or bool(gpus.MODE))
        if rank == CULPRIT:
            return stop() if kind == "hybrid" else sleep()
        return training.error()

    assert [named(error, "did not arrive") for error in errors[:CULPRIT]] == [{CULPRIT}] * 3, errors


@cases(("tensor", ONE), ("tensor", two_hosts(0, 1, 0, 1)))
def test_a_process_groups_deadline_is_traced_through_the_engine(kind, layout):
    """Rank 0 waits in its tensor group for rank 1, which waits in the engine for rank 3."""

    @on(layout, late=[CULPRIT])
    def errors(rank):
        training = Training(kind)
        if rank == CULPRIT:
            return sleep()
        if rank != 0:
            return training.error()
        group = training.mesh["tp"].get_group()
        group.set_timeout(datetime.timedelta(seconds=DEADLINE_S))
        return training.error(act=lambda: dist.barrier(group))

    assert [named(error, "did not arrive") for error in errors[:CULPRIT]] == [{CULPRIT}] * 3, errors


@pytest.mark.cpu_only
@cases(("tensor", TWO))
def test_a_wait_in_torchs_own_gloo_is_seen_through(kind, layout):
    @on(layout, backend="gloo", late=[2, CULPRIT])
    def errors(rank):
        training = Training(kind, impatient=rank == 0)
        if rank < 2:
            return training.error(among=[0, 1])
        if rank == CULPRIT:
            sleep()
        return dist.barrier(training.mesh["tp"].get_group())

    assert [named(error, "did not arrive") for error in errors[:2]] == [{CULPRIT}] * 2, errors


@pytest.mark.cpu_only
@cases(("tensor", TWO))
def test_a_rank_that_leaves_on_an_error_of_gloo_is_not_blamed_for_a_death(kind, layout):
    @on(layout, backend="gloo", killed=[CULPRIT], late=[1])
    def errors(rank):
        training = Training(kind)
        if rank == 2:
            with pytest.raises(RuntimeError):
                dist.barrier(training.mesh["tp"].get_group())
            time.sleep(0.2)  # A process closes its sockets a moment before it has ended.
            return loop_of(training.model).session.runtime.close()
        return training.error(among=[0]) if rank == 0 else sleep() if rank == 1 else die()

    assert named(errors[0], "exited") == {CULPRIT}, errors


@cases(("tensor", TWO))
def test_a_mismatch_in_a_process_group_reaches_the_ranks_outside_it(kind, layout):
    @on(layout)
    def errors(rank):
        training = Training(kind)
        if rank < 2:
            return training.error(range(4))
        group = training.mesh["tp"].get_group()
        return training.error(range(4), lambda: dist.all_reduce(torch.ones(rank), group=group))

    expected = {str(rank): f"all-reduce (sum) of {rank} float32" for rank in (2, 3)}
    assert [table(error) for error in errors] == [expected] * 4


@pytest.mark.cpu_only
@cases(("hybrid", TWO), ("tensor", ONE))
def test_ranks_that_wait_for_each_other_in_different_groups_need_no_deadline(kind, layout):
    @on(layout)
    def errors(rank):
        training = Training(kind)
        if rank != CULPRIT:
            return training.error(range(4))
        group = training.mesh.get_group(0)
        return training.error(range(4), lambda: dist.all_reduce(torch.ones(5), group=group))

    for error in errors:
        assert "all-reduce (sum) of 5 float32" in table(error)[str(CULPRIT)]


@cases(("pipeline", TWO))
def test_stages_may_wait_long_for_each_other_and_stop_together_on_ctrl_c(kind, layout):
    @on(layout)
    def _(rank):
        training = Training(kind)
        training.passes()
        if rank < 2:
            time.sleep(3)  # Twice as long as a deadlock must last.
        training.optimizer.step()

        def interrupt(*_):
            hook.remove()
            os.kill(os.getpid(), signal.SIGINT)

        hook = training.model[0].register_forward_hook(interrupt)
        try:
            training.passes()
        except KeyboardInterrupt:
            pytest.fail("it has stopped inside the schedule")
        with pytest.raises(KeyboardInterrupt):
            training.optimizer.step()
        training.optimizer.zero_grad()
        training.step()
