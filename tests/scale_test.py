"""What a large job needs: few sockets, little of the store, the right interface and room for files.

tools/bench/scale.py counts the same on many hosts.
"""

import concurrent.futures
import contextlib
import os
import re
import resource
import socket
import subprocess
import time

import pytest
import torch
import torch.distributed as dist
from backend_ranks import Layout, die, directory, host_each, meet, named, on, post, wait_for
from parity import mlp
from ranks import Setup

import shardline
from shardline._job import default_group, sockets
from shardline._job.interface import choose_interface
from shardline._job.open_files import make_room_for_store
from shardline._job.rendezvous import Rendezvous

pytestmark = pytest.mark.cpu_only


class CountingStore:
    """Counts the keys that a rank reads, their bytes, and the most keys that it names at once."""

    def __init__(self, store):
        self._store = store
        self.keys = self.bytes = self.widest = 0

    def __getattr__(self, name):
        return getattr(self._store, name)

    def check(self, keys):
        self.widest = max(self.widest, len(keys))
        return self._store.check(keys)

    def get(self, key):
        return self.multi_get([key])[0]

    def multi_get(self, keys):
        values = self._store.multi_get(keys)
        self.keys += len(keys)
        self.bytes += sum(map(len, values))
        return values


def meet_on_threads(size, body, absent=()):
    """Returns each rank's result or error, and its store."""
    store = dist.HashStore()
    ranks = [Rendezvous(store, r, range(size), "the test") for r in range(size) if r not in absent]
    for rendezvous in ranks:
        rendezvous.store = CountingStore(rendezvous.store)
        rendezvous._await_attempt = lambda timeout_s: None
    with concurrent.futures.ThreadPoolExecutor(size) as pool:
        done = [pool.submit(body, rendezvous) for rendezvous in ranks]
    return [one.exception() or one.result() for one in done], [rank.store for rank in ranks]


def test_a_rank_reads_as_much_of_the_store_in_a_large_job_as_in_a_small_one(monkeypatch):
    size, names = 256, iter(range(256))
    monkeypatch.setattr(socket, "gethostname", lambda: f"host{next(names) // 8}")

    def body(rendezvous):
        hosts = rendezvous.map_hosts(60).hosts
        return len(set(hosts)), rendezvous.exchange("inputs", {"digest": "0" * 64}, 60)

    results, stores = meet_on_threads(size, body)
    assert results == [(32, [{"digest": "0" * 64}] * size)] * size
    assert sum(store.keys for store in stores) <= 4 * size
    assert sum(store.widest > 1 for store in stores) <= 2
    assert sorted(store.bytes for store in stores)[-3] < 1000


def test_one_rank_finds_out_for_all_who_is_missing():
    errors, stores = meet_on_threads(64, lambda r: r.exchange("x", None, 1), absent=[0, 40])
    assert all({0, 40} <= named(error, "did not reach") for error in errors)
    assert sum(store.widest > 1 for store in stores) == 1


def test_values_that_differ_only_in_order_or_type_stay_apart():
    values = [{"a": 1, "b": 2}, {"b": 2, "a": 1}, 1, True]
    results, _ = meet_on_threads(4, lambda r: r.exchange("x", values[r.rank], 60))
    assert [repr(result) for result in results] == [repr(values)] * 4


INTERFACES = [
    *[("lo", "127.0.0.1"), ("docker0", "172.17.0.1"), ("eth10", "10.0.0.5")],
    *[("eth1", "10.1.0.5"), ("ib0", "10.2.0.5"), ("lo", "::1"), ("veth7", "fe80::1%veth7")],
]


@pytest.mark.parametrize(
    ("pattern", "source", "expected"),
    [
        ("ib", "10.1.0.5", "ib0"),
        ("eth1", "", "eth10"),
        ("=eth1", "", "eth1"),
        ("bond,ib0:22", "", "ib0"),
        ("^docker,eth", "", "ib0"),
        ("^=docker0,eth10,eth", "", "eth1"),
        ("lo", "10.1.0.5", "lo"),
        ("veth", "10.1.0.5", "eth1"),
        ("", "10.2.0.5", "ib0"),
        ("", "127.0.0.1", "lo"),
        ("", "", "eth10"),
    ],
)
def test_the_interface_follows_nccl_and_then_the_route(monkeypatch, pattern, source, expected):
    monkeypatch.setattr(socket, "gethostname", lambda: "127.0.1.1")
    assert choose_interface(INTERFACES, pattern, source) == expected


