"""The operator by which a compiled graph reads a sharded weight."""

import torch

from shardline._params.base_handle import find_by_key
from shardline._params.reads import graph_computes


def _read_param(
    token: torch.Tensor, numel: int, dtype: torch.dtype, device: torch.device, use: int
) -> torch.Tensor:
    handle = find_by_key(int(token))
    if handle is None:
        raise RuntimeError("a compiled graph reads a parameter whose engine is gone")
    if not graph_computes(handle):
        return handle.copy()
    with handle.held(decoded=True) as whole:
        return whole.clone()


def _read_param_fake(
    token: torch.Tensor, numel: int, dtype: torch.dtype, device: torch.device, use: int
) -> torch.Tensor:
    return torch.empty(numel, dtype=dtype, device=device)


# A compiled graph's gather. It returns a copy, since the compiler reuses the memory of results.
# `use` differs at each place in the graph: if the backward pass's read were merged with the
# forward pass's, the whole weight would be saved in between.
_library = torch.library.Library("_shardline", "DEF")
_library.define(
    "read_param(Tensor token, SymInt numel, ScalarType dtype, Device device, int use) -> Tensor"
)
_library.impl("read_param", _read_param, "CompositeExplicitAutograd")
torch.library.register_fake("_shardline::read_param", _read_param_fake, lib=_library)
read_param = torch.ops._shardline.read_param.default
