"""Checks that the ranks of a tensor group look up the same tokens in a split embedding.

With different batches each would add its rows to another rank's tokens. Everything after the
embedding is then the same on all of them, so no comparison of gradients could tell.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardline._job.groups import group_of
from shardline._job.mesh import Mesh
from shardline._params.tensors import is_distributed, local_of
from shardline._util.checksum import checksum


def watch_embeddings(model: nn.Module, mesh: Mesh) -> None:
    for name, module in model.named_modules() if mesh.tensor_size > 1 else ():
        if isinstance(module, nn.Embedding) and is_distributed(module.weight):
            hooks = module._forward_pre_hooks.values()
            if not any(isinstance(hook, _TokenCheck) for hook in hooks):
                module.register_forward_pre_hook(_TokenCheck(name, mesh.tensor_job_ranks))


class _TokenCheck:
    """It makes a GPU wait, so it looks only at calls 1, 2, 4, 8 and so on."""

    def __init__(self, name: str, job_ranks: tuple[int, ...]) -> None:
        self._name, self._job_ranks, self._calls = name, job_ranks, 0

    def __call__(self, _module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or not args:
            return
        self._calls += 1
        is_cut = any(not each.is_replicate() for each in getattr(args[0], "placements", ()))
        if is_cut or self._calls.bit_count() != 1:
            return
        tokens = local_of(args[0]).clone()
        own = torch.tensor([checksum(tokens)], device=tokens.device)
        sums = [torch.empty_like(own) for _ in self._job_ranks]
        dist.all_gather(sums, own, group_of(self._job_ranks, own.device.type))
        if len({int(each) for each in sums}) > 1:
            raise RuntimeError(
                f"the tensor ranks {list(self._job_ranks)} gave {self._name!r} different tokens, "
                "but they must have the same batch. Give a DistributedSampler the size and the "
                "rank of the mesh's data dimension, and not those of the job"
            )
