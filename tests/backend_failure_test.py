"""Ranks that differ, die, stall or are interrupted are named on the others, which can then exit."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch._dynamo  # DDP imports it on first use; once here is faster than in each rank.
import torch.distributed as dist
from backend_calls import Call
from backend_ranks import (
    HANG_S,
    LONG,
    SHORT,
    die,
    host_each,
    layouts,
    meet,
    named,
    on,
    one_host,
    post,
    sleep,
    stop,
    table,
    two_hosts,
    wait_for,
)
from interpreter import run_python
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.cpu_only
every_transport = layouts(one_host(3), host_each(3), two_hosts(0, 1, 0))
one_and_two_hosts = layouts(one_host(3), two_hosts(0, 1, 0))
SUM_OF_8 = "all-reduce (sum) of 8 float32"


def error_of(call, *args, **kwargs):
    with pytest.raises(dist.DistBackendError) as caught:
        call(*args, **kwargs)
    return str(caught.value)


def all_reduce(count=8, dtype=torch.float32, **options):
    return dist.all_reduce(torch.ones(count, dtype=dtype), **options)


def soon(action):
    """Once the caller has had time to start waiting."""
    threading.Timer(0.2, action).start()


def shorten_timeout():
    dist.barrier()
    meet("connected")
    dist.group.WORLD.set_timeout(SHORT)


MISMATCHES = {
    "size": (all_reduce, SUM_OF_8, lambda: all_reduce(9), "all-reduce (sum) of 9 float32"),
    "empty": (all_reduce, SUM_OF_8, lambda: all_reduce(0), "all-reduce (sum) of 0 float32"),
    "large": (
        all_reduce,
        SUM_OF_8,
        lambda: all_reduce(1_000_000),
        "all-reduce (sum) of 1000000 float32",
    ),
    "dtype": (
        all_reduce,
        SUM_OF_8,
        lambda: all_reduce(dtype=torch.int32),
        "all-reduce (sum) of 8 int32",
    ),
    "op": (
        all_reduce,
        SUM_OF_8,
        lambda: all_reduce(op=dist.ReduceOp.MAX),
        "all-reduce (max) of 8 float32",
    ),
    "kind": (
        all_reduce,
        SUM_OF_8,
        lambda: dist.broadcast(torch.ones(8, dtype=torch.int32), 0),
        "broadcast from rank 0 of 8 int32",
    ),
    "root": (
        lambda: dist.broadcast(torch.ones(8), 0),
        "broadcast from rank 0 of 8 float32",
        lambda: dist.broadcast(torch.ones(8), 1),
        "broadcast from rank 1 of 8 float32",
    ),
}


@every_transport
@pytest.mark.parametrize("difference", MISMATCHES)
def test_a_mismatch_gives_every_rank_the_table(layout, difference):
    usual, usual_text, odd, odd_text = MISMATCHES[difference]

    @on(layout)
    def errors(rank):
        all_reduce()
        return error_of(odd if rank == 1 else usual)

    assert [table(error) for error in errors] == [{"0, 2": usual_text, "1": odd_text}] * 3


@every_transport
def test_splits_that_disagree_raise_on_every_rank(layout):
    @on(layout)
    def errors(rank):
        splits = [1, 2, 3] if rank == 1 else [2, 2, 2]  # The totals agree.
        return error_of(dist.all_to_all_single, torch.ones(6), torch.ones(6), splits, splits)

    for error in errors:
        assert table(error)
        assert all("all-to-all" in row for row in table(error).values())


@one_and_two_hosts
def test_a_subgroup_reports_ranks_of_the_job(layout):
    @on(layout)
    def errors(rank):
        group = dist.new_group([1, 2])
        return error_of(dist.broadcast, torch.ones(8), rank, group) if rank else None

    rows = {str(rank): f"broadcast from rank {rank} of 8 float32" for rank in (1, 2)}
    assert [table(error) for error in errors[1:]] == [rows, rows]


@every_transport
def test_a_failed_work_raises_from_wait_and_from_its_future(layout):
    @on(layout)
    def errors(rank):
        work = all_reduce(8 + rank, async_op=True)
        with pytest.raises(RuntimeError, match="the ranks called different operations"):
            work.get_future().wait()
        assert work.is_completed()
        return error_of(work.wait)

    assert [set(table(error)) for error in errors] == [{"0", "1", "2"}] * 3


@every_transport
def test_later_calls_raise_the_same_error_without_the_peers(layout):
    @on(layout)
    def _(rank):
        first, peer = error_of(all_reduce, 8 + rank), (rank + 1) % 3
        if rank:
            wait_for(f"refused-{rank - 1}")
        for call in (
            all_reduce,
            dist.barrier,
            lambda: all_reduce(async_op=True).wait(),
            lambda: dist.send(torch.ones(1), peer),
            lambda: dist.recv(torch.ones(1), peer),
            lambda: dist.recv(torch.ones(1)),
        ):
            assert error_of(call) == first
        post(f"refused-{rank}")
        meet("done")


@layouts(one_host(2), host_each(2))
@pytest.mark.parametrize(
    ("count", "dtype", "text"),
    [(7, torch.float32, "7 float32"), (9, torch.float32, "9 float32"), (8, torch.int32, "8 int32")],
    ids=["smaller", "larger", "dtype"],
)
def test_a_message_that_does_not_fit_raises_on_the_receiver(layout, count, dtype, text):
    @on(layout)
    def errors(rank):
        if rank == 0:
            error = error_of(dist.recv, torch.ones(8), 1)
            post("received")
            return error
        work = dist.isend(torch.ones(count, dtype=dtype), 0)
        wait_for("received")
        del work
        return None

    assert text in errors[0]
    assert "8 float32" in errors[0]


@every_transport
@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_inside_a_collective(layout, victim):
    def for_ever():
        while True:
            all_reduce(1_000_000)

    @on(layout, killed=[victim])
    def errors(rank):
        all_reduce()
        if rank == victim:
            soon(die)
        return error_of(for_ever)

    assert [named(error, "exited") for error in errors if error] == [{victim}] * 2


@every_transport
def test_a_rank_that_finishes_early(layout):
    @on(layout)
    def errors(rank):
        all_reduce()
        return None if rank == 2 else error_of(all_reduce)

    assert [named(error, "exited") for error in errors[:2]] == [{2}] * 2


@every_transport
@pytest.mark.parametrize("before", ["new_group", "its first collective"])
def test_a_death_before_a_subgroup_is_used(layout, before):
    def use_subgroup(rank):
        if rank == 2 and before == "new_group":
            die()
        group = dist.new_group([1, 2], timeout=LONG)
        if rank == 2:
            die()
        if rank == 1:
            all_reduce(group=group)

    @on(layout, killed=[2])
    def errors(rank):
        return error_of(use_subgroup, rank) if rank == 1 else use_subgroup(rank)

    assert named(errors[1], "exited") == {2}


@every_transport
def test_a_death_while_peers_wait_to_receive(layout):
    @on(layout, killed=[2])
    def errors(rank):
        if rank == 2:
            time.sleep(0.2)
            die()
        return error_of(dist.recv, torch.ones(8), 2)

    assert [named(error, "exited") for error in errors[:2]] == [{2}] * 2


@every_transport
def test_any_source_fails_only_when_all_others_have_exited(layout):
    @on(layout, killed=[1, 2])
    def errors(rank):
        dist.barrier()
        meet("connected")
        if rank == 0:
            tensor = torch.zeros(8)
            assert dist.recv(tensor) == 2
            assert tensor.eq(2).all()
            post("received")
            return error_of(dist.recv, tensor)
        if rank == 2:
            time.sleep(0.7)
            dist.send(torch.full((8,), 2.0), 0)
            wait_for("received")
        return die()

    assert "exited" in errors[0]


@one_and_two_hosts
def test_ddp_backward_raises_when_a_peer_dies(layout):
    @on(layout, killed=[1])
    def errors(rank):
        model = DistributedDataParallel(torch.nn.Linear(4, 4))
        loss = model(torch.ones(4)).sum()
        meet("forward")
        if rank == 1:
            die()
        with pytest.raises(RuntimeError) as caught:
            loss.backward()
        return str(caught.value)

    assert [named(error, "exited") for error in errors if error] == [{1}] * 2


@pytest.mark.parametrize(
    ("layout", "stall", "victim"),
    [
        (one_host(3), sleep, 0),
        (one_host(3), stop, 1),
        (host_each(3), stop, 0),
        (two_hosts(0, 1, 0), sleep, 1),
        (two_hosts(0, 1, 0), stop, 2),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_stall_is_named_at_the_deadline(layout, stall, victim):
    @on(layout, late=[victim])
    def outcomes(rank):
        shorten_timeout()
        if rank == victim:
            return stall()
        return time.monotonic(), error_of(all_reduce), time.monotonic()

    starts, errors, ends = zip(*filter(None, outcomes), strict=True)
    assert [named(error, "did not arrive") for error in errors] == [{victim}] * 2
    assert min(ends) - min(starts) > 0.9 * SHORT.total_seconds()


@layouts(one_host(2), host_each(2))
@pytest.mark.parametrize("source", [1, None])
def test_a_receive_ends_at_the_deadline(layout, source):
    @on(layout, late=[1])
    def outcomes(rank):
        shorten_timeout()
        if rank == 1:
            return sleep()
        return time.monotonic(), error_of(dist.recv, torch.ones(8), source), time.monotonic()

    start, error, end = outcomes[0]
    assert end - start > 0.9 * SHORT.total_seconds()
    assert source is None or named(error, "did not arrive") == {1}


@pytest.mark.parametrize(
    ("layout", "wait_all_ranks"),
    [(one_host(4), True), (one_host(4), False), (two_hosts(0, 1, 1, 0), True)],
    ids=str,
)
def test_monitored_barrier_names_the_missing_ranks(layout, wait_all_ranks):
    @on(layout, late=[1, 3])
    def errors(rank):
        dist.barrier()
        meet("connected")
        if rank % 2:
            return sleep()
        return error_of(dist.group.WORLD.monitored_barrier, SHORT, wait_all_ranks=wait_all_ranks)

    allowed = [{1, 3}] if wait_all_ranks else [{1, 3}, {1}, {3}]
    for error in errors[::2]:
        assert named(error, "did not arrive") in allowed, error


@every_transport
def test_a_wait_that_expires_leaves_the_work_and_group_usable(layout):
    @on(layout)
    def _(rank):
        total, message = torch.ones(8), torch.full((8,), float(rank))
        if rank == 0:
            works = [dist.all_reduce(total, async_op=True), dist.irecv(message, 1)]
            for work in works:
                with pytest.raises(RuntimeError):
                    work.wait(timedelta(milliseconds=50))
                assert not work.is_completed()
            post("expired")
            assert all(work.wait() for work in works)
            assert message.eq(1).all()
        else:
            wait_for("expired")
            dist.all_reduce(total)
            if rank == 1:
                dist.send(message, 0)
        assert total.eq(3).all()
        Call("all_gather").check()


# What rank 0 waits in, and what rank 1 calls to end the wait.
WAITS = {
    "collective": (all_reduce, all_reduce),
    "work": (lambda: all_reduce(async_op=True).wait(), all_reduce),
    "recv": (lambda: dist.recv(torch.ones(8), 1), lambda: dist.send(torch.ones(8), 0)),
}


@layouts(one_host(2), host_each(2))
@pytest.mark.parametrize("wait", WAITS)
def test_another_thread_runs_during_a_wait(layout, wait):
    @on(layout)
    def times(rank):
        if rank == 0:
            soon(lambda: post("ran"))
        else:
            wait_for("ran")
        start = time.monotonic()
        WAITS[wait][rank]()
        return start, time.monotonic()

    assert times[0][1] > times[1][0]


@every_transport
@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait_and_tells_the_peers(layout, wait):
    @on(layout)
    def errors(rank):
        dist.barrier()
        error = None
        if rank == 0:
            soon(lambda: os.kill(os.getpid(), signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                WAITS[wait][0]()
            post("interrupted")
        else:
            wait_for("interrupted")
            error = error_of(all_reduce)
        meet("done")
        return error

    assert [named(error, "was interrupted") for error in errors[1:]] == [{0}] * 2


# Forks after the imports to save their time. Unlike the harness's ranks, these finalize Python.
EXITING = """
import os, signal, socket, sys
import torch, torch.distributed as dist
import shardline

