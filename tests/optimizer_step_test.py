"""An optimizer's `step` runs as in PyTorch, with its hooks and wrappers, or is refused."""

import functools
import random

import pytest
import torch
from optimizer_kinds import (
    MOMENTUM,
    NADAM,
    Averaging,
    CouldDivide,
    Curvature,
    Dividing,
    Flattening,
    Noisy,
    Sharpness,
    Stepless,
    assert_same_state,
    small,
)
from parity import ADAMW, SGD, Pair, randn, regression
from ranks import Setup, on_ranks
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook


@pytest.mark.parametrize("make", [ADAMW, NADAM, Averaging], ids=["fused", "elements", "model"])
def test_hooks_and_wrappers_see_the_real_parameters(make):
    def customise(optimizer, params, log):
        def enlarge(*_):
            params[0].grad.mul_(3)

        def wrapper(*args, **kwargs):
            if len(log) != 1:  # It leaves out the second step.
                inner(*args, **kwargs)
            log.append(params[0].detach().clone())
            params[1].data.clamp_(-0.1, 0.1)

        inner, optimizer.step = optimizer.step, wrapper
        optimizer.register_step_pre_hook(enlarge)

    @on_ranks(2, stress=False)
    def _(rank):
        for returned in (False, True):
            config = Setup(3, 2, "copying").config(gradient_clipping=0.1)
            pair, logs, seen = Pair(config, small, make), ([], []), []
            ours = pair.optimizer if returned else pair.engine.basic_optimizer
            optim.lr_scheduler.StepLR(ours, 1)
            customise(ours, list(pair.model.parameters()), logs[0])
            customise(pair.reference.optimizer, pair.reference.masters, logs[1])
            pair.reference.optimizer.param_groups[0]["initial_lr"] = ours.param_groups[0]["lr"]
            with register_optimizer_step_post_hook(lambda o, *_, seen=seen: seen.append(o)):
                for _ in range(3):
                    pair.reference_backward(regression)
                    pair.engine.backward(regression(pair.engine, pair.seed(rank)))
                    pair.engine.step()
                    norm = pair.reference.step()
                    assert pair.engine.get_global_grad_norm() == pytest.approx(norm)
                    pair.check()
            torch.testing.assert_close(*logs)
            assert seen == [pair.engine.basic_optimizer, pair.reference.optimizer] * 2
            assert_same_state(pair)


def test_a_step_that_is_patched_on_the_class_runs():
    class Patched(optim.SGD):
        pass

    def patch():
        @functools.wraps(inner := Patched.step)
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.grad.mul_(0.5)
            inner(self)

        Patched.step = step

    @on_ranks(2, stress=False)
    def _(rank):
        for _ in range(2):  # The second time, it is patched before initialize too.
            pair = Pair(Setup(2, 2, "copying").config(), small, functools.partial(Patched, lr=0.1))
            patch()
            pair.reference_backward(regression)
            pair.engine.backward(regression(pair.engine, pair.seed(rank)))
            pair.engine.step()
            pair.reference.step()
            pair.check()


def test_all_ranks_step_with_rank_0s_random_numbers():
    @on_ranks(3, stress=False)
    def _(rank):
        pair = Pair(Setup(1, 3, "copying").config(), small, Noisy)
        pair.engine.backward(regression(pair.engine, 0))
        torch.manual_seed(rank), random.seed(rank)
        before = random.getstate()
        pair.engine.step()
        assert (random.getstate() == before) == (rank > 0)
        torch.manual_seed(0), random.seed(0)
        pair.reference.optimizer.step()
        pair.check()


def test_a_step_may_leave_zeros_as_gradients():
    class Zeroing(optim.SGD):
        def step(self):
            super().step()
            self.zero_grad(set_to_none=False)

    @on_ranks(2, stress=False)
    def _(rank):
        make = functools.partial(Zeroing, lr=0.1, weight_decay=1)
        pair = Pair(Setup(2, 2, "copying").config(), small, make)
        pair.train(steps=1)
        pair.engine.backward(pair.model[2].bias.sum())
        pair.engine.step()
        torch.testing.assert_close(pair.model[0].weight, 0.9 * pair.reference.masters[0])


def test_an_infinite_weight_stays():
    def masked():
        model = nn.Linear(13, 70)
        model.bias.data[[0, 69]] = -torch.inf
        return model

    def loss_of(model, seed):
        return -model(randn(seed, 4, 13)).log_softmax(1)[:, 1].mean()

    @on_ranks(2, stress=False)
    def _(rank):
        adam = functools.partial(optim.Adam, eps=1e-3)
        for make in (SGD, MOMENTUM, adam, ADAMW, NADAM):
            pair = Pair(Setup(3, 2, "copying").config(), masked, make)
            pair.train(loss_of, steps=2)
            assert pair.model.bias[69] == -torch.inf


def test_what_cannot_work_is_refused_at_the_start():
    @on_ranks(1, stress=False)
    def _(rank):
        for kind, reason in (
            (Sharpness, "Sharpness needs a closure"),
            (Curvature, "further gradients in its step, with torch.autograd.grad"),
            (Dividing, "divides its work among the ranks"),
            (Stepless, "Stepless has no `step`"),
            (Flattening, "keeps a view of the memory of '0.weight'"),
        ):
            with pytest.raises(ValueError, match=reason):
                Pair(Setup(1, 1, "shared").config(), small, kind)
        Pair(Setup(1, 1, "shared").config(), small, CouldDivide).train(steps=1)
