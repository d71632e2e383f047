"""Starts torch.distributed."""

import contextlib
import datetime
import errno
import os
import socket
import time
import zlib
from typing import Any

import torch.distributed as dist

from shardline._job import default_group
from shardline._job.gpu import gpu_by_default, pick_gpu, require_gpu
from shardline._job.health.failure import RankState, not_reached
from shardline._job.interface import settle_interface
from shardline._job.launcher import LOOPBACK, locate
from shardline._job.open_files import make_room_for_store, raise_limit
from shardline._job.rendezvous import Rendezvous
from shardline._job.sockets import kept_from_children
from shardline._native import Launch, find_tasks, integer_variable, name_ranks, sign_of_other_tasks
from shardline._util.logging import logger

DEFAULT_PORT = 29500

# Below torchrun's ports, and those that Linux gives to outgoing connections.
_JOB_PORTS = range(12000, 29000)
_OWNER_KEY = "shardline/owner"
_ALL_CAME_KEY = "all came"
# After this, rank 0 says who is missing, and the others give up on a store that is not signed.
_LONG_WAIT_S = 30.0
_DEFAULT_TIMEOUT = datetime.timedelta(minutes=30)


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = DEFAULT_PORT,
    verbose: bool = True,
    timeout: datetime.timedelta = _DEFAULT_TIMEOUT,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Any = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Creates the default process group, unless there is one already, and picks the rank's GPU.

    The ranks come from the arguments, or from the variables of torchrun, mpirun or srun, in that
    order. With none, the process is the only rank. The default backend is Gloo for CPU tensors
    and, with a GPU, NCCL for its own. A `timeout` other than the default also holds for a group
    that exists already. It is the default deadline of the engines that are created afterwards.
    """
    if config is not None:
        raise ValueError("init_distributed does not support `config`; pass it to initialize")
    if not isinstance(timeout, datetime.timedelta) or timeout <= datetime.timedelta(0):
        raise ValueError(f"`timeout` must be a positive datetime.timedelta, not {timeout!r}")
    if dist.is_initialized():
        if dist_backend and dist_backend.lower() not in (existing := dist.get_backend()):
            logger.warning("the process group exists, and keeps its backend %r", existing)
        if timeout != _DEFAULT_TIMEOUT:
            dist.distributed_c10d._get_default_group().set_timeout(timeout)
        return
    if dist_init_required is False:
        raise RuntimeError("dist_init_required is False, but there is no process group")

    backend = dist_backend or ("cpu:gloo,cuda:nccl" if gpu_by_default() else "gloo")
    if dist_backend and "nccl" in dist_backend.lower():
        require_gpu(
            0, f"`dist_backend` is {dist_backend!r}, which needs a GPU", "On the CPU, leave it out"
        )
    size = world_size if world_size > 0 else integer_variable("WORLD_SIZE")
    if auto_mpi_discovery and (job := _discover(init_method, rank, size)):
        with kept_from_children():
            _start(job, backend, init_method, distributed_port, timeout)
    elif init_method is None and (size is None or size <= 1):
        os.environ.setdefault("LOCAL_RANK", "0")
        store = dist.HashStore()
        dist.init_process_group(backend, store=store, rank=0, world_size=1, timeout=timeout)
    else:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
        if init_method in (None, "env://"):
            _check_variables(rank, size)
        with kept_from_children():
            if backend.lower() == "mpi":  # It has no store.
                dist.init_process_group(backend, init_method, timeout, world_size, rank)
            else:
                _make_room(init_method, rank if rank >= 0 else integer_variable("RANK"), size)
                method = init_method or "env://"
                store, rank, size = next(dist.rendezvous(method, rank, world_size, timeout=timeout))
                _start_group(backend, store, rank, size, timeout)
        if auto_mpi_discovery:
            _take_local_rank()

    if dist.get_world_size() > 1:
        pick_gpu()
    elif sign := sign_of_other_tasks():
        logger.warning(
            "%s is %s, but this process runs as the only rank. To train together, start every "
            "task with srun, mpirun or torchrun, and leave WORLD_SIZE and auto_mpi_discovery alone",
            sign,
            os.environ[sign],
        )
    if verbose and dist.get_rank() == 0:
        logger.info("started torch.distributed: %d rank(s), %s", dist.get_world_size(), backend)


def _discover(init_method: str | None, rank: int, size: int | None) -> Launch | None:
    """The launcher's job, if it has to supply something that the user has not."""
    if (size is not None and size <= 1) or "rank=" in (init_method or ""):
        return None
    # Without a size, RANK may mean anything.
    given = rank if rank >= 0 else integer_variable("RANK") if size else None
    if init_method in (None, "env://"):
        complete = size and given is not None and bool(os.environ.get("MASTER_ADDR"))
    else:  # torch reads no variables for other methods.
        complete = size and rank >= 0
    if complete or (job := find_tasks()).size == 1 or size not in (None, job.size):
        return None
    if given is None:
        return job
    if not 0 <= given < job.size:
        name = "`rank`" if rank >= 0 else "RANK"
        raise ValueError(f"{name} is {given}, but the job has {job.size} tasks")
    job.rank = given
    return job


def _check_variables(rank: int, size: int | None) -> None:
    """torch would wait for a rank that cannot exist, and does not name a bad port."""
    integer_variable("MASTER_PORT")
    name, given = ("`rank`", rank) if rank >= 0 else ("RANK", integer_variable("RANK"))
    if size and given is not None and given >= size:
        raise ValueError(f"{name} is {given}, but the {size} ranks are counted from 0")


