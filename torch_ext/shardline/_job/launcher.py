"""Finds the address at which the tasks of mpirun or srun meet.

comm/start/launcher.h reads the launchers' variables.
"""

import contextlib
import importlib
import os
import socket
import uuid

from shardline import _native

LOOPBACK = "127.0.0.1"


def locate(job: _native.Launch) -> tuple[str, str]:
    """Collective. Rank 0's address, and the job's name, which MPI may have replaced."""
    if address := os.environ.get("MASTER_ADDR"):
        return address, job.name
    if job.one_host:
        return LOOPBACK, job.name
    if not job.by_srun and (answer := _ask_mpi(job)):
        return answer
    # The step in which mpirun starts its daemons may leave out mpirun's own host.
    if address := _native.first_slurm_host(job.by_srun):
        # Only srun's own task 0 is sure to be there, and the user may have numbered the ranks
        # otherwise. If rank 0 fails, mpirun ends the rest.
        sure = job.by_srun and _native.find_tasks().rank == 0
        if sure or job.rank != 0 or is_this_host(address):
            return address, job.name
    if job.by_srun:
        raise ValueError("SLURM_STEP_NODELIST does not give the host of rank 0. Set MASTER_ADDR")
    raise ValueError(
        "mpirun does not say which host has rank 0. Install mpi4py, or pass `-x MASTER_ADDR=HOST` "
        "to Open MPI's mpirun or `-genv MASTER_ADDR HOST` to MPICH's"
    )


def is_this_host(address: str) -> bool:
    with contextlib.suppress(OSError):
        for family, kind, _, _, where in socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(where)
                return True
    return False


def _ask_mpi(job: _native.Launch) -> tuple[str, str] | None:
    try:
        world = importlib.import_module("mpi4py.MPI").COMM_WORLD
    except (ImportError, RuntimeError):  # The second: it finds no MPI library.
        return None
    if world.Get_size() != job.size:  # It is built for another MPI.
        return None
    # Not a broadcast: with ranks given by the user, rank 0 need not be MPI's.
    _, address, name = min(world.allgather((job.rank, socket.gethostname(), uuid.uuid4().hex)))
    return address, name