@pytest.mark.parametrize("variables", [{"NCCL_SOCKET_IFNAME": "^lo"}, {}], ids=["nccl", "route"])
def test_hosts_whose_names_mean_the_loopback_connect_without_gloos_variable(variables):
    @on(Layout("namespaces", (0, 1)), start=False)
    def _(rank):
        expected = os.environ.pop("GLOO_SOCKET_IFNAME")
        os.environ.update(variables, RANK=str(rank), WORLD_SIZE="2", MASTER_PORT="29500")
        os.environ["MASTER_ADDR"] = ["127.0.1.1", "192.0.2.1"][rank]
        shardline.init_distributed()
        assert os.environ["GLOO_SOCKET_IFNAME"] == expected
        for group in (None, dist.new_group(backend="shardline")):
            dist.all_reduce(total := torch.ones(1), group=group)
            assert total == 2
        meet("done")


def connections():
    found = 0
    for number in sockets._sockets():
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(number)) as one:
            found += one.family == socket.AF_INET and bool(one.getpeername())
    return found


def test_ranks_connect_on_first_use_and_a_limit_on_files_is_named():
    @on(host_each(4), start=False)
    def _(rank):
        if rank == 0:  # A store in a file would need to open that.
            server = dist.TCPStore("127.0.0.1", 0, is_master=True)
            (directory() / "port").write_text(str(server.port))
        meet("served")
        store = dist.TCPStore("127.0.0.1", int((directory() / "port").read_text()))
        meet("joined")
        before = connections()
        os.close(lowest_free := os.dup(0))  # All below it stay open.
        meet("counted before")
        dist.init_process_group("shardline", store=store, rank=rank, world_size=4)
        assert connections() - before == [2, 2, 1, 1][rank]  # The tree that spread the addresses.
        meet("counted")
        if rank > 1:  # Both call at once.
            got, other = torch.zeros(1), 5 - rank
            for work in (dist.isend(torch.ones(1), other), dist.irecv(got, other)):
                work.wait()
            assert got == 1
        meet("sent")
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        if rank == 3:
            resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
            store.set("limited", "")
        store.wait(["limited"])  # Or rank 3 could have taken its calls already.
        with pytest.raises(dist.DistBackendError) as caught:
            dist.barrier()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert re.search(r"on rank 3: .* limit of \d+ open files", str(caught.value))
        meet("named")


def test_a_death_is_named_by_ranks_that_never_were_connected_to_it():
    @on(host_each(4), killed=[3])
    def _(rank):
        if rank == 3:
            die()
        elif rank == 2:
            wait_for("noticed")  # Afterwards the group has failed.
            with pytest.raises(dist.DistBackendError, match="rank 3 exited"):
                dist.recv(torch.zeros(1), 3)
            post("named")
        elif rank == 0:  # As while a subgroup starts.
            while default_group.departed([3]) != [3]:
                time.sleep(0.01)
            post("noticed")
        wait_for("named")
        wait_for("noticed")


def test_a_large_default_group_is_no_mesh_and_still_shows_a_death(capfd):
    @on(host_each(5), start=False, killed=[2])
    def _(rank):
        default_group._MOST_IN_A_MESH = 4
        store = f"file://{directory()}/store"
        shardline.init_distributed(init_method=store, rank=rank, world_size=5)
        assert connections() == 2
        meet("counted")
        if rank == 2:
            die()
        with pytest.raises(RuntimeError, match=r"rank 2 exited .* waited in initialize"):
            shardline.initialize(model=mlp(), config=Setup(1, 5, "gloo").config(timeout_s=3000))
        post(f"named {rank}")
        for other in (0, 1, 3, 4):
            wait_for(f"named {other}")

    assert "NOT connected" not in capfd.readouterr().out


def test_the_stores_server_gets_room_or_an_error_that_names_the_limit():
    @on(host_each(1), start=False)
    def _(rank):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1024))
        os.environ.update(RANK="0", WORLD_SIZE="1024", MASTER_ADDR="127.0.0.1")
        with pytest.raises(RuntimeError, match=r"1024 ranks, but its hard limit .* is 1024"):
            shardline.init_distributed()

        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as torchrun:
            os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
            os.getppid = lambda: torchrun.pid
            make_room_for_store(0, 512)
            assert resource.prlimit(torchrun.pid, resource.RLIMIT_NOFILE) == (1024, 1024)
