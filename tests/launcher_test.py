"""`init_distributed` under the variables of srun and mpirun."""

import datetime
import functools
import multiprocessing
import os
import socket
import subprocess
import sys
import time
import types
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardline
from shardline import _native
from shardline._job import distributed as _distributed
from shardline._job import launcher as _launcher
from shardline._job.rendezvous import Rendezvous
from shardline.utils import logger

EXPORTED = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
BATCH = {"SLURM_JOB_ID": os.getpid(), "SLURM_NTASKS": 8, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
ONE_SECOND = datetime.timedelta(seconds=1)


def srun(rank, step=0, hosts=1):
    return BATCH | {
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": rank // hosts,
        "SLURM_STEP_ID": step,
        "SLURM_STEP_NUM_TASKS": 2,
        "SLURM_STEP_NUM_NODES": hosts,
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
    }


def open_mpi(rank, hosts=1, prefix="OMPI"):
    values = {"RANK": rank, "SIZE": 2, "LOCAL_RANK": rank // hosts, "LOCAL_SIZE": 2 // hosts}
    return {f"{prefix}_COMM_WORLD_{name}": value for name, value in values.items()}


def pmi(rank):
    return {"PMI_RANK": rank, "PMI_SIZE": 2}


def hydra(rank):
    return pmi(rank) | {"MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": 2}


def export(variables):
    os.environ.update({name: str(value) for name, value in variables.items()})


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(autouse=True)
def clean_process(monkeypatch, caplog):
    ours = (*EXPORTED, "SLURM_", "OMPI_", "PMI", "MPI", "MV2_", "PALS_", "DS_ACCELERATOR")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    with mock.patch.dict(os.environ, kept | {"GLOO_SOCKET_IFNAME": "lo"}, clear=True):
        yield
    if dist.is_initialized():
        dist.destroy_process_group()


def _meet(variables, arguments):
    shardline.init_distributed("gloo", **arguments)
    steps = [None] * dist.get_world_size()
    dist.all_gather_object(steps, variables.get("SLURM_STEP_ID"))
    Rendezvous.of_group(None, "the test").exchange("greeting", None, timeout_s=30)
    exported = {name: os.environ.get(name) for name in EXPORTED}
    return exported | {"rank": dist.get_rank(), "steps": steps}


def _task(pipe, variables, script):
    export(variables)
    try:
        pipe.send(script())
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")
    time.sleep(60)  # Until the test ends it: the others may still need its store.


@pytest.fixture
def start():
    """Forks a task, and returns a function that waits for what it saw, or for its error."""
    processes = []

    def start(variables, script=None, **arguments):
        script = script or functools.partial(_meet, variables, arguments)
        fork = multiprocessing.get_context("fork")
        ours, theirs = fork.Pipe()
        processes.append(fork.Process(target=_task, args=(theirs, variables, script)))
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            processes[-1].start()
        return lambda: ours.recv() if ours.poll(60) else pytest.fail("the task hangs")

    yield start
    for process in processes:
        process.kill()
        process.join()


@pytest.mark.parametrize(
    ("launcher", "local_ranks"),
    [
        pytest.param(srun, "01", id="srun"),
        pytest.param(lambda r: srun(r, hosts=2) | pmi(r), "00", id="srun-pmi2-two-hosts"),
        pytest.param(lambda r: srun(r) | {"WORLD_SIZE": 2, "LOCAL_RANK": 0}, "01", id="size-only"),
        pytest.param(lambda r: srun(1 - r) | {"WORLD_SIZE": 2, "RANK": r}, "10", id="no-address"),
        pytest.param(lambda r: open_mpi(r) | srun(0), "01", id="open-mpi-in-slurm"),
        pytest.param(lambda r: hydra(r) | srun(0), "01", id="hydra-in-slurm"),
        pytest.param(lambda r: open_mpi(r, prefix="MV2") | pmi(r), "01", id="mvapich"),
        pytest.param(lambda r: pmi(r) | BATCH | {"MASTER_ADDR": "127.0.0.1"}, "01", id="bare-pmi"),
    ],
)
def test_tasks_meet(start, launcher, local_ranks):
    for rank, result in enumerate([start(launcher(rank)) for rank in range(2)]):
        seen = result()
        assert isinstance(seen, dict), seen
        assert (seen["rank"], len(seen["steps"])) == (rank, 2)
        expected = [str(rank), "2", local_ranks[rank], "127.0.0.1"]
        assert [seen[name] for name in EXPORTED[:4]] == expected
        assert 1024 < int(seen["MASTER_PORT"]) < 32768


def test_init_method_gets_the_launchers_ranks(start, tmp_path):
    results = [start(srun(rank), init_method=f"file://{tmp_path}/store") for rank in range(2)]
    assert [result()["LOCAL_RANK"] for result in results] == ["0", "1"]


def test_local_rank_is_added_to_the_users_own_variables(start, tmp_path):
    given = {"init_method": f"file://{tmp_path}/store", "world_size": 2}
    results = [start(srun(rank), rank=rank, **given) for rank in range(2)]
    assert [result()["LOCAL_RANK"] for result in results] == ["0", "1"]


@pytest.mark.parametrize(("name", "value"), [("RANK", "2"), ("MASTER_PORT", "abc")])
def test_the_users_own_variables_are_checked(monkeypatch, name, value):
    own = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for variable, text in (own | {name: value}).items():
        monkeypatch.setenv(variable, text)
    with pytest.raises(ValueError, match=f"^{name} "):
        shardline.init_distributed()


def test_two_jobs_at_once(start):
    steps = [0, 1, 0, 1]
    results = [start(srun(index // 2, step)) for index, step in enumerate(steps)]
    assert [result()["steps"] for result in results] == [[step] * 2 for step in steps]


def test_jobs_on_one_port_do_not_mix(start):
    port = {"MASTER_PORT": free_port()}
    first = start(srun(0) | port)
    for rank in (1, 0):
        assert "belongs to another job" in start(srun(rank, step=1) | port)()
    assert start(srun(1) | port)()["steps"] == first()["steps"] == [0, 0]
    assert "rank 1 came twice" in start(srun(1) | port)()


def test_a_job_on_several_hosts_listens_beyond_the_loopback_address(start):
    where = {"SLURM_STEP_NODELIST": "127.0.0.[2-3]", "MASTER_PORT": free_port()}
    results = [start(srun(rank, hosts=2) | where) for rank in range(2)]
    assert [result()["MASTER_ADDR"] for result in results] == ["127.0.0.2"] * 2
    assert "belongs to another job" in start(srun(0, step=1, hosts=2) | where)()


def test_a_store_of_another_program_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port, listener = server.getsockname()[1], server.detach()
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener)
    keys = store.num_keys()
    export(srun(1))
    with pytest.raises(RuntimeError, match="belongs to another job"):
        shardline.init_distributed(distributed_port=port, timeout=ONE_SECOND)
    assert store.num_keys() == keys


def test_hosts_may_have_counted_their_restarts_differently(start):
    """An agent counts a restart only if one of its own workers has failed."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port, listener = server.getsockname()[1], server.detach()
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    job |= {"TORCHELASTIC_USE_AGENT_STORE": True, "TORCHELASTIC_MAX_RESTARTS": 3}
    results = [start(job | {"RANK": rank, "TORCHELASTIC_RESTART_COUNT": rank}) for rank in range(2)]
    _agents_store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener)
    assert [result()["rank"] for result in results] == [0, 1]


def test_ranks_meet_in_a_store_that_earlier_attempts_have_used(start):
    """The scripts start the group themselves. The first attempt ends with one rank ahead."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port, listener = server.getsockname()[1], server.detach()
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    job |= {"TORCHELASTIC_USE_AGENT_STORE": True}
    wakes = [multiprocessing.get_context("fork").Semaphore(0) for _ in range(2)]

    def script(attempt, rank):
        wakes[attempt].acquire()
        time.sleep(0.2 * (rank == attempt))
        dist.init_process_group("shardline")
        seen = Rendezvous.of_group(None, "the test").exchange("attempt", attempt, timeout_s=30)
        if rank == 1:
            Rendezvous.of_group(None, "the test").post("attempt", "stale")
        return seen

    results = [
        [
            start(
                job | {"RANK": rank, "TORCHELASTIC_RESTART_COUNT": attempt * rank},
                script=functools.partial(script, attempt, rank),
            )
            for rank in range(2)
        ]
        for attempt in range(2)
    ]
    _agents_store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener)
    for attempt in range(2):
        for _ in range(2):
            wakes[attempt].release()
        assert [result() for result in results[attempt]] == [[attempt] * 2] * 2


def test_the_loss_of_the_rank_with_the_store_is_named(start):
    def script():
        shardline.init_distributed()
        dist.barrier()
        if dist.get_rank() == 0:
            time.sleep(0.2)
            os._exit(0)
        Rendezvous.of_group(None, "the test").exchange("greeting", None, timeout_s=3000)

    results = [start(srun(rank, step=7), script=script) for rank in range(2)]
    assert "rank 0 exited or closed its connection while rank 1 waited in the test" in results[1]()


def test_a_missing_rank_is_named(start):
    assert "rank 1 did not reach init_distributed" in start(srun(0), timeout=ONE_SECOND)()


@pytest.mark.parametrize(
    ("variables", "arguments"),
    [
        ({"RANK": 2, "WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1"}, {}),
        ({"MASTER_ADDR": "127.0.0.1"}, {"rank": 2, "world_size": 3}),
        ({}, {"rank": 2, "world_size": 3, "init_method": "file:///store"}),
        ({}, {"init_method": "file:///store?rank=2&world_size=3"}),
    ],
    ids=str,
)
def test_given_ranks_and_backend_go_straight_to_torch(monkeypatch, variables, arguments):
    export(srun(1) | {"PMI_SIZE": "junk"} | variables)
    monkeypatch.setattr(_distributed, "dist", fake := mock.Mock())
    fake.is_initialized.return_value, fake.get_world_size.return_value = False, 3
    fake.rendezvous.return_value = iter([("the store", 2, 3)])
    monkeypatch.setattr(_distributed, "_start_group", start_group := mock.Mock())
    shardline.init_distributed("shardline", **arguments)
    method, size, rank = map(arguments.get, ("init_method", "world_size", "rank"))
    fake.rendezvous.assert_called_once_with(
        method or "env://", rank or -1, size or -1, timeout=mock.ANY
    )
    start_group.assert_called_once_with("shardline", "the store", 2, 3, mock.ANY)


@pytest.mark.parametrize(
    ("variables", "arguments", "sign"),
    [
        ({}, {}, None),
        (srun(0) | {"SLURM_STEP_NUM_TASKS": 1, "PMIX_RANK": 0}, {}, None),
        (open_mpi(0) | {"OMPI_COMM_WORLD_SIZE": 1, "PMIX_RANK": 0}, {}, None),
        (BATCH, {}, "SLURM_NTASKS is 8"),
        (BATCH | {"SLURM_STEP_ID": 0xFFFFFFFA}, {}, "SLURM_NTASKS is 8"),
        (srun(1) | {"WORLD_SIZE": 1}, {}, "SLURM_STEP_NUM_TASKS is 2"),
        (hydra(1), {"world_size": 1}, "PMI_SIZE is 2"),
        (open_mpi(1), {"auto_mpi_discovery": False}, "OMPI_COMM_WORLD_SIZE is 2"),
        ({"PMIX_RANK": 0}, {}, "PMIX_RANK is 0"),
        ({"RANK": 8}, {}, "RANK is 8"),
    ],
)
def test_a_lone_rank_warns_of_other_tasks(caplog, variables, arguments, sign):
    export(variables)
    shardline.init_distributed(verbose=False, **arguments)
    assert (dist.get_world_size(), os.environ["LOCAL_RANK"]) == (1, "0")
    assert sign in caplog.text if sign else not caplog.text


@pytest.mark.parametrize("variables", [{"SLURM_STEP_ID": 3}, {"SLURM_PROCID": 5}])
def test_a_step_may_have_only_the_jobs_size(variables):
    export(BATCH | variables)
    assert _native.find_tasks().size == 8


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE must be an integer"),
        ({"WORLD_SIZE": 2}, "RANK"),
        ({"PMI_RANK": 1}, "PMI_SIZE is not"),
        ({"PMI_SIZE": 2}, "PMI_RANK is not"),
        ({"PMIX_RANK": 1}, "PMIX_RANK is 1"),
        ({"SLURM_PROCID": 1}, "SLURM_STEP_NUM_TASKS is not"),
        (hydra(2), "PMI_RANK is 2"),
        (hydra(0) | {"PMI_SIZE": 0}, "PMI_SIZE must be at least 1"),
        (srun(0) | {"SLURM_LOCALID": -1}, "SLURM_LOCALID is -1"),
        (srun(0) | {"SLURM_STEP_ID": "x"}, "SLURM_STEP_ID must be an integer"),
        (srun(0) | {"WORLD_SIZE": 2, "RANK": 2}, "RANK is 2"),
        (srun(0) | {"MASTER_PORT": 70000}, "MASTER_PORT must be"),
        (srun(0, hosts=2) | {"SLURM_STEP_NODELIST": "gpu[1-"}, "SLURM_STEP_NODELIST is not a"),
        (srun(0, hosts=2) | {"SLURM_STEP_NODELIST": ""}, "SLURM_STEP_NODELIST does not"),
        (srun(0, hosts=2) | {"SLURM_STEP_NODELIST": "a,,b[x]"}, "SLURM_STEP_NODELIST is not a"),
        (open_mpi(1, hosts=2), "-x MASTER_ADDR=HOST"),
    ],
)
def test_bad_variables_are_named(variables, message):
    export(variables)
    with pytest.raises(ValueError, match=message):
        shardline.init_distributed(timeout=ONE_SECOND)


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("gpu[007-009,12],x[1-2]y[3-4]", "gpu007"),
        ("x[1-2]y[3-4]-ib,z", "x1y3-ib"),
        ("a-1.example,b[1-2]", "a-1.example"),
        ("n[5,7]", "n5"),
    ],
)
def test_first_host(hosts, first):
    export(srun(1, hosts=2) | {"SLURM_STEP_NODELIST": hosts, "SLURM_JOB_NODELIST": "other"})
    assert _launcher.locate(_native.find_tasks())[0] == first


