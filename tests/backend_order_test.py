"""The backend keeps torch.distributed's order of work, messages and groups on every transport."""

import functools
import gc
import time
from datetime import timedelta

import torch
import torch._dynamo  # Functional collectives import it; once here is faster than in each rank.
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from backend_calls import (
    COLLECTIVES,
    PLAIN,
    Call,
    Side,
    possible,
)
from backend_ranks import (
    Suite,
    directory,
    every_layout,
    not_nccl,
    post,
    several,
    wait_for,
)
from backend_values import (
    LARGE,
    assert_equal,
    of_rank,
    place,
    reduced,
    sum_of_ranks,
    zeros,
)

suite = Suite()


# Asynchronous work.


# On GPUs even an asynchronous call returns only once all ranks have made it.
@suite.check(lambda layout: several(layout) and not_nccl(layout))
def work_completes_once_all_have_called(rank, size):
    if rank == size - 1:
        wait_for("polled")
    tensor = place(of_rank(rank, 9))
    work = dist.all_reduce(tensor, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        post("polled")
    while not work.is_completed():
        time.sleep(0.001)
    assert_equal(tensor, sum_of_ranks(size, 9))
    assert work.wait()
    assert work.wait(timedelta(seconds=30))


@suite.check()
def futures_hold_the_results(rank, size):
    future = dist.all_reduce(place(of_rank(rank, 9)), async_op=True).get_future()
    doubled = future.then(lambda done: done.value()[0] * 2)
    assert_equal(doubled.wait(), sum_of_ranks(size, 9) * 2)

    work = dist.broadcast(place(of_rank(rank, 9)), size - 1, async_op=True)
    work.wait()
    assert_equal(work.get_future().wait()[0], of_rank(size - 1, 9))


@suite.check()
def a_callback_may_call_a_collective(rank, size):
    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    future = dist.all_reduce(place(of_rank(rank, 9)), async_op=True).get_future()
    assert_equal(future.then(again).wait(), sum_of_ranks(size, 9) * size)


@suite.check()
def many_in_flight_waited_in_any_order(rank, size):
    kinds = possible(PLAIN, size) * 8
    calls = [Call(k, 1 + 97 * i, root=i % size, async_op=True, seed=i) for i, k in enumerate(kinds)]
    sides = [Side(call) for call in calls]
    for side in sides:
        side.start()
    Call("all_reduce").check()
    for side in reversed(sides) if rank % 2 else sides:
        side.wait()
        side.verify()


@suite.check()
def one_rank_waits_and_another_does_not(rank, size):
    for kind in COLLECTIVES:
        Call(kind, async_op=bool(rank % 2)).check()


@suite.check(not_nccl)
def dropped_handles(rank, size):
    if rank == 0 and size > 1:
        wait_for("dropped")
    whole = place(torch.zeros(size * 50_000))
    dist.all_gather_into_tensor(whole, place(of_rank(rank, 50_000)), async_op=True)
    dist.all_reduce(place(of_rank(rank, 50_000)), async_op=True)
    gc.collect(0)
    reusing_the_memory = [place(torch.ones(50_000)) for _ in range(4)]
    if rank == size - 1:
        post("dropped")
    dist.barrier()
    assert_equal(whole, torch.cat([of_rank(r, 50_000) for r in range(size)]))
    assert all(tensor.eq(1).all() for tensor in reusing_the_memory)


@suite.check()
def functional_collectives(rank, size):
    group, mine = dist.group.WORLD, place(of_rank(rank, size, 3))
    parts, total = [of_rank(r, size, 3) for r in range(size)], sum_of_ranks(size, size, 3)
    for actual, expected in [
        (functional.all_reduce(mine, "sum", group), total),
        (functional.all_reduce(mine, "max", group), reduced(parts, "MAX")),
        (functional.broadcast(mine, size - 1, group), parts[-1]),
        (functional.all_gather_tensor(mine, 0, group), torch.cat(parts)),
        (functional.all_gather_tensor(mine, 1, group), torch.cat(parts, 1)),
        (functional.reduce_scatter_tensor(mine, "sum", 0, group), total[rank : rank + 1]),
        (functional.all_to_all_single(mine, None, None, group), torch.stack(parts)[:, rank]),
        (functional.all_reduce_coalesced([mine, -mine], "sum", group)[1], -total),
        (functional.all_gather_into_tensor_coalesced([-mine, mine], group)[1], torch.cat(parts)),
        (
            functional.reduce_scatter_tensor_coalesced([-mine, mine], "sum", [0, 0], group)[1],
            total[rank : rank + 1],
        ),
    ]:
        assert_equal(actual + 0, expected)  # Using the result waits for it.
    assert_equal(mine, parts[rank])


# Point to point.


@suite.check(several)
def tags_match_out_of_order(rank, size):
    counts = {5: 3, 0: LARGE, 2**31 - 1: 1, 7: 1021}
    if rank == 0:
        sends = [dist.isend(place(of_rank(t, n)), size - 1, tag=t) for t, n in counts.items()]
        for work in sends:
            work.wait()
    elif rank == size - 1:
        for tag, count in reversed(counts.items()):
            dist.recv(tensor := zeros(count), 0, tag=tag)
            assert_equal(tensor, of_rank(tag, count))


@suite.check(several)
def messages_of_one_tag_keep_their_order(rank, size):
    counts = [LARGE, *range(1, 40)]
    if rank == 1:
        for work in [dist.isend(place(of_rank(count, count)), 0) for count in counts]:
            work.wait()
    elif rank == 0:
        tensors = [zeros(count) for count in counts]
        for tensor, work in [(tensor, dist.irecv(tensor, 1)) for tensor in tensors]:
            work.wait()
            assert_equal(tensor, of_rank(len(tensor), len(tensor)))


@suite.check(several)
def receive_from_any_source(rank, size):
    for tag, count in enumerate((5, LARGE), 100):
        if rank != 1:
            dist.send(place(of_rank(rank, count)), 1, tag=tag)
            continue
        sources = []
        for _ in range(size - 1):
            sources.append(dist.recv(tensor := zeros(count), tag=tag))
            assert_equal(tensor, of_rank(sources[-1], count))
        assert sorted(sources) == [r for r in range(size) if r != 1]


@suite.check(several)
def a_pending_receive_does_not_hold_up_collectives(rank, size):
    if rank == 0:
        work = dist.irecv(tensor := zeros(9), 1)
    Call("all_reduce").check()
    if rank == 1:
        dist.send(place(of_rank(1, 9)), 0)
    elif rank == 0:
        work.wait()
        assert_equal(tensor, of_rank(1, 9))


@suite.check(several)
def batch_between_all_pairs(rank, size):
    received = {r: zeros(70_001) for r in range(size) if r != rank}
    batch = [dist.P2POp(dist.irecv, tensor, r) for r, tensor in received.items()]
    batch += [dist.P2POp(dist.isend, place(of_rank((rank, r), 70_001)), r) for r in received]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    for r, tensor in received.items():
        assert_equal(tensor, of_rank((r, rank), 70_001))


# Barriers.


def holds_ranks_back(name, barrier, rank, size):
    for last in {0, size - 1}:
        if rank == last:
            time.sleep(0.03)
        (directory() / f"{name}-{last}-{rank}").touch()
        barrier()
        assert len(list(directory().glob(f"{name}-{last}-*"))) == size


PATIENT = timedelta(seconds=50)
BARRIERS = {
    "plain": dist.barrier,
    "async": lambda: dist.barrier(async_op=True).wait(),
    "device_ids": lambda: dist.barrier(device_ids=[torch.get_default_device().index or 0]),
    "monitored": lambda: dist.group.WORLD.monitored_barrier(PATIENT, wait_all_ranks=False),
    "monitored_all": lambda: dist.group.WORLD.monitored_barrier(PATIENT, wait_all_ranks=True),
}
if torch.__version__ >= "2.16":  # Older ones refuse every backend but Gloo.
    BARRIERS["monitored_by_torch"] = lambda: dist.monitored_barrier(timeout=PATIENT)
for name, barrier in BARRIERS.items():
    suite.add(f"barrier-{name}", functools.partial(holds_ranks_back, name, barrier))


# Objects and subgroups.


def thing(rank):
    return {"rank": rank, "text": "x" * 1000 * rank}


@suite.check()
def object_collectives(rank, size):
    things, root = [thing(r) for r in range(size)], size - 1
    dist.all_gather_object(gathered := [None] * size, thing(rank))
    assert gathered == things
    dist.gather_object(thing(rank), gathered := [None] * size if rank == root else None, root)
    assert gathered == (things if rank == root else None)
    dist.broadcast_object_list(objects := [thing(rank), rank], root)
    assert objects == [thing(root), root]
    dist.scatter_object_list(objects := [None], things if rank == root else None, root)
    assert objects == [thing(rank)]


@suite.check(several)
def object_lists_between_two_ranks(rank, size):
    if rank == size - 1:
        dist.send_object_list([thing(3), None], 0)
    elif rank == 0:
        objects = [0, 0]
        assert dist.recv_object_list(objects, size - 1) == size - 1
        assert objects == [thing(3), None]


@suite.check()
def subgroups(rank, size):
    everyone = tuple(range(size))
    for members in sorted({everyone[1:], everyone[::2], everyone[-1:]} - {()}):
        group = dist.new_group(list(members))
        if rank in members:
            assert dist.get_rank(group) == members.index(rank)
            for kind in possible(PLAIN, len(members)):
                Call(kind, root=len(members) - 1).check(group)
            dist.destroy_process_group(group)
        Call("all_reduce").check()


@suite.check(lambda layout: layout.size > 2)
def any_source_in_a_subgroup_is_a_rank_of_the_job(rank, size):
    group = dist.new_group([1, 2])
    if rank == 2:
        dist.send(place(of_rank(2, 9)), 1, group)
    elif rank == 1:
        tensor = zeros(9)
        assert dist.recv(tensor, group=group) == 2
        assert_equal(tensor, of_rank(2, 9))


@suite.check(lambda layout: several(layout) and not_nccl(layout))
def groups_progress_independently(rank, size):
    groups = [None, dist.new_group()]
    sides = [Side(Call("all_reduce", async_op=True, seed=i), g) for i, g in enumerate(groups)]
    for side in reversed(sides) if rank % 2 else sides:
        side.start()
    for side in sides:
        side.wait()
        side.verify()


@suite.cases(every_layout())
def test_conforms(request, layout, check):
    assert len(suite.results(request, layout, check)) == layout.size
