"""Shard groups that each lie on one host take the shared path, though the mesh spans hosts."""

import socket

import mesh_parity as parity
import pytest
import torch
from ranks import Setup, on_ranks

from shardline._plain.checkpoints import loop_of

pytestmark = pytest.mark.cpu_only


def test_the_shared_path_needs_each_shard_group_on_one_host():
    @on_ranks(4)
    def _(rank):
        socket.gethostname = lambda: f"host{rank // 2}"
        expected = parity.plain_run(4)

        def shares_memory(stage, **own):
            torch.manual_seed(0)
            model = parity.TinyModel()
            config = parity.config_of(Setup(stage, 4, "shared"), "shard", own)
            del config["shardline"]["transport"]
            norms, _ = parity.train(model, "shard", config, rank)
            parity.assert_same_run(model, norms, expected)
            return loop_of(model).session.runtime.shares_memory

        assert shares_memory(3, shard_size=2)
        assert shares_memory(2, shard_size=2, share_memory=True)
        assert not shares_memory(3, shard_size=4)
        assert not shares_memory(0, shard_size=2)  # It has no shard groups.
        with pytest.raises(ValueError, match=r"rank 2 does not have the host.* of rank 0"):
            shares_memory(3, shard_size=4, share_memory=True)
