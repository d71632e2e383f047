"""Runs code on forked ranks of the torch.distributed backend "shardline"."""

import contextlib
import ctypes
import dataclasses
import faulthandler
import functools
import multiprocessing
import os
import pickle
import re
import signal
import socket
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import backend_network
import gpus
import pytest
import torch
import torch.distributed as dist

import shardline  # noqa: F401  Registers the backend.

BACKEND = "shardline"
# A job that takes this long hangs. Groups wait longer, so no error is the deadline's by accident.
HANG_S = 180 if gpus.MODE == "real" else 60
LONG = timedelta(seconds=10 * HANG_S)
SHORT = timedelta(seconds=1)
MISMATCH = "the ranks called different operations"

_PR_SET_PDEATHSIG = 1
_NEW_FILE = os.O_WRONLY | os.O_CREAT
_job = _rank = None  # Set in a rank's process.


@dataclasses.dataclass(frozen=True)
class Layout:
    name: str
    hosts: tuple  # The host of each rank.

    def __str__(self):
        if self.name in ("hosts", "namespaces"):
            return f"{self.name}-{''.join(map(str, self.hosts))}"
        return f"{self.name}-{self.size}ranks"

    @property
    def size(self):
        return len(self.hosts)

    @property
    def nccl(self):
        return self.name in ("nccl-stand-in", "gpu")


def one_host(size, name="shm"):
    return Layout(name, (0,) * size)


def host_each(size):
    return Layout("gloo", tuple(range(size)))


def two_hosts(*hosts):
    return Layout("hosts", hosts)


def every_layout():
    if gpus.MODE == "real":
        return [one_host(size, "gpu") for size in (1, 2, 3, 4)]
    return [
        *(one_host(size) for size in (1, 2, 3, 4)),
        *(host_each(size) for size in (2, 3, 4)),
        two_hosts(0, 1, 0),
        two_hosts(0, 0, 1, 0),
        two_hosts(0, 1, 1, 0),
        Layout("namespaces", (0, 0, 1, 1)),
        *(one_host(size, "nccl-stand-in") for size in (1, 2, 3, 4)),
    ]


def layouts(*chosen):
    return pytest.mark.parametrize("layout", chosen, ids=str)


def several(layout):
    return layout.size > 1


def not_nccl(layout):
    return not layout.nccl


def named_segments():
    """Apart from those of torch's OpenMP, and of CUDA and NCCL in any process of the host."""
    foreign = ("__KMP", "cuda.", "nccl-")
    return {name for name in os.listdir("/dev/shm") if not name.startswith(foreign)}


def named(error, verb):
    """The ranks in phrases such as "rank 1, 3 exited"."""
    lists = re.findall(rf"ranks? (\d+(?:(?:,| and)(?: rank)? \d+)*) {verb}", str(error))
    return {int(rank) for ranks in lists for rank in re.findall(r"\d+", ranks)}


def table(error):
    """A mismatch's rows, as {"0, 2": "all-reduce (sum) of 8 float32", ...}."""
    assert MISMATCH in str(error), str(error)
    return dict(re.findall(r"^  rank (\d+(?:, \d+)*): (.*)$", str(error), re.MULTILINE))


# For ranks. Events are files, so they order ranks without the backend's help.


def directory():
    return _job.directory


def init(backend=None, store="store", timeout=LONG):
    size = _job.layout.size
    file = dist.FileStore(str(directory() / store), size)
    dist.init_process_group(
        backend or BACKEND, store=file, rank=_rank, world_size=size, timeout=timeout
    )


def post(event):
    (directory() / f"{event}.event").touch()


def wait_for(event):
    while not (directory() / f"{event}.event").exists():
        time.sleep(0.005)


def meet(event):
    post(f"{event}.{_rank}")
    for rank in range(_job.layout.size):
        wait_for(f"{event}.{rank}")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def stop():
    """Until the job's other ranks have exited, if this one is `late`."""
    os.kill(os.getpid(), signal.SIGSTOP)


def sleep():
    """As `stop`, but other threads run on."""
    wait_for("others-exited")


