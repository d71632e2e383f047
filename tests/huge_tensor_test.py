"""A tensor of more than 2^31 elements. Needs 18 GiB of memory."""

import torch
from parity import SGD
from ranks import Setup, on_ranks
from torch import nn

import shardline

COUNT = 2**31 + 1001


class LastElements(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight[-3:].sum()

    @staticmethod
    def backward(ctx, gradient):
        result = torch.empty(COUNT)  # A fresh mapping: zeros that take no memory.
        result[-3:] = gradient
        return result


def test_last_elements_are_updated():
    @on_ranks(1, stress=False, timeout_s=900)
    def _(rank):
        model = nn.ParameterList([torch.empty(COUNT)])
        config = Setup(2, 1, "shared").config({"reduce_bucket_size": 5e8})
        engine = shardline.initialize(model=model, optimizer=SGD, config=config)[0]
        engine.backward(LastElements.apply(model[0]))
        engine.step()
        torch.testing.assert_close(model[0][-4:].detach(), torch.tensor([0, -0.1, -0.1, -0.1]))
        assert model[0].detach().count_nonzero() == 3