def main(rank):
    socket.gethostname = lambda: f"host{rank % 2}"
    dist.init_process_group("shardline", store=dist.FileStore(sys.argv[1], 3), rank=rank,
                            world_size=3)
    global pending
    pending = dist.irecv(torch.ones(1), (rank + 1) % 3)
    try:
        dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: None).wait()
        if rank == 2:
            os._exit(7)
        dist.all_reduce(torch.ones(1))
    except dist.DistBackendError as error:
        assert "rank 2 exited" in str(error), error
    else:
        sys.exit("no error")
    if rank == 0:
        dist.destroy_process_group()

children = []
for rank in range(3):
    children.append(os.fork())
    if children[-1] == 0:
        signal.alarm(int(sys.argv[2]))
        main(rank)
        sys.exit()
print([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children])
"""


def test_interpreters_exit_after_a_failure_with_or_without_destroy(tmp_path):
    done = run_python("-c", EXITING, tmp_path / "store", str(HANG_S), timeout_s=200)
    assert done.stdout.splitlines()[-1] == "[0, 0, 7]", done.stderr


@every_transport
@pytest.mark.parametrize("fault", [sleep, stop])
def test_a_stall_is_traced_through_a_chain_of_receives(layout, fault):
    @on(layout, late=[2])
    def errors(rank):
        if rank == 2:
            return fault()
        if rank == 0:
            dist.group.WORLD.set_timeout(SHORT)
        return error_of(dist.recv, torch.ones(8), rank + 1)

    assert all(2 in named(error, "did not arrive") for error in errors[:2])


def test_a_rank_whose_own_deadline_has_passed_is_not_blamed():
    @on(two_hosts(0, 1, 1), late=[2])
    def errors(rank):
        if rank == 2:
            return stop()
        dist.group.WORLD.set_timeout(SHORT + rank * SHORT / 4)
        return error_of(dist.recv, torch.ones(8), rank + 1)

    assert all(named(error, "did not arrive") == {2} for error in errors[:2])
