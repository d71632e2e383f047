"""A model of many equal layers, called as the benchmark's GPT-2 is."""

import types

import torch


class Stack(torch.nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(layers))

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> types.SimpleNamespace:
        for layer in self.layers:
            inputs = torch.add(inputs, layer(inputs).tanh(), alpha=1 / len(self.layers))
        return types.SimpleNamespace(loss=(inputs + labels).square().mean())
