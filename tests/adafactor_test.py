"""The fused update of torch's Adafactor and of transformers', beside their own steps."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from optimizer_kinds import assert_same_state, small
from parity import Pair, randn, regression
from ranks import Setup, on_ranks, setups
from torch import nn, optim
from transformers.optimization import Adafactor

import shardline
from shardline import _native
from shardline._deepspeed.engine import session_of
from shardline._optim import adafactor
from shardline._optim.adafactor import FactoredUpdate

TORCHS = functools.partial(optim.Adafactor, lr=0.02, weight_decay=0.1)
TRAINERS = functools.partial(
    Adafactor, lr=0.01, weight_decay=0.1, scale_parameter=False, relative_step=False
)
KINDS = [
    TORCHS,
    functools.partial(optim.Adafactor, lr=0.9, eps=(0.02, 2.0), d=1.1, maximize=True),
    TRAINERS,
    functools.partial(Adafactor, eps=(1e-6, 0.3), clip_threshold=0.8, weight_decay=0.2),
    functools.partial(Adafactor, warmup_init=True, decay_rate=-0.5),
]
# Shards begin within rows, strips and matrices, a row spans three, and some are empty.
SHAPES = [(), (5,), (333,), (1, 301), (601, 1), (700, 7), (9, 131), (3, 300, 5), (5, 3, 3, 3)]


class Shapes(nn.Module):
    def __init__(self, shapes=SHAPES):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(shape) / 4 for shape in shapes)
        self.idle = nn.Parameter(torch.ones(4, 4))

    def forward(self, seed):
        """The gradients grow with the seed, so updates are clipped. Some rows and columns are 0."""
        loss = 0
        for weight in self.weights:
            # With one sign in all batches, or the update would magnify the rounding of their sum.
            shape = weight.shape or (1,)
            scales = randn(1, shape) * randn(seed, shape).abs() * (1 + seed / 500) / 8
            if weight.dim() > 1 and min(weight.shape) > 1:
                scales[..., 1, :] = scales[..., 2] = 0
            loss = loss + ((weight.float() + 1).square() * scales).sum()
        return loss


def loss_of(model, seed):
    return model(seed)


def is_fused(pair):
    return isinstance(session_of(pair.engine).managed.update, FactoredUpdate)


def assert_same_factors(pair):
    ours, plain = pair.optimizer.state_dict(), pair.reference.optimizer.state_dict()
    close = functools.partial(torch.testing.assert_close, atol=1e-9, rtol=1e-4, check_device=False)
    close(ours["state"], plain["state"])


def fused_pair(config, make, make_model=Shapes):
    pair = Pair(config, make_model, make)
    assert is_fused(pair)
    return pair


@setups(ranks=[3], paths=["copying"])
def test_it_gives_the_optimizers_own_numbers(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        config = setup.config(gradient_accumulation_steps=2, gradient_clipping=20)
        for make in (KINDS[0], *KINDS[3:]) if setup.stage % 2 else KINDS[1:3]:
            pair = fused_pair(config, make)
            pair.tolerance = 2e-5 if make is KINDS[1] else 2e-6  # That one's steps are about 2.
            pair.train(loss_of)
            assert_same_factors(pair)


@pytest.mark.parametrize(
    "setup",
    [Setup(3, 2, "shared"), Setup(2, 1, "shared"), Setup(3, 2, "copying", ("cpu", "nvme"))],
    ids=str,
)
def test_it_updates_the_masters_of_16_bit_weights_and_skips_an_overflow(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        fp32 = {"communication_data_type": "fp32"}
        for make, precision in (
            (TRAINERS, {"bf16": {"enabled": True}}),
            (TORCHS, {"fp16": {"enabled": True, "loss_scale": 64}}),
        ):
            pair = fused_pair(setup.config(**precision, **fp32), make)
            pair.train(loss_of, steps=1)
            pair.engine.backward(pair.engine(0) * torch.inf)
            pair.engine.step()
            pair.check()
            assert_same_factors(pair)
            with torch.no_grad():  # A weight that is written takes its master's place.
                pair.model.weights[5].fill_(2)
            pair.reference.write(lambda index, master: master.shape == (700, 7) and master.fill_(2))
            pair.train(loss_of, steps=1)
            assert_same_factors(pair)


def test_a_step_copies_no_tensor_whatever_their_number(monkeypatch):
    @on_ranks(4, stress=False)
    def _(rank):
        config = Setup(3, 4, "copying").config({"mics_shard_size": 2, "reduce_bucket_size": 10**6})
        # More than one launch's table holds, and one that several threads of the host share.
        many = functools.partial(Shapes, [(7, 9)] * 30 + [(270, 4200)])
        pair = fused_pair(config, TRAINERS, many)
        pair.reference_backward(loss_of)
        pair.engine.backward(pair.engine(pair.seed(rank)))
        with monkeypatch.context() as patch:
            for name in ("read_gradient", "read_master", "set_next_weight", "broadcast", "gather"):
                patch.delattr(_native.Engine, name)
            pair.engine.step()
        pair.tolerance = 1e-5  # For the norm.
        pair.reference_step()
        own = torch.cat([weight.detach().flatten().cpu() for weight in pair.model.weights])
        dist.broadcast(first := own.clone(), 0)
        assert torch.equal(own, first)  # The replicas have the same bits.


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_plain_loop_keeps_its_gradients(on_disk, tmp_path):
    offload = {"offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path)}}

    @on_ranks(2)
    def _(rank):
        torch.manual_seed(0)
        plain = copy.deepcopy(model := small())
        own_step, optimizer = TRAINERS(plain.parameters()), TRAINERS(model.parameters())
        shardline.shard(
            model, optimizer, 3, config={"zero_optimization": offload if on_disk else {}}
        )
        for seed in (0, 2):  # Without `zero_grad`, so the gradients add up.
            for each, stepper in ((model, optimizer), (plain, own_step)):
                regression(each, seed).backward()
                stepper.step()
        for param, expected in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(param.detach().clone().cpu(), expected.detach().cpu())


def test_what_is_not_fused_runs_its_own_step():
    class Halved(Adafactor):
        @staticmethod
        def _get_lr(group, state):
            return Adafactor._get_lr(group, state) / 2

    @on_ranks(2)
    def _(rank):
        config = Setup(2, 2, "copying").config()
        for make in (Halved, functools.partial(TRAINERS, beta1=0.9)):
            pair = Pair(config, small, make)
            assert not is_fused(pair)
            pair.train(steps=2)

        # Every rank would hold factors of two thirds of a convolution's size.
        adafactor.FEW_FACTORS = 100
        assert is_fused(Pair(config, lambda: Shapes([(30, 90)]), TORCHS))
        pair = Pair(config, lambda: Shapes([(30, 10, 3, 3)]), TORCHS)
        assert not is_fused(pair)
        pair.train(loss_of, steps=2)


def test_state_and_settings_that_do_not_fit_are_refused():
    @on_ranks(2)
    def _(rank):
        config = Setup(2, 2, "copying").config()
        pair = fused_pair(config, TRAINERS, small)
        pair.train(steps=1)
        entry = pair.optimizer.state[pair.model[0].weight]
        rows, entry["exp_avg_sq_row"] = entry["exp_avg_sq_row"], torch.ones(13)
        with pytest.raises(ValueError, match=r"'exp_avg_sq_row' .* of the shape \[11\]"):
            session_of(pair.engine).managed.settle()
        entry["exp_avg_sq_row"] = rows
        pair.train(steps=1)
        del entry
        if rank == 1:  # One rank may look alone.
            assert pair.optimizer.state[pair.model[2].bias]["step"] == 2
        pair.train(steps=1)
        pair.optimizer.state[pair.model[0].weight]["exp_avg_sq_row"].mul_(rank)
        with pytest.raises(RuntimeError, match="was written differently"):
            pair.train(steps=1)
        pair = fused_pair(config, TRAINERS, small)
        pair.optimizer.param_groups[0]["decay_rate"] -= rank / 10
        with pytest.raises(RuntimeError, match="other optimizer settings"):
            pair.train(steps=1)


def test_checkpoints_load_across_ranks_and_between_the_two_routes(tmp_path):
    def start(ranks, make, needs):
        config = Setup(3, ranks, "copying").config()
        config["shardline"] |= {"optimizer_needs": needs} if needs else {}
        pair = Pair(config, small, make)
        assert is_fused(pair) == (not needs)
        return pair

    def go_on(rank, ranks, needs, earlier, name):
        for number, make in enumerate((TORCHS, Adafactor)):
            pair = start(ranks, make, needs)
            if earlier:
                masters, state = torch.load(tmp_path / f"{earlier}{number}.pt")
                pair.reference.write(lambda index, master, new=masters: master.copy_(new[index]))
                pair.reference.optimizer.load_state_dict(state)
                pair.engine.load_checkpoint(tmp_path / f"{earlier}{number}")
            pair.train(steps=1)
            assert_same_state(pair)
            pair.engine.save_checkpoint(tmp_path / f"{name}{number}")
            if rank == 0:
                plain = pair.reference.masters, pair.reference.optimizer.state_dict()
                torch.save(plain, tmp_path / f"{name}{number}.pt")

    @on_ranks(1)
    def _(rank):
        go_on(rank, 1, "tensors", None, "whole")

    @on_ranks(3)
    def _(rank):
        go_on(rank, 3, None, "whole", "fused")
        go_on(rank, 3, "tensors", "fused", "spread")

    @on_ranks(2)
    def _(rank):
        go_on(rank, 2, None, "spread", "last")
