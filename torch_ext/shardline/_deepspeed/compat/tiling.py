"""DeepSpeed's `TiledLinear`, for a weight that is too large to gather at once."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn


class TiledLinear(nn.Module):
    """A linear layer as a grid of smaller ones, each of which is a unit of its own at stage 3.

    `linears[row][column]` maps the inputs from `in_parts[column]` on to the outputs from
    `out_parts[row]` on. `kwargs` go to `linear_cls`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        in_splits: int = 1,
        out_splits: int = 1,
        input_is_already_split: bool = False,
        combine_out_splits: bool = True,
        linear_cls: type[nn.Module] = nn.Linear,
        init_linear: nn.Linear | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.use_bias = in_features, out_features, bias
        self.in_splits, self.out_splits = in_splits, out_splits
        self.input_is_already_split = input_is_already_split
        self.combine_out_splits = combine_out_splits
        self.in_parts = _borders("in_splits", in_features, in_splits)
        self.out_parts = _borders("out_splits", out_features, out_splits)
        self.linears: Any = nn.ModuleList(
            nn.ModuleList(
                linear_cls(width, height, bias=bias and column == in_splits - 1, **kwargs)
                for column, width in enumerate(_sizes(self.in_parts))
            )
            for height in _sizes(self.out_parts)
        )
        if init_linear is not None:
            self.copy_params_from(init_linear)

    def forward(self, input_: Any) -> torch.Tensor | list[torch.Tensor]:
        split = self.input_is_already_split and not torch.is_tensor(input_)
        inputs = input_ if split else input_.split(_sizes(self.in_parts), dim=-1)
        outputs = []
        for row in self.linears:
            terms = (tile(part) for tile, part in zip(row, inputs, strict=True))
            outputs.append(sum(terms, start=next(terms)))
        return torch.cat(outputs, dim=-1) if self.combine_out_splits else outputs

    @torch.no_grad()
    def copy_params_from(self, other: nn.Linear) -> None:
        shape = (self.out_features, self.in_features)
        if other.weight.shape != shape or (other.bias is not None) != self.use_bias:
            raise ValueError(
                f"the layer to copy must have the shape {shape}, and bias={self.use_bias}"
            )
        for row, (top, bottom) in zip(
            self.linears, itertools.pairwise(self.out_parts), strict=True
        ):
            band = other.weight[top:bottom].clone()
            for tile, values in zip(row, band.split(_sizes(self.in_parts), dim=1), strict=True):
                tile.weight.copy_(values)
            if self.use_bias:
                row[-1].bias.copy_(other.bias[top:bottom])


def _borders(name: str, features: int, splits: int) -> list[int]:
    """The first parts take what is left over."""
    if not 1 <= splits <= features:
        raise RuntimeError(f"`{name}` must be from 1 to the {features} features, not {splits}")
    size, extra = divmod(features, splits)
    return [part * size + min(part, extra) for part in range(splits + 1)]


def _sizes(borders: Sequence[int]) -> list[int]:
    return [end - start for start, end in itertools.pairwise(borders)]
