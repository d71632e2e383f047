"""Lion's fused update, and the checkpoints of its own step."""

import functools

import pytest
import torch
from optimizer_kinds import assert_same_state, small
from parity import Pair, regression
from ranks import Setup, on_ranks, setups
from torch import nn

from shardline._deepspeed.engine import session_of
from shardline._optim.lion import Lion
from shardline.ops.lion import DeepSpeedCPULion, FusedLion

SETTINGS = {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1}


def with_idle_weights():
    """The first unit's weights in the last layer have gradients of exactly zero."""
    model = small()
    model[1] = nn.ReLU()
    with torch.no_grad():
        model[0].bias[0] = -100
    return model


@setups(stages=[1, 3], ranks=[3], paths=["copying"])
def test_the_fused_update_has_each_lions_numbers(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        config = setup.config(gradient_accumulation_steps=2, gradient_clipping=0.5)
        for kind, at_zero in ((Lion, 0), (FusedLion, 1), (DeepSpeedCPULion, -1)):
            pair = Pair(config, with_idle_weights, functools.partial(kind, **SETTINGS))
            pair.tolerance = 1e-5  # For the large bias.
            assert session_of(pair.engine).managed.update is None
            before = pair.reference.masters[2][:, 0].detach().clone()
            pair.train(steps=1)
            after = pair.model[2].weight.detach().clone()[:, 0]
            torch.testing.assert_close(after, 0.999 * before + 0.01 * at_zero)
            pair.train(steps=2)
            assert_same_state(pair)


def own_step_lion(params):
    """It has the name of the class that is fused, and so has its checkpoint."""

    def step(self):
        FusedLion.step(self)

    return type("FusedLion", (FusedLion,), {"step": step})(params, **SETTINGS)


@pytest.mark.parametrize("stage", [0, 3])  # The state was whole, or sharded.
def test_a_checkpoint_of_its_own_step_resumes_in_the_fused_update(stage, tmp_path):
    @on_ranks(3)
    def _(rank):
        config = Setup(stage, 3, "copying").config()
        config["shardline"]["optimizer_needs"] = "elements"
        pair = Pair(config, small, own_step_lion)
        assert session_of(pair.engine).managed.update is not None
        pair.train(steps=2)
        pair.engine.save_checkpoint(tmp_path)
        if rank == 0:
            reference = pair.reference
            torch.save((reference.masters, reference.optimizer.state_dict()), tmp_path / "plain.pt")

    @on_ranks(2)
    def _(rank):
        pair = Pair(Setup(2, 2, "copying").config(), small, functools.partial(FusedLion, lr=1))
        masters, state = torch.load(tmp_path / "plain.pt")
        pair.reference.write(lambda index, master: master.copy_(masters[index]))
        pair.reference.optimizer.load_state_dict(state)
        pair.engine.load_checkpoint(tmp_path)
        assert_same_state(pair)
        pair.train(steps=2)

        pair.engine.save_checkpoint(tmp_path / "fused")
        pair.engine.backward(regression(pair.engine, 0))
        pair.engine.step()
        pair.engine.load_checkpoint(tmp_path / "fused")
        pair.train(steps=1)
        assert_same_state(pair)
        with pytest.raises(ValueError, match="the state of the optimizer FusedLion"):
            Pair(Setup(2, 2, "copying").config(), small).engine.load_checkpoint(tmp_path / "fused")
