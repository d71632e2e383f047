"""The shortcut for a tied embedding's gradient changes no result."""

import pytest
import torch
from parity import Pair
from ranks import on_ranks, setups
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from shardline.utils import safe_get_full_grad

ROWS = 23


class Tied(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case
        padding = 3 if case == "padding" else None
        self.embedding = nn.Embedding(ROWS, 5, padding, scale_grad_by_freq=case == "frequency")
        self.output = nn.Linear(5, ROWS, bias=False)
        self.output.weight = self.embedding.weight
        self.delta = nn.Parameter(torch.zeros(ROWS, 5))
        if case == "hook":
            self.embedding.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))

    def forward(self, tokens):
        if self.case == "checkpoint":
            hidden = checkpoint(self.embedding, tokens, use_reentrant=False)
        else:
            hidden = self.embedding(tokens)
        if self.case == "shared gradient":
            weight = (self.output.weight.view(-1) + self.delta.view(-1)).view(ROWS, 5)
            return nn.functional.linear(hidden, weight).square().mean()
        if self.case == "two lookups":
            hidden = hidden * self.embedding(tokens + 1)
        return (hidden if self.case == "idle output" else self.output(hidden)).square().mean()


class Tables(TorchDispatchMode):
    """Counts the whole tables that lookups' backward passes make."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten.embedding_dense_backward.default and args[2] == ROWS
        return func(*args, **kwargs or {})


@setups(stages=[2, 3], ranks=[2], paths=["shared"])
@pytest.mark.parametrize(
    "case",
    [
        "plain",
        "padding",
        "frequency",
        "two lookups",
        "idle output",
        "hook",
        "checkpoint",
        "shared gradient",
    ],
)
def test_gradient(setup, case):
    @on_ranks(setup.ranks)
    def _(rank):
        tokens = torch.tensor([[3, 1, 3, 7], [20, 1, 3, 0]])
        pair = Pair(setup.config(), lambda: Tied(case))
        pair.reference.model(tokens).backward()
        loss = pair.engine(tokens)
        with Tables() as tables:
            pair.engine.backward(loss)
        assert tables.count == (case in ("hook", "checkpoint", "shared gradient"))
        expected = pair.reference.model.embedding.weight.grad
        torch.testing.assert_close(safe_get_full_grad(pair.model.embedding.weight), expected)
