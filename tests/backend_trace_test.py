"""The last operations of every rank can be written as a Chrome trace."""

import json

import pytest
import torch
import torch.distributed as dist
from backend_ranks import die, host_each, layouts, meet, on, one_host, two_hosts

import shardline

pytestmark = pytest.mark.cpu_only
every_transport = layouts(one_host(3), host_each(3), two_hosts(0, 1, 0))
NAMES = ["all-reduce (sum) of 8 float32", "broadcast from rank 1 of 5 int32"]


def two_operations(group=None):
    dist.all_reduce(torch.ones(8), group=group)
    dist.broadcast(torch.ones(5, dtype=torch.int32), 1, group)


def operations(path):
    """Each rank's, in the order of time."""
    events = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    by_rank = {}
    for event in sorted(events, key=lambda event: event["ts"]):
        assert event["dur"] >= 0
        by_rank.setdefault(event["pid"], []).append(event["name"])
    return by_rank


def last_two(path):
    return {rank: names[-2:] for rank, names in operations(path).items()}


@every_transport
def test_a_trace_has_the_last_operations_of_every_rank(layout, tmp_path):
    @on(layout)
    def _(rank):
        two_operations()
        meet("called")
        if rank == 0 or layout.name != "shm":
            shardline.dump_trace(tmp_path / "trace.json")
        meet("dumped")
        two_operations()

    assert last_two(tmp_path / "trace.json") == dict.fromkeys(range(3), NAMES)


def test_a_long_run_keeps_its_newest_operations(tmp_path):
    @on(one_host(2))
    def _(rank):
        for count in range(3000):
            dist.all_reduce(torch.ones(count))
        meet("called")
        if rank == 0:
            shardline.dump_trace(str(tmp_path / "trace.json"))
        meet("dumped")

    newest = [f"all-reduce (sum) of {count} float32" for count in (2998, 2999)]
    assert last_two(tmp_path / "trace.json") == {0: newest, 1: newest}


@layouts(one_host(3), two_hosts(0, 1, 0))
def test_a_subgroup_has_its_own_trace(layout, tmp_path):
    @on(layout)
    def _(rank):
        group = dist.new_group([1, 2])
        if rank:
            two_operations(group)
        dist.all_reduce(torch.ones(3))
        if rank:
            shardline.dump_trace(tmp_path / "trace.json", group=group)
        meet("dumped")

    assert last_two(tmp_path / "trace.json") == {1: NAMES, 2: NAMES}


@layouts(one_host(3), two_hosts(0, 1, 0))
def test_a_trace_after_a_death(layout, tmp_path):
    @on(layout, killed=[2])
    def _(rank):
        two_operations()
        meet("called")
        if rank == 2:
            die()
        with pytest.raises(dist.DistBackendError, match="rank 2 exited"):
            dist.barrier()
        if rank == 0 or layout.name != "shm":
            shardline.dump_trace(tmp_path / "trace.json")

    found = operations(tmp_path / "trace.json")
    for rank in range(3 if layout.name == "shm" else 2):
        assert [name for name in found[rank] if name in NAMES] == NAMES


@every_transport
def test_a_failure_writes_a_trace_and_names_it(layout, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLINE_TRACE_DIR", str(tmp_path))

    @on(layout)
    def errors(rank):
        two_operations()
        with pytest.raises(dist.DistBackendError) as caught:
            dist.all_reduce(torch.ones(20 + rank))
        return str(caught.value)

    for rank, error in enumerate(errors):
        (path,) = [path for path in tmp_path.iterdir() if str(path) in error]
        found = operations(path)
        assert found[rank][-3:] == [*NAMES, f"all-reduce (sum) of {20 + rank} float32"]
        assert layout.name != "shm" or set(found) == {0, 1, 2}
