"""A lighthouse on the loopback, and replicas that are forked jobs of their own."""

import multiprocessing
import os
import socket
import tempfile
import time
import warnings
from pathlib import Path

import gpus
import pytest
import ranks
import torch

os.environ.setdefault("RUST_LOG", "error")

import torchft
from torchft.coordination import LighthouseServer

_FORK = multiprocessing.get_context("fork")
_DEADLINE_S = 120


class _InPlaceOfNccl(torchft.ProcessGroupGloo):
    """For simulated CUDA tensors. Like NCCL it takes no others, and it sends them over Gloo."""

    def _through_host(self, tensors, call):
        assert all(tensor.is_cuda for tensor in tensors)
        copies = [tensor.cpu() for tensor in tensors]
        call(copies).wait()
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)
        return torchft.work._DummyWork(tensors)

    def allreduce(self, tensors, options):
        return self._through_host(tensors, lambda own: self.parent.allreduce(own, options))

    def allgather(self, results, tensors, options):
        return self._through_host(
            [*results[0], *tensors],
            lambda own: self.parent.allgather([own[:-1]], own[-1:], options),
        )

    def send(self, tensors, rank, tag):
        return self._through_host(tensors, lambda own: self.parent.send(own, rank, tag))

    def recv(self, tensors, rank, tag):
        return self._through_host(tensors, lambda own: self.parent.recv(own, rank, tag))


if gpus.MODE == "simulated":
    torchft.ProcessGroupNCCL = _InPlaceOfNccl


def _serve(listener, together):
    port = listener.getsockname()[1]
    server = LighthouseServer(
        f"127.0.0.1:{port}",
        together,
        join_timeout_ms=60_000,
        quorum_tick_ms=10,
        heartbeat_timeout_ms=1500,
    )
    time.sleep(10 * _DEADLINE_S)
    server.shutdown()


class Job:
    def __init__(self, directory, processes):
        self.directory, self.processes = directory, processes

    def _wait(self, is_over):
        deadline = time.monotonic() + _DEADLINE_S
        while not is_over():
            if paths := list(self.directory.parent.glob("*/*.error")):
                time.sleep(0.2)  # They may still be empty.
                pytest.fail("\n".join(path.read_text() for path in paths), pytrace=False)
            assert time.monotonic() < deadline, "the job hangs"
            time.sleep(0.01)

    def result(self):
        """What the body has returned on rank 0."""
        self._wait(lambda: len(list(self.directory.glob("*.done"))) == len(self.processes))
        return torch.load(self.directory / "0.result", weights_only=False)

    def await_kill(self):
        """Once a rank has been killed, ends the others as torchrun does."""
        self._wait(lambda: any(process.exitcode == -9 for process in self.processes))
        for process in self.processes:
            process.kill()


class Cluster:
    """The lighthouse gives no quorum to fewer than `together` replicas."""

    def __init__(self, together=1):
        self._processes = []
        self._directory = tempfile.TemporaryDirectory()
        # While it is bound and does not listen, it keeps the port for the lighthouse.
        self._listener = socket.socket()
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._listener.bind(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.lighthouse = self._fork(_serve, self._listener, together)

    def _fork(self, target, *arguments):
        self._processes.append(process := _FORK.Process(target=target, args=arguments))
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            process.start()
        return process

    def start(self, replica, body, size=2, replicas=2):
        """Runs `body(replica, rank)` with torchft's variables."""
        directory = Path(tempfile.mkdtemp(dir=self._directory.name))

        def run(rank):
            os.environ.update(
                TORCHFT_LIGHTHOUSE=self.address,
                REPLICA_GROUP_ID=str(replica),
                NUM_REPLICA_GROUPS=str(replicas),
            )
            torch.save(body(replica, rank), directory / f"{rank}.result")

        forks = [self._fork(ranks._main, run, rank, size, directory, True) for rank in range(size)]
        return Job(directory, forks)

    def run(self, body, size=2, replicas=2):
        jobs = [self.start(replica, body, size, replicas) for replica in range(replicas)]
        return [job.result() for job in jobs]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._listener.close()
        self._directory.cleanup()
