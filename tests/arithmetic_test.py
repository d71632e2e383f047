"""Every stage, world size and path gives plain PyTorch's weights."""

import functools

import pytest
import torch
from parity import ADAMW, SGD, Pair, mlp, randint, randn, regression
from ranks import on_ranks, setups
from torch import nn

from shardline.utils import logger, safe_get_full_fp32_param, safe_get_full_optimizer_state

BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}}


def masters(pair):
    return torch.cat([safe_get_full_fp32_param(p).flatten() for p in pair.model.parameters()])


def states(pair, param):
    keys = ("exp_avg", "exp_avg_sq", "step")
    found = [safe_get_full_optimizer_state(param, key) for key in keys]
    return [safe_get_full_fp32_param(param), *found]


@setups()
def test_twelve_samples_as_one_micro_batch_and_as_three(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        one = Pair(setup.config())
        three = Pair(setup.config(gradient_accumulation_steps=3))
        for step in range(2):
            samples = randn(10 * step + rank, 12, 13)
            one.engine.backward(one.engine(samples).square().mean())
            one.engine.step()
            for part in samples.chunk(3):
                three.engine.backward(three.engine(part).square().mean())
                three.engine.step()
            torch.testing.assert_close(masters(three), masters(one), atol=1e-6, rtol=0)
            assert three.engine.global_steps == step + 1
        Pair(setup.config(gradient_accumulation_steps=3)).train()


@setups()
def test_clipping_spans_parameter_groups(setup):
    def two_groups(params):
        return torch.optim.SGD([{"params": params[:1]}, {"params": params[1:]}], lr=1)

    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(gradient_clipping=0.5), mlp, two_groups)
        params = list(pair.model.parameters())
        count = sum(param.numel() for param in params)
        for norm, update in ((10, 0.5), (0.1, 0.1)):
            before = masters(pair)
            slope = norm / count**0.5 * 2 * (rank + 1) / (setup.ranks + 1)  # Averages to `norm`.
            pair.engine.backward(sum(param.sum() for param in params) * slope)
            pair.engine.step()
            assert pair.engine.get_global_grad_norm() == pytest.approx(norm, rel=1e-5)
            assert (masters(pair) - before).norm().item() == pytest.approx(update, rel=1e-4)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 5)
        self.middle = mlp(5, 41, 5)
        self.output = nn.Linear(5, 7, bias=False)
        self.output.weight = self.embedding.weight

    def forward(self, seed):
        tokens = randint(seed, 7, 3)
        return nn.functional.cross_entropy(self.output(self.middle(self.embedding(tokens))), tokens)


@setups()
def test_tied_embedding(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(gradient_clipping=0.3), Tied, ADAMW)
        weight = pair.model.embedding.weight
        pair.train(lambda model, seed: model(seed))
        assert pair.model.output.weight is weight
        expected = pair.reference.optimizer.state[pair.reference.masters[0]]
        _, mean, _, step = states(pair, weight)
        torch.testing.assert_close(mean, expected["exp_avg"])
        assert mean.abs().sum(dim=1).min() > 0
        assert step == 3


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.head = nn.Linear(3, 101)
        self.uses_head = False

    def forward(self, inputs):
        outputs = self.body(inputs)
        return outputs + self.head(outputs).mean(1, keepdim=True) if self.uses_head else outputs


@setups()
def test_idle_head_rests(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), TwoHeads, ADAMW)
        for step in (1, 2, 3, 4):
            pair.model.uses_head = pair.reference.model.uses_head = step in (1, 4)
            before = states(pair, pair.model.head.weight)
            pair.train(steps=1)
            after = states(pair, pair.model.head.weight)
            assert list(map(torch.equal, before, after)) == [step in (2, 3)] * 4
        assert after[-1] == 2


@setups()
def test_buckets_smaller_than_a_parameter_with_delays(setup):
    @on_ranks(setup.ranks, stress=True)
    def _(rank):
        config = setup.config({"reduce_bucket_size": 1}, gradient_accumulation_steps=2)
        Pair(config).train(steps=2)