class Job:
    """Starts `body(rank)` on every rank. Ranks in `killed` must end by SIGKILL, others with 0."""

    def __init__(self, layout, body, *, backend=None, start=True, killed=(), late=()):
        if layout.name == "namespaces":
            backend_network.require()
        self.layout, self._killed, self._late = layout, killed, late
        self._scratch = tempfile.TemporaryDirectory()
        self.directory = Path(self._scratch.name)
        (self.directory / "tmp").mkdir()
        self._segments = named_segments()
        fork = multiprocessing.get_context("fork")
        self._processes = [
            fork.Process(target=self._main, args=(rank, body, backend, start))
            for rank in range(layout.size)
        ]
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            for process in self._processes:
                process.start()

    def _settle(self, rank):
        host, interface = self.layout.hosts[rank], "lo"
        if self.layout.name == "namespaces":
            interface = backend_network.enter(host)
        elif self.layout.name in ("gloo", "hosts"):
            socket.gethostname = lambda: f"host{host}"
        elif self.layout.name == "nccl-stand-in":
            from nccl_stand_in import stand_in_for_nccl

            stand_in_for_nccl()
        elif self.layout.name == "gpu":
            gpus.start(rank, self.layout.size)
        os.environ["GLOO_SOCKET_IFNAME"] = interface
        os.environ["TMPDIR"] = tempfile.tempdir = str(self.directory / "tmp")
        os.setpgid(0, 0)  # So that its children can be found.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        faulthandler.register(signal.SIGUSR1, os.open(self._file(rank, "stack"), _NEW_FILE))
        torch.set_num_threads(1)

    def _main(self, rank, body, backend, start):
        global _job, _rank
        _job, _rank = self, rank
        try:
            self._settle(rank)
            if start:
                init(backend)
                meet("started")
            self._file(rank, "result").write_bytes(pickle.dumps(body(rank)))
            if dist.is_initialized():
                dist.destroy_process_group()
        except BaseException:
            self._file(rank, "error").write_text(traceback.format_exc())
            sys.stdout.flush()
            os._exit(1)

    def _file(self, rank, kind):
        return self.directory / f"{rank}.{kind}"

    def _signal_live(self, number):
        for process in self._processes:
            if process.exitcode is None:
                os.kill(process.pid, number)

    def _fail(self, what):
        time.sleep(0.1)  # For the other ranks' errors.
        codes = [process.exitcode for process in self._processes]
        self._signal_live(signal.SIGUSR1)
        time.sleep(0.1)
        paths = sorted(self.directory.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
        paths += sorted(self.directory.glob("*.stack"))
        texts = [f"{path.name}:\n{text}" for path in paths if (text := path.read_text())]
        pytest.fail("\n".join([f"{what}; exit codes {codes}", *texts]), pytrace=False)

    def wait(self, progress=lambda: None):
        """Returns each rank's result. A change in `progress()` shows that the job does not hang."""
        seen, deadline = progress(), time.monotonic() + HANG_S
        while True:
            codes = dict(enumerate(process.exitcode for process in self._processes))
            for rank, code in codes.items():
                if code not in (None, -signal.SIGKILL if rank in self._killed else 0):
                    self._fail(f"rank {rank} failed")
            live = {rank for rank, code in codes.items() if code is None}
            if not live:
                break
            if live <= set(self._late):
                (self.directory / "others-exited.event").touch()
                self._signal_live(signal.SIGCONT)
            if (now := progress()) != seen:
                seen, deadline = now, time.monotonic() + HANG_S
            if time.monotonic() > deadline:
                self._fail(f"ranks {sorted(live)} hang")
            time.sleep(0.01)
        return [
            None if rank in self._killed else pickle.loads(self._file(rank, "result").read_bytes())
            for rank in codes
        ]

    def left_behind(self):
        """After `wait`."""
        found = [f"/dev/shm/{name}" for name in named_segments() - self._segments]
        found += map(str, (self.directory / "tmp").iterdir())
        for rank, process in enumerate(self._processes):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, 0)
                found.append(f"a child of rank {rank}")
        return found

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._scratch.cleanup()


def run(layout, body, **options):
    with contextlib.closing(Job(layout, body, **options)) as job:
        return job.wait()


def on(layout, **options):
    """Decorates `body(rank)`, runs it at once, and leaves the ranks' results under its name."""
    return functools.partial(run, layout, **options)


class Suite:
    """Checks that share one job a layout. After a failure, the rest go on in a new job."""

    def __init__(self):
        self._checks, self._applies, self._outcomes = {}, {}, {}

    def add(self, name, check, where=lambda layout: True):
        assert name not in self._checks, name
        self._checks[name], self._applies[name] = check, where

    def check(self, where=lambda layout: True):
        """Decorates `check(rank, size)`."""
        return lambda check: self.add(check.__name__, check, where)

    def cases(self, chosen):
        """Parametrizes a test by `layout` and `check`."""
        pairs = [(at, name) for at in chosen for name in self._checks if self._applies[name](at)]
        return pytest.mark.parametrize(("layout", "check"), pairs, ids=str)

    def results(self, request, layout, check, backend=None):
        """What `check` returned on each rank. Runs it with the later checks that pytest chose."""
        if (layout, backend, check) not in self._outcomes:
            items, own = request.session.items, request.node.callspec.params["layout"]
            cases = [
                item.callspec.params
                for item in items[items.index(request.node) :]
                if getattr(item, "function", None) is request.function
            ]
            self._run(layout, backend, [case["check"] for case in cases if case["layout"] == own])
        outcome = self._outcomes[layout, backend, check]
        if isinstance(outcome, str):
            pytest.fail(outcome, pytrace=False)
        return outcome

    def _run(self, layout, backend, names):
        def body(rank):
            with open(directory() / f"{rank}.log", "wb", buffering=0) as log:
                for name in names:
                    log.write(pickle.dumps(self._checks[name](rank, layout.size)))

        with contextlib.closing(Job(layout, body, backend=backend)) as job:
            logs = [job.directory / f"{rank}.log" for rank in range(layout.size)]
            failure = None
            try:
                job.wait(lambda: logs[0].exists() and logs[0].stat().st_size)
            except pytest.fail.Exception as error:
                failure = str(error)
            started = any(log.exists() for log in logs)
            passed = list(zip(*map(_records, logs), strict=False))
        outcomes = dict(zip(names, passed, strict=False))
        if failure:  # One at the exit counts against the last check.
            blamed = [names[min(len(passed), len(names) - 1)]] if started else names
            outcomes |= dict.fromkeys(blamed, failure)
        self._outcomes |= {(layout, backend, name): value for name, value in outcomes.items()}


def _records(path):
    with contextlib.suppress(FileNotFoundError, EOFError), path.open("rb") as file:
        while True:
            yield pickle.load(file)
