"""Signals, forks, other threads and exits around a group that is in use."""

import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from backend_ranks import HANG_S, die, host_each, layouts, meet, on, one_host, wait_for
from interpreter import run_python

pytestmark = pytest.mark.cpu_only


@layouts(one_host(2), host_each(2))
def test_a_handler_that_shuts_down_runs_when_the_wait_fails(layout):
    def shut_down(*_):
        dist.destroy_process_group()
        sys.exit(3)

    @on(layout, killed=[1])
    def _(rank):
        if rank == 1:
            time.sleep(0.6)
            die()
        signal.signal(signal.SIGTERM, shut_down)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
        with pytest.raises(SystemExit, match="3"):
            dist.all_reduce(torch.ones(3))


@layouts(one_host(3), host_each(3))
def test_a_receive_that_nobody_waits_for_may_lose_its_sender(layout):
    @on(layout)
    def _(rank):
        unused = dist.irecv(torch.ones(1), 1) if rank == 0 else None
        dist.barrier()
        if rank == 1:
            dist.destroy_process_group()
        meet("left")
        time.sleep(0.3)
        if rank == 2:
            dist.send(torch.full([1], 7.0), 0)
            wait_for("received.0")
        if rank == 0:
            dist.recv(value := torch.zeros(1), 2)
            assert value.item() == 7
        meet("received")
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match="rank 1 exited"):
                unused.wait()


def test_a_forked_child_is_refused_and_harms_nothing():
    @on(one_host(2))
    def _(rank):
        dist.barrier(async_op=True).wait()
        if (child := os.fork()) == 0:
            refused = 0
            for async_op in (False, True):
                try:
                    dist.barrier(async_op=async_op)
                except RuntimeError as error:
                    refused += "a forked process" in str(error)
            dist.destroy_process_group()
            os._exit(refused)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
        dist.barrier()


WAITING_THREADS = """
import contextlib, os, sys, threading, time, torch, torch.distributed as dist, shardline

for attempt in range(4):
    children = []
    for rank in range(2):
        if child := os.fork():
            children.append(child)
            continue
        store = dist.FileStore(f"{sys.argv[1]}/{attempt}", 2)
        dist.init_process_group("shardline", store=store, rank=rank, world_size=2)

        def wait(call, *arguments):
            with contextlib.suppress(RuntimeError):
                call(torch.ones(1), *arguments)

        for arguments in [(dist.all_reduce,), (dist.recv, 1)] * (rank == 0):
            threading.Thread(target=wait, args=arguments, daemon=True).start()
        time.sleep(0.11 + 0.012 * attempt + 0.4 * rank)
        sys.exit()
    print(*(os.waitpid(child, 0)[1] for child in children), flush=True)
"""


def test_the_interpreter_exits_while_daemon_threads_wait(tmp_path):
    done = run_python("-c", WAITING_THREADS, tmp_path, timeout_s=HANG_S)
    assert done.stdout.split() == ["0"] * 8, done.stderr
