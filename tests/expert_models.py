"""A mixture of experts, whole or with its experts on different ranks."""

import torch
import torch.distributed._functional_collectives as collectives
from mesh_parity import WIDTH, TinyModel
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

EXPERTS = 4


class Mixture(nn.Module):
    """Each token goes to one expert. With a `group`, it travels to the rank that has that."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, 11) / 4)
        self.down = nn.Parameter(torch.randn(EXPERTS, 11, WIDTH) / 4)
        self.group = None

    def forward(self, hidden):
        tokens = hidden.flatten(0, 1)
        weights, choices = self.router(tokens).softmax(-1).max(-1)
        # Each expert has a place for every token, so that all ranks send equally many.
        chosen = nn.functional.one_hot(choices, EXPERTS).T[..., None].to(tokens.dtype)
        results = self._experts(tokens * chosen) * chosen
        return hidden + (results.sum(0) * weights[:, None]).view_as(hidden)

    def _experts(self, tokens):
        if self.group is None:
            return (tokens @ self.up).tanh() @ self.down
        up, down = self.up.to_local(), self.down.to_local()
        arrived = self._exchange(tokens).view(-1, len(up), *tokens.shape[1:])
        return self._exchange(((arrived @ up).tanh() @ down).view_as(tokens))

    def _exchange(self, tokens):
        sent = collectives.all_to_all_single_autograd(tokens.contiguous(), None, None, self.group)
        return collectives.wait_tensor(sent)


def mixture_model():
    return TinyModel(Mixture)


def split_experts(model, mesh):
    """`mesh` has one dimension."""
    for layer in model.layers:
        layer.up = nn.Parameter(distribute_tensor(layer.up.detach(), mesh, [Shard(0)]))
        layer.down = nn.Parameter(distribute_tensor(layer.down.detach(), mesh, [Shard(0)]))
        layer.group = mesh.get_group()
    return model
