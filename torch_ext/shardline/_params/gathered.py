"""`zero.GatheredParameters`."""

import contextlib
from collections.abc import Iterable
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist

from shardline._job.groups import group_of
from shardline._job.mesh import Mesh
from shardline._params.base_handle import BaseHandle
from shardline._params.handle import ParamHandle, find_handle
from shardline._params.init_store import InitHandle
from shardline._params.sharded_tensor import init_handle
from shardline._params.tensors import data_of
from shardline._util import interrupts


class GatheredParameters:
    """Keeps parameters whole inside a `with` block that every rank enters.

    Inside it, any rank may read them on its own. With `modifier_rank`, a rank of the job, its
    values replace everyone's at the end. Without it, a write counts if every rank makes it. Views
    that are made inside, such as those of a `state_dict`, stay whole until the weight changes.

    Tensors that belong to no engine and are not from `zero.Init` are left alone. `fwd_module` is
    not needed: any module may read any parameter.
    """

    def __init__(
        self,
        params: torch.Tensor | Iterable[torch.Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: Any = None,
        enabled: bool = True,
    ) -> None:
        if params is None or not enabled:
            params = []
        tensors = [params] if isinstance(params, torch.Tensor) else list(params)
        self._params = {h: t for t in tensors if t is not None and (h := handle_of(t))}
        # In the engine's order, since a set of parameters has another order on each rank.
        self._handles = sorted(self._params, key=lambda handle: (handle.index, handle.label))
        self._modifier_rank = modifier_rank
        self._exits: list[contextlib.ExitStack] = []
        # By connection, the data rank whose values replace the others'.
        self._roots = {}
        for handle in () if modifier_rank is None else self._one_of_each_connection():
            self._roots[handle.connection] = _root(handle.mesh, modifier_rank)
        for handle in () if modifier_rank is None else self._handles:
            if isinstance(handle, ParamHandle) and handle.pieces:
                raise ValueError(
                    f"the ranks have different experts in {handle.label}, so no modifier_rank can "
                    "write it for all. Leave that out, and write it on every rank"
                )

    def __enter__(self) -> None:
        self._commit(InitHandle)  # So that every rank sees rank 0's values.
        with contextlib.ExitStack() as stack:
            with interrupts.atomic:
                for handle in self._handles:
                    handle.enter_block(self._modifier_rank is not None, self._params[handle])
                    stack.callback(handle.leave_block)
            self._exits.append(stack.pop_all())

    @interrupts.atomic
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        shares = self._modifier_rank is not None and error is None
        with self._exits.pop():
            if shares:
                for handle in self._handles:
                    if isinstance(handle, ParamHandle):
                        _share_copies(handle, self._modifier_rank)
                    handle.share(self._roots[handle.connection])
        if error is None:
            self._commit(BaseHandle if shares else InitHandle)

    def _one_of_each_connection(self) -> Iterable[BaseHandle]:
        return {handle.connection: handle for handle in self._handles}.values()

    def _commit(self, kind: type) -> None:
        for handle in self._one_of_each_connection():
            if isinstance(handle, kind):
                handle.commit_writes()


def _share_copies(handle: ParamHandle, modifier_rank: Any) -> None:
    """Collective. Tensor ranks that have the same values as the modifier's take those."""
    mesh = handle.mesh
    part = mesh.job_ranks.index(modifier_rank) // mesh.data_ranks
    source = mesh.tensor_job_ranks[part % mesh.tensor_size]
    if len(handle.copies) > 1 and source in handle.copies:
        values = data_of(handle.local).clone(memory_format=torch.contiguous_format)
        group = group_of(handle.copies, handle.device.type)
        dist.broadcast(values.view(-1).view(torch.uint8), source, group)
        data_of(handle.local).copy_(values)


def _root(mesh: Mesh, modifier_rank: Any) -> int:
    if (root := mesh.data_rank_of(modifier_rank)) is None:
        raise ValueError(
            f"modifier_rank is {modifier_rank}, but there is no such rank among those of these "
            f"parameters. It is a rank of the job, such as {mesh.job_ranks[0]}"
        )
    return root


def handle_of(tensor: object) -> BaseHandle | None:
    return find_handle(id(tensor)) or init_handle(tensor)