def test_mpirun_on_several_hosts(monkeypatch):
    export(srun(0) | open_mpi(0, hosts=2) | {"SLURM_JOB_NODELIST": "127.0.0.[3-4]"})
    job = _native.find_tasks()
    assert _launcher.locate(job) == ("127.0.0.3", job.name)

    monkeypatch.setattr(_launcher, "is_this_host", lambda address: False)
    world = mock.Mock(Get_size=lambda: 1, allgather=lambda own: [(1, "a", "x"), own])
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", types.SimpleNamespace(COMM_WORLD=world))
    with pytest.raises(ValueError, match="MASTER_ADDR"):
        _launcher.locate(job)

    world.Get_size = lambda: 2
    address, name = _launcher.locate(job)
    assert address == socket.gethostname()
    assert name != job.name


def test_hydras_job_is_named_through_a_wrapper():
    export(hydra(1))
    export({"PYTHONPATH": os.pathsep.join(sys.path)})
    code = "from shardline import _native; print(_native.find_tasks().name)"
    command = ["/bin/sh", "-c", '"$@"; true', "sh", sys.executable, "-c", code]
    assert subprocess.check_output(command, text=True) == f"pid {os.getpid()}\n"


def test_order_of_ports():
    export(srun(0))
    job = _native.find_tasks()
    assert _distributed._port(job, 4000) == 4000
    export({"MASTER_PORT": 5000})
    assert _distributed._port(job, 4000) == 5000