@setups()
@pytest.mark.parametrize("precision", [BF16, FP16], ids=["bf16", "fp16"])
def test_infinity_on_one_rank_skips_the_step_on_all(setup, precision, caplog):
    def poison(gradient):
        gradient = gradient.clone()
        gradient[-1, -1] = float("inf")
        return gradient

    @on_ranks(setup.ranks)
    def _(rank):
        logger.addHandler(caplog.handler)
        pair = Pair(setup.config(**precision), mlp, ADAMW)
        engine, weight = pair.engine, pair.model[2].weight
        pair.train(steps=1)
        before = [masters(pair), *states(pair, weight)]
        hook = weight.register_hook(poison if rank == setup.ranks - 1 else lambda gradient: None)

        def step():
            engine.backward(regression(engine, 0))
            engine.step()

        step()
        assert (engine.skipped_steps, engine.was_step_applied()) == (1, False)
        assert f"rank {rank} skipped step 2" in caplog.text
        assert pair.optimizer.overflow
        assert pair.optimizer.loss_scale == (128 if precision is FP16 else 1)
        with pytest.raises(RuntimeError, match="not finite in 10 steps in a row"):
            for _ in range(20):
                step()
        assert all(map(torch.equal, before, [masters(pair), *states(pair, weight)]))
        hook.remove()
        pair.train(steps=1)


@setups()
@pytest.mark.parametrize("precision", [BF16, FP16], ids=["bf16", "fp16"])
def test_mixed_precision_keeps_masters_and_buffers(setup, precision):
    def with_buffer():
        model = mlp()
        model.register_buffer("count", torch.tensor(257.0))
        return model

    @on_ranks(setup.ranks)
    def _(rank):
        config = setup.config(gradient_accumulation_steps=2, gradient_clipping=0.2, **precision)
        pair = Pair(config, with_buffer)
        pair.train()
        assert {param.dtype for param in pair.model.parameters()} == {
            torch.bfloat16 if precision is BF16 else torch.float16
        }
        assert (pair.model.count.dtype, pair.model.count.item()) == (torch.float32, 257.0)


@setups(ranks=[3])
def test_optimizers_with_groups_and_changing_rates(setup):
    def grouped(kind, **settings):
        return lambda params: kind(
            [{"params": params[::2], "weight_decay": 0.3}, {"params": params[1::2], "lr": 0.02}],
            **settings,
        )

    @on_ranks(setup.ranks)
    def _(rank):
        for make in (
            grouped(torch.optim.Adam, lr=0.01, eps=1e-3, betas=(0.8, 0.9)),
            grouped(ADAMW, maximize=True),
            grouped(SGD, momentum=0.9, dampening=0.2),
            grouped(SGD, momentum=0.9, nesterov=True),
        ):
            halving = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
            pair = Pair(setup.config(), mlp, make, lr_scheduler=halving)
            scheduler = halving(pair.reference.optimizer)
            for _ in range(3):
                pair.train(steps=1)
                scheduler.step()
            assert pair.engine.get_lr() == scheduler.get_last_lr()


@setups(stages=[2], ranks=[2], paths=["shared"])
@pytest.mark.parametrize(
    ("kind", "params", "expected"),
    [
        ("Adam", {}, torch.optim.AdamW),
        ("adam", {"adam_w_mode": False}, torch.optim.Adam),
        ("AdamW", {"betas": [0.9, 0.999]}, torch.optim.AdamW),
    ],
)
def test_optimizer_from_the_config(setup, kind, params, expected):
    settings = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}

    @on_ranks(setup.ranks)
    def _(rank):
        config = setup.config(optimizer={"type": kind, "params": settings | params})
        Pair(config, mlp, functools.partial(expected, **settings)).train()


@setups(ranks=[3])
def test_predividing_gives_the_average(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        Pair(setup.config(prescale_gradients=True)).train(steps=1)
        Pair(setup.config(gradient_predivide_factor=8, **BF16)).train(steps=1)
