"""Reads a job's ranks and rendezvous address from the variables of mpirun or srun."""

import contextlib
import dataclasses
import importlib
import os
import re
import socket
import uuid
from pathlib import Path
from typing import NamedTuple

LOOPBACK = "127.0.0.1"


class _Names(NamedTuple):
    rank: str
    size: str
    local_rank: str
    local_size: str
    job: str


_OPEN_MPI, _MVAPICH = (
    _Names(f"{x}_RANK", f"{x}_SIZE", f"{x}_LOCAL_RANK", f"{x}_LOCAL_SIZE", job)
    for x, job in (("OMPI_COMM_WORLD", "PMIX_NAMESPACE"), ("MV2_COMM_WORLD", "MPIRUN_ID"))
)
_HYDRA = _Names("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "PMI_JOBID")
_MPIS = (_OPEN_MPI, _MVAPICH, _HYDRA)

# Their launchers give no size.
_BARE_RANKS = ("PMIX_RANK", "PMI_ID", "PALS_RANKID")

# Higher ids stand for a batch script, salloc's shell or an ssh login.
_LAST_STEP_ID = 0xFFFFFFF0

_HOST = r"(?:[\w.:-]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"


@dataclasses.dataclass(frozen=True)
class Job:
    """`name` is the same on all ranks, and empty if the launcher gives none."""

    rank: int
    size: int
    local_rank: int | None
    name: str
    one_host: bool
    by_srun: bool


def integer(name: str) -> int | None:
    if not (text := os.environ.get(name)):
        return None
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{name} must be an integer, not {text!r}") from None


def find_job() -> Job | None:
    """The job of several tasks that this process belongs to."""
    for names in _MPIS:
        if not _first_set(names.rank, names.size):
            continue
        # srun --mpi=pmi2 sets these too, and Slurm's own say more.
        if names is _HYDRA and not _first_set(names.local_rank) and (job := _slurm_job()):
            return job
        return _mpi_job(names)
    if job := _slurm_job():
        return job
    for name in _BARE_RANKS:
        if rank := integer(name):
            raise ValueError(
                f"{name} is {rank}, but no variable gives the number of tasks. "
                "Set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT"
            )
    return None


def sign_of_other_tasks() -> str | None:
    """A variable that suggests that this process was not started alone. Never raises."""
    slurm = _first_set("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") if _is_step() else None
    sizes = ["WORLD_SIZE", *(names.size for names in _MPIS), slurm or "SLURM_NTASKS"]
    for name in sizes:
        if (text := os.environ.get(name, "")).isdecimal() and int(text) > 1:
            return name
    if os.environ.get("RANK", "") not in ("", "0", "-1"):
        return "RANK"
    sized = slurm or _first_set(*(names.size for names in _MPIS))
    return None if sized else _first_set(*_BARE_RANKS)


def locate(job: Job) -> tuple[Job, str]:
    """Rank 0's address, and the job, which may have gained a name. Every rank must call it."""
    if address := os.environ.get("MASTER_ADDR"):
        return job, address
    if job.one_host:
        return job, LOOPBACK
    if not job.by_srun and (answer := _ask_mpi(job)):
        return answer
    # The step in which mpirun starts its daemons may leave out mpirun's own host.
    step = ["SLURM_STEP_NODELIST"] if job.by_srun else []
    if hosts := _first_set(*step, "SLURM_JOB_NODELIST", "SLURM_NODELIST"):
        address = _first_host(hosts)
        # Only srun's own rank 0 is sure to be there. If rank 0 fails, mpirun ends the rest.
        sure = job.by_srun and integer("SLURM_PROCID") == 0
        if sure or job.rank != 0 or _is_this_host(address):
            return job, address
    if job.by_srun:
        raise ValueError("SLURM_STEP_NODELIST does not give the host of rank 0. Set MASTER_ADDR")
    raise ValueError(
        "mpirun does not say which host has rank 0. Install mpi4py, or pass `-x MASTER_ADDR=HOST` "
        "to Open MPI's mpirun or `-genv MASTER_ADDR HOST` to MPICH's"
    )


def _mpi_job(names: _Names) -> Job | None:
    if not (place := _place(names.rank, names.size, names.local_rank)):
        return None
    one_host = integer(names.local_size) == place[1]
    name = os.environ.get(names.job) or (_launcher_pid(names) if one_host else "")
    name = " ".join(filter(None, (os.environ.get("SLURM_JOB_ID"), name)))
    return Job(*place, name, one_host, by_srun=False)


def _slurm_job() -> Job | None:
    if not _is_step():
        return None
    size = _first_set("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    if not size and not integer("SLURM_PROCID"):
        return None
    if not (place := _place("SLURM_PROCID", size or "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")):
        return None
    ids = (_first_set("SLURM_JOB_ID", "SLURM_JOBID"), _first_set("SLURM_STEP_ID", "SLURM_STEPID"))
    name = ".".join(str(integer(variable)) for variable in ids if variable)
    hosts = integer(_first_set("SLURM_STEP_NUM_NODES") or "SLURM_NNODES")
    return Job(*place, name, one_host=hosts == 1, by_srun=True)


def _is_step() -> bool:
    """A batch script also has SLURM_NTASKS and SLURM_PROCID=0, but it runs only once."""
    if step := _first_set("SLURM_STEP_ID", "SLURM_STEPID"):
        with contextlib.suppress(ValueError):
            return 0 <= int(os.environ[step]) <= _LAST_STEP_ID
    return bool(_first_set("SLURM_STEP_NUM_TASKS")) or os.environ.get("SLURM_PROCID", "0") != "0"


def _place(rank_name: str, size_name: str, local_name: str) -> tuple[int, int, int | None] | None:
    """The rank, the size and the local rank, or None for a single task."""
    rank, size, local_rank = integer(rank_name), integer(size_name), integer(local_name)
    if size is None:
        raise ValueError(f"{rank_name} is set, but {size_name} is not")
    if size < 1:
        raise ValueError(f"{size_name} must be at least 1, not {size}")
    if size == 1:
        return None
    if rank is None:
        raise ValueError(
            f"{size_name} says that there are {size} tasks, but {rank_name} is not set"
        )
    for name, value in ((rank_name, rank), (local_name, local_rank)):
        if value is not None and not 0 <= value < size:
            raise ValueError(f"{name} is {value}, but {size_name} is {size}")
    return rank, size, local_rank


def _first_set(*names: str) -> str | None:
    return next((name for name in names if os.environ.get(name)), None)


def _first_host(variable: str) -> str:
    """`gpu[007-009,12],x[1-2]y[3-4]` gives `gpu007`."""
    hosts = os.environ[variable]
    if not (match := re.fullmatch(f"({_HOST})(?:,{_HOST})*", hosts)):
        raise ValueError(f"{variable} is not a list of hosts: {hosts!r}. Set MASTER_ADDR")
    return re.sub(r"\[(\d+)[^]]*]", r"\1", match[1])


def _is_this_host(address: str) -> bool:
    with contextlib.suppress(OSError):
        for family, kind, _, _, where in socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(where)
                return True
    return False


def _launcher_pid(names: _Names) -> str:
    """Hydra names no job. Its process is the first ancestor that is not a wrapper of this rank."""
    own = {os.fsencode(f"{name}={os.environ[name]}") for name in (names.rank, names.size)}
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while own <= set(Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")):
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return f"pid {pid}"


def _ask_mpi(job: Job) -> tuple[Job, str] | None:
    try:
        world = importlib.import_module("mpi4py.MPI").COMM_WORLD
    except (ImportError, RuntimeError):  # The second: it finds no MPI library.
        return None
    if world.Get_size() != job.size:  # It is built for another MPI.
        return None
    # Not a broadcast: with ranks given by the user, rank 0 need not be MPI's.
    answers = world.allgather((job.rank, socket.gethostname(), uuid.uuid4().hex))
    _, address, name = min(answers)
    return dataclasses.replace(job, name=name), address