def _make_room(init_method: str | None, rank: int | None, size: int | None) -> None:
    if size and (init_method or "env://").startswith(("env://", "tcp://")):
        make_room_for_store(rank, size)
    raise_limit(size or 1)


def _start_group(
    backend: str, store: dist.Store, rank: int, size: int, timeout: datetime.timedelta
) -> None:
    """In a store of the rendezvous, or torch would find the addresses from before a restart."""
    store.set_timeout(timeout)
    rendezvous = Rendezvous(store, rank, range(size), "init_distributed")
    settle_interface(rendezvous, timeout.total_seconds())
    with default_group.without_a_large_mesh(backend, size):
        dist.init_process_group(backend, None, timeout, size, rank, rendezvous.store)


def _take_local_rank() -> None:
    """For scripts that export the other variables from the launcher's themselves."""
    with contextlib.suppress(ValueError):
        job = find_tasks()
        if 1 < job.size == dist.get_world_size() and job.local_rank is not None:
            os.environ.setdefault("LOCAL_RANK", str(job.local_rank))


def _start(
    job: Launch, backend: str, init_method: str | None, port: int, timeout: datetime.timedelta
) -> None:
    store: dist.Store
    _make_room(init_method, job.rank, job.size)
    if init_method is None or init_method == "env://":
        address, job.name = locate(job)
        port = _port(job, port)
        store = _open_store(job, address, port, timeout)
        where = {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
    else:
        store, _, _ = next(dist.rendezvous(init_method, job.rank, job.size, timeout=timeout))
        store.set_timeout(timeout)
        where = {}
    store = dist.PrefixStore(f"job {job.name}", store)
    local_rank = _await_tasks(job, store, timeout)
    os.environ.update(
        where, RANK=str(job.rank), WORLD_SIZE=str(job.size), LOCAL_RANK=str(local_rank)
    )
    _start_group(backend, store, job.rank, job.size, timeout)


def _port(job: Launch, given: int) -> int:
    name, port = "MASTER_PORT", integer_variable("MASTER_PORT")
    if port is None:
        name, port = "`distributed_port`", given
        if given == DEFAULT_PORT and job.name:
            return _JOB_PORTS[zlib.crc32(job.name.encode()) % len(_JOB_PORTS)]
    if not 0 < port < 65536:
        raise ValueError(f"{name} must be from 1 to 65535, not {port}")
    return port


def _open_store(job: Launch, address: str, port: int, timeout: datetime.timedelta) -> dist.Store:
    """Rank 0 serves it and signs it, so that ranks of another job notice before they write."""
    taken = f"port {port} on {address} belongs to another job or program. Set another MASTER_PORT"
    signature = f"{job.name}/{job.size}".encode()
    if job.rank != 0:
        store = dist.TCPStore(address, port, timeout=timeout, wait_for_workers=False)
        signed = _appear(store, [_OWNER_KEY], min(_LONG_WAIT_S, timeout.total_seconds()))
        if not signed or store.get(_OWNER_KEY) != signature:
            raise RuntimeError(taken)
        return store
    local = address == LOOPBACK
    try:
        # torch's own socket listens on every interface, which a job on one host does not need.
        # Only with that socket does torch share a store that this process has on the port already.
        store = dist.TCPStore(
            address,
            port,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=socket.create_server((address, port)).detach() if local else None,
        )
    except (OSError, dist.DistNetworkError) as error:
        if not _in_use(address if local else "", port):
            raise
        raise RuntimeError(taken) from error
    store.set(_OWNER_KEY, signature.decode())
    return store


def _in_use(address: str, port: int) -> bool:
    """Tries the port, because torch's error has no errno."""
    try:
        socket.create_server((address, port)).close()
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False


def _await_tasks(job: Launch, store: dist.Store, timeout: datetime.timedelta) -> int:
    """Rank 0 waits for every rank. Returns the local rank."""
    if store.add(f"claims/{job.rank}", 1) > 1:
        raise RuntimeError(f"rank {job.rank} came twice. Give each job its own MASTER_PORT")
    keys = [f"hosts/{rank}" for rank in range(job.size)]
    host = f"ranks of {socket.gethostname()}"
    store.append(host, f"{job.rank} ")  # type: ignore[attr-defined]
    store.set(keys[job.rank], "")

    def absent() -> list[int]:
        return [rank for rank, key in enumerate(keys) if not store.check([key])]

    seconds = timeout.total_seconds()
    if job.rank == 0 and not _appear(store, keys, min(_LONG_WAIT_S, seconds)):
        late = name_ranks(absent())
        logger.warning("waiting for %s of %d tasks. To run alone, set WORLD_SIZE=1", late, job.size)
        if not _appear(store, keys, seconds - _LONG_WAIT_S):
            failure = not_reached(absent(), RankState(0, "init_distributed"), seconds)
            raise RuntimeError(failure.describe())
    if job.rank == 0:
        store.set(_ALL_CAME_KEY, "")
    if job.local_rank is not None:
        return job.local_rank
    store.wait([_ALL_CAME_KEY])
    return sum(int(rank) < job.rank for rank in store.get(host).split())


def _appear(store: dist.Store, keys: list[str], seconds: float) -> bool:
    """Store.wait would print its own errors, and not heed Ctrl-C."""
    deadline = time.monotonic() + seconds
    while not store.check(keys):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
