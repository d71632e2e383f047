"""A session trains without DeepSpeed's engine, as any further adapter will have it do."""

import copy
import dataclasses
import types

import pytest
import torch
from parity import mlp, regression
from ranks import on_ranks

from shardline._config.config import Config
from shardline._job.distributed import init_distributed
from shardline._job.mesh import Mesh
from shardline._job.rendezvous import Rendezvous
from shardline._options import Offload, Tier
from shardline._session.inputs import Inputs
from shardline._session.session import Session

DEFAULTS = Config({"train_batch_size": 2}, 2).options


def test_the_adapter_decides_how_many_passes_an_update_sums():
    @on_ranks(2)
    def _(rank):
        init_distributed(verbose=False)
        plain = mlp()
        model = copy.deepcopy(plain)
        theirs, ours = (torch.optim.SGD(m.parameters(), lr=0.1) for m in (plain, model))
        options = dataclasses.replace(DEFAULTS, stage=3, persistence_threshold=0, max_norm=0)
        inputs = Inputs(model, ours, options, Mesh.flat(range(2), rank))
        window = types.SimpleNamespace(is_last_pass=lambda: left == 0)
        session = Session(inputs, inputs.start(Rendezvous.of_group(None, "the test")), window)
        for passes in (3, 1, 2):
            theirs.zero_grad()
            for left in reversed(range(passes)):
                (sum(regression(plain, 2 * left + r) for r in range(2)) / 2).backward()
                with session.forward_pass():
                    loss = regression(model, 2 * left + rank)
                session.backward(loss, retain_graph=False, averaged=False)
                session.end_micro_batch() if left else session.update()
            theirs.step()
        for got, expected in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(got.detach().clone(), expected.detach())


def test_an_error_names_a_setting_as_its_adapter_does():
    on_disk = {"offload_state": Offload(Tier.DISK)}
    with pytest.raises(ValueError, match=r"^config key '\S*offload_optimizer.nvme_path' is miss"):
        dataclasses.replace(DEFAULTS, **on_disk)
    with pytest.raises(ValueError, match=r"^`offload_state.directory` is missing"):
        dataclasses.replace(DEFAULTS, **on_disk, names={})
