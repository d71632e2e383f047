"""Sessions on disjoint groups of one job. Nothing below start-up may assume the whole world."""

import contextlib
import time

import pytest
import torch
import torch.distributed as dist
from parity import ADAMW, Reference, mlp, regression
from ranks import Setup, on_ranks

import shardline
from shardline._checkpoint.load import load
from shardline._checkpoint.save import save
from shardline._checkpoint.training_state import Parts
from shardline._config.config import Config
from shardline._deepspeed.progress import MicroSteps
from shardline._job.agreement import agree
from shardline._job.mesh import Mesh
from shardline._job.rendezvous import Rendezvous
from shardline._session.inputs import Inputs
from shardline._session.session import Session
from shardline._util.fail_together import fail_together

pytestmark = pytest.mark.cpu_only

# The second lacks the job's rank 0, and most ranks have another number in their group.
GROUPS = ([0, 2], [1, 3])
CLIP = 0.1


def own_group(rank):
    return [dist.new_group(ranks) for ranks in GROUPS][rank % 2]


def start(group, model, path):
    rendezvous = Rendezvous.of_group(group, "the start")
    options = Config(Setup(3, 2, path).config(gradient_clipping=CLIP), rendezvous.size).options
    mesh = Mesh.flat(rendezvous.job_ranks, rendezvous.rank)
    inputs = Inputs(model, ADAMW(model.parameters()), options, mesh)
    agree(rendezvous, inputs.facts, options.timeout_s, inputs.scoped_facts)
    return Session(inputs, inputs.start(rendezvous), MicroSteps(1))


def train(session, reference, steps):
    for step in steps:
        seeds = [100 * step + 2 * rank for rank in session.runtime.connection.rendezvous.job_ranks]
        with session.forward_pass():
            loss = regression(session.model, seeds[session.runtime.rank])
        session.backward(loss, retain_graph=False, averaged=True)
        norm = session.update().gradient_norm
        for seed in seeds:
            reference.backward(regression(reference.model, seed), len(seeds))
        assert norm == pytest.approx(reference.step(), rel=2e-5)
        for param, expected in zip(session.model.parameters(), reference.masters, strict=True):
            torch.testing.assert_close(param.clone(), expected, atol=2e-6, rtol=0)


def wait_for(path):
    deadline = time.monotonic() + 200
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} does not appear"
        time.sleep(0.01)


@pytest.mark.parametrize("path", ["shared", "gloo"])
def test_each_group_trains_and_resumes_like_plain_pytorch(path, tmp_path):
    @on_ranks(4)
    def _(rank):
        group, index = own_group(rank), rank % 2
        directory, widths = tmp_path / f"group{index}", (13, 37 + 20 * index, 3)
        torch.manual_seed(index)  # That of the group's first rank, whose weights win.
        reference = Reference(mlp(*widths), ADAMW, CLIP)
        torch.manual_seed(rank)
        session = start(group, mlp(*widths), path)
        train(session, reference, range(2))
        if index == 0:  # A collective of the whole job would now wait in vain.
            wait_for(tmp_path / "the second group is done")
        progress = torch.nn.Module()  # It has an empty state.
        save(session, None, progress, directory, "tag", {"rank": rank}, True, False)

        resumed = start(group, mlp(*widths), path)
        parts = Parts(strict=True, optimizer=True, scheduler=False, progress=False)
        assert load(resumed, None, progress, directory, None, parts, None)[1]["rank"] == rank
        train(resumed, reference, range(2, 4))
        with pytest.raises(ValueError, match="but there is no such rank"):
            shardline.zero.GatheredParameters(resumed.model.parameters(), modifier_rank=1 - index)
        if index == 1:
            (tmp_path / "the second group is done").touch()


def test_errors_name_ranks_as_the_job_does():
    @on_ranks(4)
    def _(rank):
        group = own_group(rank)
        if rank % 2:
            with pytest.raises(ValueError, match=r"on rank 1 but .* on rank 3"):
                start(group, mlp(13, rank), "shared")
        elif rank == 0:
            with pytest.raises(dist.DistBackendError, match="rank 2 did not reach the start"):
                Rendezvous.of_group(group, "the start").map_hosts(timeout_s=0.2)


def test_a_rank_that_fails_alone_is_named_as_in_the_job():
    @on_ranks(4)
    def _(rank):
        session = start(own_group(rank), mlp(), "shared")
        native = session.runtime.native
        expected = pytest.raises(RuntimeError, match="on rank 3: the disk is full")
        with expected if rank % 2 else contextlib.nullcontext(), fail_together(native, "a write"):
            if rank == 3:
                raise OSError("the disk is full")
