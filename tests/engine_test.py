"""The engine's training methods, as scripts use them."""

import copy
import gc
import os
import time

import pytest
import torch
from parity import SGD, Experts, Pair, mlp, randn, regression
from ranks import on_ranks, setups
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.utils.checkpoint import checkpoint

import shardline
from shardline.utils import safe_get_full_grad

everywhere = setups(ranks=[3])


@everywhere
def test_plain_backward_and_own_scaling(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(gradient_accumulation_steps=3))
        engine = pair.engine
        pair.reference_backward(regression)
        regression(engine, pair.seed(rank, 0)).backward()
        engine.step()
        engine.backward(regression(engine, pair.seed(rank, 1)) / 3, scale_wrt_gas=False)
        engine.step()
        loss = regression(engine, pair.seed(rank, 2))
        assert engine.is_gradient_accumulation_boundary()
        assert engine.backward(loss) == loss / 3
        engine.step()
        pair.reference_step()


@everywhere
def test_no_sync_and_a_short_window(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(gradient_accumulation_steps=4, bf16={"enabled": True}))
        engine = pair.engine
        engine.set_gradient_accumulation_boundary(True)
        for unsynced in (1, 2):
            pair.reference_backward(regression, micro_steps=2)
            with engine.no_sync():
                for micro_step in range(unsynced):
                    engine.backward(regression(engine, pair.seed(rank, micro_step)))
            if unsynced == 1:
                engine.backward(regression(engine, pair.seed(rank, 1)))
            engine.step()
            pair.reference_step()


@setups(ranks=[2], paths=["shared"], tiers=False)
def test_accumulation_holds_each_gradient_once(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        model = nn.Linear(256, 256, bias=False)
        config = setup.config(gradient_accumulation_steps=2)
        engine = shardline.initialize(model=model, optimizer=SGD, config=config)[0]
        for _ in range(3):
            engine.backward(engine(torch.ones(256, device=engine.device)).sum())
            engine.step()
        tiers = engine.memory_report()["memory"].values()
        held = sum(size for tier in tiers for kind, size in tier.items() if "gradient" in kind)
        assert held == pytest.approx(4 * 256 * 256 / (1 if setup.stage < 2 else 2), rel=0.01)


@everywhere
def test_gradient_that_comes_twice_and_a_kept_graph(setup):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.shared, self.last = mlp(13, 37), mlp(37, 37), mlp(37, 3)

        def forward(self, inputs):
            hidden = self.first(inputs)
            for _ in range(2):
                hidden = checkpoint(self.shared, hidden, use_reentrant=True)
            return self.last(hidden)

    @on_ranks(setup.ranks)
    def _(rank):
        Pair(setup.config(), Twice).train()
        pair = Pair(setup.config())
        pair.reference_backward(lambda model, seed: 2 * regression(model, seed))
        loss = regression(pair.engine, pair.seed(rank))
        pair.engine.backward(loss, retain_graph=True)
        pair.engine.backward(loss, retain_graph=True)
        pair.engine.step()
        pair.reference_step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            pair.engine.backward(loss)


def own_experts(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        Pair(setup.config({"reduce_bucket_size": 400}), Experts).train(lambda m, seed: m(seed))


@setups(stages=[0, 1, 2], ranks=[3])
def test_ranks_use_different_experts(setup):
    own_experts(setup)


@setups(stages=[3], ranks=[3], paths=["shared"], tiers=False)
def test_ranks_use_different_experts_with_shared_weights(setup):
    own_experts(setup)


@everywhere
def test_unfreezing_and_mixed_dtypes(setup):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = mlp(13, 37).requires_grad_(False)
            self.second, self.third = mlp(37, 29).bfloat16(), mlp(29, 3)

        def forward(self, inputs):
            return self.third(self.second(self.first(inputs).bfloat16()).float())

    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), Mixed)
        pair.train(steps=1)
        pair.model.requires_grad_()
        pair.reference.model.requires_grad_()
        pair.train(steps=2)