@pytest.mark.parametrize(
    ("variables", "cards", "current", "expected"),
    [
        ({"LOCAL_RANK": 2}, 4, 0, [2]),
        ({"LOCAL_RANK": 2}, 4, 3, [3]),
        ({"LOCAL_RANK": 2}, 1, 0, [0]),
        ({"LOCAL_RANK": 2}, 2, 0, []),
        ({"LOCAL_RANK": 2}, 0, 0, []),
        ({"LOCAL_RANK": 2, "DS_ACCELERATOR": "cpu"}, 4, 0, []),
        ({"LOCAL_RANK": "x"}, 4, 0, []),
        ({}, 4, 0, []),
    ],
    ids=str,
)
def test_the_gpu_is_picked(monkeypatch, variables, cards, current, expected):
    export(variables | {"RANK": 2, "WORLD_SIZE": 4})
    set_device = mock.Mock(side_effect=RuntimeError("a busy card must not end the job"))
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cards > 0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "set_device", set_device)
    monkeypatch.setattr(dist, "rendezvous", lambda *_, **__: iter([(None, 2, 4)]))
    monkeypatch.setattr(_distributed, "_start_group", mock.Mock())
    monkeypatch.setattr(dist, "get_world_size", lambda: 4)
    shardline.init_distributed(verbose=False)
    assert [call.args[0] for call in set_device.call_args_list] == expected
