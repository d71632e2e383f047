"""The scenario in which a Triton kernel reads a sharded weight by its address."""

# mypy: allow-untyped-decorators, allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls

import ctypes
from typing import Any

import torch
import triton
import triton.language as tl
from torch import nn
from torch.nn import functional

from shardline._doctor.model import LanguageModel
from shardline._doctor.training import Setting, compare, make_config


@triton.jit
def _scale_row(rows, weight, out, width: tl.constexpr):  # noqa: ANN001, ANN202
    columns = tl.arange(0, width)
    places = tl.program_id(0) * width + columns
    tl.store(out + places, tl.load(rows + places) * tl.load(weight + columns))


def _scale(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    rows, width = rows.contiguous(), rows.shape[-1]
    out = torch.empty_like(rows)
    if rows.is_cpu:
        # Triton's launcher takes the address, but its interpreter would copy the whole storage.
        memory = (ctypes.c_float * width).from_address(weight.data_ptr())
        weight = torch.frombuffer(memory, dtype=torch.float32)
    _scale_row[(rows.numel() // width,)](rows, weight, out, width)
    return out


class _Scale(torch.autograd.Function):
    """Both passes see the weight only through the kernel."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(rows, weight)
        return _scale(rows, weight)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows, weight = ctx.saved_tensors
        return _scale(gradient, weight), (gradient * rows).flatten(0, -2).sum(0)


class _LayerNorm(nn.LayerNorm):
    def forward(self, states: torch.Tensor) -> Any:
        normed = functional.layer_norm(states, self.normalized_shape)
        return _Scale.apply(normed, self.weight) + self.bias


def triton_kernel(_: Setting) -> str:
    return compare(LanguageModel(norm=_LayerNorm), make_config(3))