@everywhere
def test_zero_grad_recovers_from_an_exception_in_backward(setup):
    def fail(gradient):
        raise MemoryError

    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(gradient_accumulation_steps=2))
        pair.engine.backward(regression(pair.engine, 1))
        pair.engine.step()
        hook = pair.model[0].weight.register_hook(fail)
        with pytest.raises(MemoryError):
            pair.engine.backward(regression(pair.engine, 2))
        hook.remove()
        pair.optimizer.optimizer.zero_grad()
        # The window goes on where it was, with no gradient so far.
        pair.reference_backward(regression, micro_steps=1)
        pair.engine.backward(regression(pair.engine, pair.seed(rank)))
        pair.engine.step()
        pair.reference_step()

        def zeroing_first(model, seed):
            if model is pair.engine:
                model.zero_grad()
            return regression(model, seed)

        pair.train(zeroing_first)


@setups(ranks=[2], paths=["shared"], tiers=False)
def test_the_models_zero_grad_and_the_optimizers_step(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), lr_scheduler=lambda optimizer: StepLR(optimizer, 1))
        regression(pair.model, 77).backward()  # As a generator's loss does to a discriminator.
        duplicate = copy.deepcopy(pair.model)
        duplicate.zero_grad()
        assert safe_get_full_grad(pair.model[0].weight).any()
        pair.model.zero_grad()

        pair.reference_backward(regression)
        pair.engine.backward(regression(pair.engine, pair.seed(rank)))
        pair.optimizer.step()
        pair.reference_step()
        assert (pair.engine.global_steps, pair.engine.get_lr()) == (1, [0.1])
        pair.engine.destroy()
        assert "zero_grad" not in vars(pair.model)


@setups(ranks=[2], paths=["shared", "copying"], tiers=False)
def test_an_adapter_in_a_checkpoint_and_weights_read_from_outside(setup):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen, self.head = mlp(13, 37).requires_grad_(False), nn.Linear(37, 3)
            self.adapter = mlp(13, 5, 37)

        def forward(self, inputs):
            hidden = checkpoint(
                lambda x: self.frozen(x) + self.adapter(x), inputs, use_reentrant=False
            )
            return hidden @ self.head.weight.T

    def two_forwards(model, seed):
        return regression(model, seed) + regression(model, seed + 1) + model.head.weight.norm()

    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), Adapted)
        pair.train(two_forwards, steps=1)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            pair.engine(randn(0, 2, 5))
        with torch.no_grad():
            expected = pair.reference.model(randn(0, 2, 13))
            torch.testing.assert_close(pair.engine(randn(0, 2, 13)), expected)
        pair.train(two_forwards, steps=2)


