"""One loss that passes through several engines."""

import copy

import pytest
import torch
from parity import SGD, mlp, randn
from ranks import on_ranks, setups
from torch import nn

import shardline
from shardline.utils import safe_get_full_fp32_param

FEW = setups(stages=(1, 3), ranks=(2,), paths=["copying"], tiers=False)


def fp16(power):
    return {"fp16": {"enabled": True, "initial_scale_power": power, "hysteresis": 1}}


class Chain:
    """Two models in a row, each with its own engine, and their plain copies in fp32."""

    def __init__(self, setup, first, second):
        torch.manual_seed(0)
        self.models = [mlp(13, 37, 7), mlp(7, 29, 3)]
        self.engines = [
            shardline.initialize(
                model=model, optimizer=SGD(model.parameters()), config=setup.config(**extra)
            )[0]
            for model, extra in zip(self.models, (first, second), strict=True)
        ]
        self.plain = [copy.deepcopy(model).float() for model in self.models]
        self.optimizers = [SGD(model.parameters()) for model in self.plain]

    @staticmethod
    def loss(models, seed):
        values = randn(seed, 4, 13)
        for model in models:
            values = model(values.to(next(model.parameters()).dtype))
        return (values.float() - 1).square().mean()

    def step(self, index):
        engine = self.engines[index]
        if engine.is_gradient_accumulation_boundary():
            for param in self.plain[index].parameters():
                if param.grad is not None:
                    param.grad /= engine.gradient_accumulation_steps()
            self.optimizers[index].step()
            self.optimizers[index].zero_grad()
        engine.step()

    def check(self, tolerance):
        ours, plain = (nn.ModuleList(models).parameters() for models in (self.models, self.plain))
        for param, expected in zip(ours, plain, strict=True):
            actual = safe_get_full_fp32_param(param)
            torch.testing.assert_close(actual, expected.detach(), atol=tolerance, rtol=0)


WAYS = {
    "backward": lambda first, second, loss: second.backward(loss),
    "upstream": lambda first, second, loss: first.backward(loss),
    "scale": lambda first, second, loss: second.scale(loss).backward(),
    "sum": lambda first, second, loss: (
        first.scale(loss / 4) + second.scale(loss * 0.75)
    ).backward(),
    "nested": lambda first, second, loss: first.scale(2 * second.scale(loss / 2)).backward(),
    "both": lambda first, second, loss: first.backward(second.scale(loss)),
}


@pytest.mark.parametrize(
    ("first", "second", "tolerance"),
    [({}, {}, 2e-6), (fp16(4), fp16(10), 5e-4), (fp16(8), {}, 5e-4)],
    ids=["fp32", "fp16", "mixed"],
)
@FEW
def test_a_loss_is_scaled_once(setup, first, second, tolerance):
    @on_ranks(setup.ranks)
    def _(rank):
        windows = [{"gradient_accumulation_steps": steps} for steps in (4, 2)]
        chain = Chain(setup, first | windows[0], second | windows[1])
        for number, way in enumerate(WAYS.values()):
            for seed in range(8 * number, 8 * number + 8, 2):
                (sum(chain.loss(chain.plain, seed + r) for r in range(2)) / 2).backward()
                way(*chain.engines, chain.loss(chain.engines, seed + rank))
                chain.step(1)
                chain.step(0)
            chain.check(tolerance)


@FEW
def test_a_gan_with_accumulation(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        window = {"gradient_accumulation_steps": 2}
        chain = Chain(setup, window, window)
        generator, discriminator = chain.engines

        def judge(model, seed):
            return model(randn(seed, 4, 7)).square().mean()

        for seed in range(0, 8, 2):
            (sum(judge(chain.plain[1], seed + r) for r in range(2)) / 2).backward()
            discriminator.backward(judge(discriminator, seed + rank))
            chain.step(1)
            (sum(chain.loss(chain.plain, seed + r) for r in range(2)) / 2).backward()
            generator.backward(chain.loss(chain.engines, seed + rank))
            chain.step(0)
            chain.plain[1].zero_grad()
            discriminator.zero_grad()
        assert (generator.global_steps, discriminator.global_steps) == (2, 2)
        chain.check(2e-6)


@setups(stages=(2,), ranks=(1,), paths=["copying"], tiers=False)
def test_an_overflow_in_another_engine_lowers_the_scale_of_the_loss(setup):
    class Steep(torch.autograd.Function):
        """Overflows between the two models, unless the scale is small."""

        forward = staticmethod(lambda ctx, values: values.clone())
        backward = staticmethod(lambda ctx, gradient: gradient * 2**12 / 2**12)

    @on_ranks(setup.ranks)
    def _(rank):
        chain = Chain(setup, fp16(14), fp16(14))
        first, second = chain.engines
        for seed in range(8):
            second.backward(second(Steep.apply(first(randn(seed, 4, 13).half()))).float().mean())
            second.step()
            first.step()
        assert 0 < first.skipped_steps < 8
        assert second.skipped_steps == 0
        with pytest.raises(RuntimeError, match=r"engine.scale\(loss\).backward\(\)"):
            chain.loss(chain.engines, 0).backward()
