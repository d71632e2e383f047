"""Ranks that are lost while connections are made, or whose children outlive them."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import threading

import pytest
import torch
import torch.distributed as dist
from backend_ranks import (
    LONG,
    SHORT,
    die,
    directory,
    host_each,
    meet,
    named,
    on,
    post,
    sleep,
    wait_for,
)
from parity import mlp
from ranks import Setup

import shardline
from shardline import _native

pytestmark = pytest.mark.cpu_only
LISTEN = _native.GlooLinks.listen


def new_group_error(timeout=LONG):
    with pytest.raises(dist.DistBackendError) as caught:
        dist.new_group(backend="shardline", timeout=timeout)
    return str(caught.value)


def in_place_of_gloo(action):
    """`action` runs when this rank is about to open its second lane."""

    count = itertools.count(1)

    def listen(*arguments):
        if next(count) == 2:
            action()
        LISTEN(*arguments)

    _native.GlooLinks.listen = listen


@pytest.mark.parametrize("default", ["shardline", "gloo"])
def test_a_death_while_gloo_connects(default):
    @on(host_each(3), backend=default, killed=[1])
    def errors(rank):
        if rank == 1:
            in_place_of_gloo(die)
        return new_group_error()

    assert [named(errors[rank], "exited") for rank in (0, 2)] == [{1}] * 2


def test_gloos_own_error_ctrl_c_and_a_stall_while_it_connects():
    @on(host_each(3))
    def _(rank):
        if rank == 2:
            os.environ["GLOO_SOCKET_IFNAME"] = "absent"
        error = new_group_error()
        assert "on rank 2: Gloo could not connect" in error and "absent" in error
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"

        if rank == 1:
            in_place_of_gloo(lambda: wait_for("end"))
        assert "on rank 1: Gloo could not connect" in new_group_error(SHORT)

        if rank == 1:
            in_place_of_gloo(lambda: (post("stalled again"), wait_for("end")))

        def interrupt():
            wait_for("stalled again")
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            dist.new_group(timeout=LONG)
        meet("interrupted")


def test_a_rank_that_dies_before_initialize_is_named_long_before_the_deadline():
    @on(host_each(2), backend="gloo", killed=[1])
    def _(rank):
        if rank == 1:
            die()
        with pytest.raises(RuntimeError, match=r"rank 1 exited .* waited in initialize"):
            shardline.initialize(model=mlp(), config=Setup(1, 2, "gloo").config(timeout_s=3000))


@pytest.mark.parametrize("backend", ["shardline", "gloo"])
def test_children_do_not_hide_a_death(backend):
    @on(host_each(2), start=False, killed=[1])
    def _(rank):
        store = f"file://{directory()}/store"
        shardline.init_distributed(backend, init_method=store, rank=rank, world_size=2)
        dist.barrier()
        if rank == 1:
            fork = multiprocessing.get_context("fork")
            ours, theirs = fork.Pipe()
            forked = fork.Process(target=lambda: (theirs.send("works"), sleep()))
            forked.start()
            assert ours.recv() == "works"
            program = subprocess.Popen(["sleep", "1000"], close_fds=False)
            dist.send(torch.tensor([forked.pid, program.pid]), 0)
            wait_for("received")
            die()
        dist.recv(children := torch.zeros(2, dtype=torch.long), 1)
        post("received")
        try:
            with pytest.raises(RuntimeError, match=r"rank 1 exited|by peer"):
                dist.all_reduce(torch.ones(1))
        finally:
            for child in children.tolist():
                os.kill(child, signal.SIGKILL)
