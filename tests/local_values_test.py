"""The `safe_get_local_` and `safe_set_local_` functions, against plain PyTorch's whole tensors."""

import functools

import pytest
import torch
import torch.distributed as dist
from parity import ADAMW, Pair, mlp, randn, regression
from ranks import on_ranks, setups

from shardline import utils

RMSPROP = functools.partial(torch.optim.RMSprop, lr=0.01, eps=1e-2)
ADAFACTOR = functools.partial(torch.optim.Adafactor, lr=0.01)


def own_range(param, stage):
    counts = [None] * dist.get_world_size()
    dist.all_gather_object(counts, utils.safe_get_local_fp32_param(param).numel())
    if stage == 0:
        assert set(counts) == {param.numel()}
        return slice(None)
    assert sum(counts) == param.numel()
    first = sum(counts[: dist.get_rank()])
    return slice(first, first + counts[dist.get_rank()])


def check_and_change(pair, stage, get, put, expected_of, seed):
    """The reference and each rank's elements get the same new values."""
    for param, master in zip(pair.model.parameters(), pair.reference.masters, strict=True):
        own, expected = own_range(param, stage), expected_of(master)
        found = get(param)
        assert type(found) is torch.Tensor
        torch.testing.assert_close(found, expected.flatten()[own], atol=1e-5, rtol=1e-4)
        found.zero_()  # It is a copy.
        new = randn(seed, *param.shape).abs() / 8
        put(param, new.flatten()[own])
        expected.copy_(new)
        torch.testing.assert_close(get(param), new.flatten()[own], atol=0, rtol=0)


@setups(ranks=[2], paths=["copying"])
def test_local_values_are_the_ranks_parts(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        fp16 = {"fp16": {"enabled": True, "loss_scale": 64}}
        for make, key, extra in (
            (ADAMW, "exp_avg", fp16),
            (RMSPROP, "square_avg", {}),
            (ADAFACTOR, None, {}),
        ):
            pair = Pair(setup.config(**extra), mlp, make)
            change = functools.partial(check_and_change, pair, setup.stage)
            pair.train(steps=1)
            assert utils.safe_get_local_grad(pair.model[0].weight) is None
            change(
                utils.safe_get_local_fp32_param,
                utils.safe_set_local_fp32_param,
                lambda m: m.data,
                1,
            )
            pair.reference.write(lambda index, master: None)
            if key:
                get = functools.partial(utils.safe_get_local_optimizer_state, optim_state_key=key)
                put = functools.partial(utils.safe_set_local_optimizer_state, optim_state_key=key)
                change(
                    get,
                    put,
                    lambda m, state=pair.reference.optimizer.state, key=key: state[m][key],
                    2,
                )
            assert utils.safe_get_local_optimizer_state(pair.model[0].weight, "step") == 1

            pair.reference_backward(regression)
            pair.engine.backward(regression(pair.engine, pair.seed(rank)))
            for param in (*pair.model.parameters(), *pair.reference.masters):
                param.grad.mul_(0.5)  # The engine puts that off.
            change(utils.safe_get_local_grad, utils.safe_set_local_grad, lambda m: m.grad, 3)
            utils.safe_update_full_grad_vectorized(pair.model.parameters(), lambda g, _: g - 0.1)
            for master in pair.reference.masters:
                master.grad -= 0.1
            pair.engine.step()
            pair.reference_step()

        weight = pair.model[0].weight
        own = utils.safe_get_local_fp32_param(weight)
        with pytest.raises(ValueError, match=r"elements of '0\.weight', not 1"):
            utils.safe_set_local_fp32_param(weight, own[:1] if rank else own)
        assert utils.safe_get_local_fp32_param(torch.nn.Parameter(torch.ones(2))) is None
        pair.train(steps=1)
