"""Counts the sockets and the store's traffic of a job on many hosts, each a network namespace.

docs/hosts.md has the method. It needs `ip` and user namespaces.
"""

import argparse
import contextlib
import functools
import gc
import json
import multiprocessing
import os
import resource
import socket
import statistics
import struct
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cluster
import gpus  # type: ignore[import-not-found]
import peers
import tables
import torch
import torch._dynamo  # torch.optim imports it on first use, which the ranks can share.
import torch.distributed as dist

import shardline
from shardline import _native
from shardline._backend.call import Call, Kind
from shardline._backend.host import Host
from shardline._job.connection import JobConnection
from shardline._job.rendezvous import Rendezvous

PORT = 29500
OPEN_FILES = 1024
DEADLINE_S = 900
# tcpi_bytes_acked, tcpi_bytes_received and tcpi_data_segs_out of Linux's struct tcp_info.
TCP_INFO = struct.Struct("120xQQ20xI")


def train(rank: int, ranks: int, router: int) -> object:
    """Three steps of stage 3 on the simulated GPU."""
    gpus.MODE = "simulated"
    gpus.start(rank, ranks)
    start_engine = _native.start_engine

    def start_on_one_host(*arguments: Any) -> Any:
        """The simulated NCCL has only shared memory. Our own sockets stay in the host."""
        os.setns(router, os.CLONE_NEWNET)
        return start_engine(*arguments)

    _native.start_engine = start_on_one_host
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "Adam"},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
        "shardline": {"transport": "nccl"},
    }
    torch.manual_seed(0)
    engine, *_ = shardline.initialize(model=torch.nn.Linear(32, 32), config=config)
    for _ in range(3):
        engine.backward(engine(torch.ones(1, 32)).sum())
        engine.step()
    return engine


def connect(rank: int, ranks: int, router: int) -> object:
    """An engine's kind of connection with one lane, and three small all-gathers on it."""
    rendezvous = Rendezvous.of_group(None, "the benchmark")
    host_map = rendezvous.map_hosts(DEADLINE_S)
    connection = JobConnection(rendezvous, host_map, ["collectives"], DEADLINE_S)
    channel = Host(connection.native, rank, ranks)
    own, every = torch.tensor([rank]), torch.empty(ranks, dtype=torch.long)
    for _ in range(3):
        channel.run(Call(Kind.ALL_GATHER, own, every, own.dtype, own.nbytes), DEADLINE_S)
    if every.tolist() != list(range(ranks)):
        raise RuntimeError(f"the all-gather gave {every}")
    return connection, channel


def count() -> dict[str, int]:
    """This process's TCP connections, and what has passed over the one to the store."""
    names = os.listdir("/proc/self/fd")
    counts = {"files": len(names) - 1, "peers": 0, "requests": 0, "sent": 0, "received": 0}
    for name in names:
        with contextlib.suppress(OSError):  # It is no TCP connection.
            # Given a type that says so, Python leaves the socket's blocking mode alone.
            one = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=int(name))
            try:
                info = one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO.size)
                if one.getpeername()[1] == PORT:
                    sent, received, requests = TCP_INFO.unpack(info)
                    counts.update(sent=sent, received=received, requests=requests)
                elif one.getsockname()[1] != PORT:
                    counts["peers"] += 1
            finally:
                one.detach()
    return counts


def run_rank(
    work: Callable[..., object], hosts: cluster.Cluster, members: int, results: Path, rank: int
) -> None:
    ranks = len(hosts.hosts) * members
    try:
        os.setns(hosts.hosts[rank // members], os.CLONE_NEWNET)
        for network in hosts.hosts:
            os.close(network)
        # Only the store's server needs more, and only in a job that nearly fills the limit.
        hard = 2 * ranks if rank == 0 and ranks > OPEN_FILES * 7 // 8 else OPEN_FILES
        resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, hard))
        os.environ.pop("GLOO_SOCKET_IFNAME", None)
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK=str(rank % members))
        os.environ.update(MASTER_ADDR=cluster.address(0), MASTER_PORT=str(PORT))
        os.environ.update(NCCL_SOCKET_IFNAME=cluster.INTERFACE[:-1])
        torch.set_num_threads(1)
        shardline.init_distributed("gloo", verbose=False)
        _kept = work(rank, dist.get_world_size(), hosts.router)
        (results / f"{rank}").write_text(json.dumps(count()))
        (results / f"{rank}").rename(results / f"{rank}.json")
        time.sleep(DEADLINE_S)  # The others still need this rank.
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def run_job(work: Callable[..., object], hosts: int, members: int, results: Path) -> None:
    body = functools.partial(run_rank, work, cluster.Cluster(hosts), members, results)
    gc.freeze()  # Or each rank would copy the pages of torch's objects.
    ranks = []
    try:
        for rank in range(hosts * members):
            if (pid := os.fork()) == 0:
                body(rank)
            ranks.append(pid)
        deadline = time.monotonic() + DEADLINE_S
        while len(list(results.glob("*.json"))) < len(ranks):
            if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                raise RuntimeError("a rank has failed")
            if time.monotonic() > deadline:
                raise RuntimeError(f"the job was not done within {DEADLINE_S} s")
            time.sleep(0.5)
    finally:
        for pid in reversed(ranks):
            os.kill(pid, 9)
        for pid in ranks:
            os.waitpid(pid, 0)


def measure(work: Callable[..., object], hosts: int, members: int) -> list[dict[str, int]]:
    with tempfile.TemporaryDirectory() as name:
        arguments = (work, hosts, members, Path(name))
        job = multiprocessing.get_context("fork").Process(target=run_job, args=arguments)
        job.start()
        job.join()
        if job.exitcode:
            raise SystemExit(f"the job on {hosts} hosts has failed")
        return [json.loads(Path(name, f"{r}.json").read_text()) for r in range(hosts * members)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hosts", type=peers.positive, nargs="+", help="one job for each number")
    parser.add_argument("--ranks-per-host", type=peers.positive, default=8)
    parser.add_argument("--connect-only", action="store_true", help="no engine, for more ranks")
    args = parser.parse_args()
    header = ["Hosts", "Ranks", "Connections, median", "Connections, most", "Open files, most"]
    header += ["Open files, rank 0", "Store requests", "Bytes to the store", "Bytes from the store"]
    rows = []
    for hosts in args.hosts:
        ranks = measure(connect if args.connect_only else train, hosts, args.ranks_per_host)
        links = [rank["peers"] for rank in ranks]
        files = [rank["files"] for rank in ranks]
        store = [statistics.mean(r[key] for r in ranks) for key in ("requests", "sent", "received")]
        row = [hosts, len(ranks), statistics.median(links), max(links), max(files[1:], default=0)]
        rows.append([f"{round(value):,}" for value in (*row, files[0], *store)])
    print(tables.table(header, rows))


if __name__ == "__main__":
    main()