@setups(stages=[1, 3], ranks=[2])
def test_engines_are_independent_and_a_model_can_move_on(setup):
    def resources():
        gc.collect()
        samples = []
        for _ in range(30):  # A thread lingers after its join, and a monitor starts brief ones.
            samples.append([len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")])
            time.sleep(0.01)
        return min(samples)

    @on_ranks(setup.ranks)
    def _(rank):
        torch.manual_seed(0)
        frozen, optimizer, _, _ = shardline.initialize(model=mlp(), config=setup.config())
        outputs = frozen(randn(0, 2, 13))
        assert optimizer is None
        with pytest.raises(RuntimeError, match="needs an optimizer"):
            frozen.backward(outputs.sum())

        Pair(setup.config()).train(steps=1)  # On a GPU, autograd starts threads that stay.
        before = resources()
        pair = Pair(setup.config())
        pair.train(steps=1)
        with pytest.raises(ValueError, match=r"'0\.weight' belongs to another engine"):
            shardline.initialize(model=pair.model, config=setup.config())
        for stage in (3, 2):
            pair.engine.destroy()
            with pytest.raises(RuntimeError, match="destroyed"):
                pair.engine.step()
            config = setup.config({"stage": stage, "stage3_param_persistence_threshold": 0})
            pair.engine, pair.optimizer, _, _ = shardline.initialize(
                model=pair.model, optimizer=SGD, config=config
            )
            pair.train(steps=1)
        assert torch.equal(frozen(randn(0, 2, 13)), outputs)
        del pair
        assert resources() == before
        torch.distributed.barrier()  # A rank that ends closes the other's connections.


@setups(stages=[2], ranks=[1], paths=["shared"])
def test_misuse_is_an_error(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(fp16={"enabled": True, "loss_scale": 4, "auto_cast": True}))
        for optimizer in (pair.optimizer, pair.optimizer.optimizer):
            with pytest.raises(RuntimeError, match=r"call engine\.step"):
                optimizer.step()
        with pytest.raises(RuntimeError, match=r"fp16 needs the loss scale"):
            pair.engine(randn(0, 2, 13)).sum().backward()
        with pytest.raises(ValueError, match="one element"):
            pair.engine.backward(pair.engine(randn(0, 2, 13)))
        with pair.engine.no_sync(), pytest.raises(RuntimeError, match="inside no_sync"):
            pair.engine.step()
        pair.train()


@setups(stages=[2], ranks=[2])
def test_plain_backward_finishes_its_reductions(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config({"reduce_bucket_size": 1}), Experts)
        pair.reference_backward(lambda model, seed: model(seed))
        pair.engine(pair.seed(rank)).backward()
        torch.distributed.barrier()
        pair.engine.step()
        pair.reference_step()


@setups(stages=[1], ranks=[2])
def test_only_one_rank_accumulates(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(bf16={"enabled": True}))
        pair.reference_backward(regression)
        pair.reference.backward(regression(pair.reference.model, 77), setup.ranks)
        if rank == 1:
            with pair.engine.no_sync():
                pair.engine.backward(regression(pair.engine, 77))
        pair.engine.backward(regression(pair.engine, pair.seed(rank)))
        pair.engine.step()
        pair.reference_step()


@setups(stages=[3], ranks=[2], paths=["shared"])
def test_group_added_later(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(gradient_accumulation_steps=2), mlp, lambda ps: SGD(ps[:2]))
        pair.optimizer.add_param_group({"params": list(pair.model.parameters())[2:]})
        pair.reference.optimizer.add_param_group({"params": pair.reference.masters[2:]})
        pair.reference_backward(regression)
        for micro_step in range(2):
            regression(pair.engine, pair.seed(rank, micro_step)).backward()
            pair.engine.step()
        pair.reference_step()


@setups(stages=[3], ranks=[2], paths=["copying"], tiers=False)
def test_what_is_done_to_the_engine_reaches_the_model_or_raises(setup):
    def make():
        model = mlp()
        model.temperature = model.global_steps = 1
        return model

    @on_ranks(setup.ranks, stress=False)
    def _(rank):
        pair = Pair(setup.config(), make)
        engine, model = pair.engine, pair.model
        engine.temperature, engine.global_steps, engine.note = 3, 5, "own"
        assert (model.temperature, model.global_steps, engine.global_steps) == (3, 1, 5)
        assert not hasattr(model, "note")
        for each in (engine, pair.reference.model):
            setattr(each, "1", nn.Identity())

        state = {key: value.clone() for key, value in model.state_dict().items()}
        for prefix in ("", "module."):
            nn.init.zeros_(model[0].weight)
            engine.load_state_dict({prefix + key: state[key] for key in state}, strict=False)
            pair.check()
        with pytest.raises(ValueError, match="optimizer cannot be replaced"):
            engine.optimizer = SGD(model.parameters())
        with pytest.raises(TypeError, match="Copy its model"):
            copy.deepcopy(engine)
        pair.train(steps=1)
