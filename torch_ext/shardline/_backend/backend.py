"""The torch.distributed backend "shardline": torch's operations, checked and turned into calls.

The names and their overloads are those of torch's ProcessGroup.
"""

# Tensors are passed by position only, as torch itself passes them.
# mypy: disable-error-code="override, assignment"

import datetime
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from shardline._backend.call import (
    Call,
    Kind,
    bytes_of,
    check_alike,
    check_root,
    check_size,
    one_for_each,
    only,
    op_for,
    split_rows,
)
from shardline._backend.group import NAME, Group
from shardline._backend.messages import ANY_RANK
from shardline._backend.untraced import untraced
from shardline._backend.work import keep_for_join
from shardline._job.rendezvous import Rendezvous

_FIELDS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}


def _options(kind: Any, names: str, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """An operation takes an object of `kind`, or its fields under `names`."""
    opts = given[0] if given else named.get("opts")
    if type(opts) is kind:
        return opts
    opts = kind()
    if len(given) > len(names.split()) or not set(named) <= set(names.split()):
        raise TypeError(f"expected {kind.__name__}, or the arguments: {names}")
    for name, value in (dict(zip(names.split(), given, strict=False)) | named).items():
        if value is not None:
            setattr(opts, _FIELDS[name], value)
    return opts


@untraced
class Backend(Group):
    def broadcast(self, tensors: Any, *given: Any, **named: Any) -> dist.Work:
        opts, tensor = _options(c10d.BroadcastOptions, "root timeout", given, named), only(tensors)
        root = check_root(opts.rootRank, self._ranks)
        call = Call(Kind.BROADCAST, None, tensor, tensor.dtype, bytes_of(tensor), None, root)
        return self._submit([call], tensor, opts, "broadcast", [tensor])

    def allreduce(self, tensors: Any, *given: Any, **named: Any) -> dist.Work:
        opts, tensor = _options(c10d.AllreduceOptions, "op timeout", given, named), only(tensors)
        work = self._submit([_all_reduce(tensor, opts)], tensor, opts, "allreduce", [tensor])
        if work is not self._done and tensor.numel() == 1:
            keep_for_join(work)
        return work

    def allreduce_coalesced(self, tensors: Any, *given: Any, **named: Any) -> dist.Work:
        opts = _options(c10d.AllreduceCoalescedOptions, "op timeout", given, named)
        calls = [_all_reduce(tensor, opts) for tensor in tensors]
        return self._submit(calls, _first(tensors), opts, "allreduce_coalesced", tensors)

    def reduce(self, tensors: Any, *given: Any, **named: Any) -> dist.Work:
        opts, tensor = _options(c10d.ReduceOptions, "root op timeout", given, named), only(tensors)
        root = check_root(opts.rootRank, self._ranks)
        call = _all_reduce(tensor, opts)._replace(kind=Kind.REDUCE, root=root)
        return self._submit([call], tensor, opts, "reduce", [tensor])

    def allgather(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> dist.Work:
        opts, own = _options(c10d.AllgatherOptions, "timeout", given, named), only(inputs)
        call = self._gather_to_list(outputs, own)
        return self._submit([call], own, opts, "allgather", [call.receive], [own])

    def allgather_coalesced(
        self, outputs: Any, inputs: Any, *given: Any, **named: Any
    ) -> dist.Work:
        """`outputs` has a list like `inputs` for each rank."""
        opts = _options(c10d.AllgatherOptions, "timeout", given, named)
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise ValueError(
                f"each output list should have {len(inputs)} tensors, as the input has"
            )
        calls = [
            self._gather_to_list([[of_rank[i] for of_rank in outputs]], own)
            for i, own in enumerate(inputs)
        ]
        return self._submit(calls, _first(inputs), opts, "allgather_coalesced", outputs, inputs)

    def all_gather_single(
        self, output: Tensor, own: Tensor, *given: Any, **named: Any
    ) -> dist.Work:
        opts = _options(c10d.AllgatherOptions, "timeout", given, named)
        return self._submit(
            [self._all_gather(output, own)], own, opts, "_allgather_base", output, own
        )

    def all_gather_single_coalesced(
        self, outputs: Any, inputs: Any, *given: Any, **named: Any
    ) -> dist.Work:
        opts = _options(c10d.AllgatherOptions, "timeout", given, named)
        calls = [self._all_gather(*pair) for pair in zip(outputs, inputs, strict=True)]
        return self._submit(
            calls, _first(inputs), opts, "allgather_into_tensor_coalesced", outputs, inputs
        )

    def reduce_scatter(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> dist.Work:
        opts, own = _options(c10d.ReduceScatterOptions, "op timeout", given, named), only(outputs)
        pieces = self._list_around(inputs, own, "the input list")
        op = op_for(opts.reduceOp, own.dtype)
        call = Call(Kind.REDUCE_SCATTER, pieces, own, own.dtype, bytes_of(own), op)
        return self._submit([call], own, opts, "reduce_scatter", [own], [pieces])

    def reduce_scatter_single(
        self, own: Tensor, whole: Tensor, *given: Any, **named: Any
    ) -> dist.Work:
        opts = _options(c10d.ReduceScatterOptions, "op timeout", given, named)
        call = self._reduce_scatter(own, whole, opts)
        return self._submit([call], own, opts, "_reduce_scatter_base", own, whole)

    def reduce_scatter_single_coalesced(
        self, outputs: Any, inputs: Any, *given: Any, **named: Any
    ) -> dist.Work:
        opts = _options(c10d.ReduceScatterOptions, "op timeout", given, named)
        calls = [
            self._reduce_scatter(own, whole, opts)
            for own, whole in zip(outputs, inputs, strict=True)
        ]
        return self._submit(
            calls, _first(inputs), opts, "reduce_scatter_tensor_coalesced", outputs, inputs
        )

    def gather(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> dist.Work:
        opts, own = _options(c10d.GatherOptions, "root timeout", given, named), only(inputs)
        root = check_root(opts.rootRank, self._ranks)
        pieces = self._list_around(outputs, own, "the output list") if root == self._rank else None
        call = Call(Kind.GATHER, own, pieces, own.dtype, bytes_of(own), None, root)
        return self._submit([call], own, opts, "gather", [pieces] if pieces else [], [own])

    def gather_single(self, output: Any, own: Tensor, *given: Any, **named: Any) -> dist.Work:
        opts = _options(c10d.GatherOptions, "root timeout", given, named)
        root = check_root(opts.rootRank, self._ranks)
        whole = self._all_gather(output, own).receive if root == self._rank else None
        call = Call(Kind.GATHER, own, whole, own.dtype, bytes_of(own), None, root)
        return self._submit([call], own, opts, "gather_single", output, own)

    def scatter(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> dist.Work:
        opts, own = _options(c10d.ScatterOptions, "root timeout", given, named), only(outputs)
        root = check_root(opts.rootRank, self._ranks)
        pieces = self._list_around(inputs, own, "the input list") if root == self._rank else None
        call = Call(Kind.SCATTER, pieces, own, own.dtype, bytes_of(own), None, root)
        return self._submit([call], own, opts, "scatter", [own], [pieces] if pieces else [])

    def alltoall(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> dist.Work:
        opts = _options(c10d.AllToAllOptions, "timeout", given, named)
        call = self._all_to_all(outputs, inputs)
        return self._submit([call], inputs[0], opts, "alltoall", outputs, inputs)

    def all_to_all_single(
        self,
        output: Tensor,
        own: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        *given: Any,
        **named: Any,
    ) -> dist.Work:
        opts = _options(c10d.AllToAllOptions, "timeout", given, named)
        call = self._all_to_all(
            split_rows(output, output_splits, self._ranks, "the output"),
            split_rows(own, input_splits, self._ranks, "the input"),
        )
        splits = (output_splits, input_splits)
        return self._submit(
            [call], own, opts, "alltoall_base", output, own, *splits, results=[output]
        )

    # Their names in older versions of torch.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single

    def send(self, tensors: Any, rank: int, tag: int) -> dist.Work:
        return self._post(True, only(tensors), rank, tag)

    def recv(self, tensors: Any, rank: int, tag: int) -> dist.Work:
        if rank < 0:
            raise ValueError(f"there is no rank {rank}")
        return self._post(False, only(tensors), rank, tag)

    def recv_anysource(self, tensors: Any, tag: int) -> dist.Work:
        return self._post(False, only(tensors), ANY_RANK, tag)

    recvAnysource = recv_anysource  # For callers in C++.

    def barrier(self, *given: Any, **named: Any) -> dist.Work:
        opts = _options(c10d.BarrierOptions, "timeout", given, named)
        self._gpu.synchronize(opts.device_ids)
        return self._barrier(opts.timeout.total_seconds(), waits=not opts.asyncOp)

    def monitored_barrier(
        self, timeout: datetime.timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Every rank that has arrived gets the error, and not only rank 0."""
        # The channel takes 0 for the group's timeout.
        timeout_s = 0 if timeout is None else max(timeout.total_seconds(), 1e-3)
        self._barrier(timeout_s, True, "monitored_barrier", wait_all_ranks)

    def _list_around(self, given: Any, own: Tensor, name: str) -> Sequence[Tensor]:
        pieces = one_for_each(given, own, self._ranks, name)
        check_size(pieces[self._rank], own.numel(), f"this rank's tensor in {name}")
        return pieces

    def _gather_to_list(self, outputs: Any, own: Tensor) -> Call:
        return Call(
            Kind.ALL_GATHER,
            own,
            self._list_around(outputs, own, "the output list"),
            own.dtype,
            bytes_of(own),
        )

    def _all_gather(self, whole: Tensor, own: Tensor) -> Call:
        check_alike(whole, own, "the output")
        check_size(whole, own.numel() * self._ranks, "the output")
        return Call(Kind.ALL_GATHER, own, whole, own.dtype, bytes_of(own))

    def _reduce_scatter(self, own: Tensor, whole: Tensor, opts: Any) -> Call:
        check_alike(whole, own, "the input")
        check_size(whole, own.numel() * self._ranks, "the input")
        op = op_for(opts.reduceOp, own.dtype)
        return Call(Kind.REDUCE_SCATTER, whole, own, own.dtype, bytes_of(own), op)

    def _all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Call:
        sends = one_for_each(inputs, _first(inputs), self._ranks, "the input")
        own = sends[self._rank]
        receives = self._list_around(outputs, own, "the output")
        return Call(Kind.ALL_TO_ALL, sends, receives, own.dtype, bytes_of(own))


def _all_reduce(tensor: Tensor, opts: Any) -> Call:
    dtype = tensor.dtype
    return Call(
        Kind.ALL_REDUCE, None, tensor, dtype, bytes_of(tensor), op_for(opts.reduceOp, dtype)
    )


def _first(tensors: Sequence[Tensor]) -> Tensor:
    """The first of a list that must be on one device."""
    if len({tensor.device for tensor in tensors}) != 1:
        raise ValueError("the list must have tensors, and all on one device")
    return tensors[0]


def _create(settings: Any, options: Any) -> Backend:
    _check_serves_cpu(settings.store, settings.group_rank)
    if options is not None and type(options).__qualname__ != "ProcessGroupNCCL.Options":
        raise ValueError(f"the backend {NAME!r} takes no pg_options but NCCL's")
    timeout_s = settings.timeout.total_seconds()
    if timeout_s <= 0:
        raise ValueError(f"the timeout must be positive, and is {settings.timeout}")
    job_ranks = settings.global_ranks_in_group or range(settings.group_size)
    call = "new_group" if settings.global_ranks_in_group else "init_process_group"
    rendezvous = Rendezvous(settings.store, settings.group_rank, job_ranks, call)
    return Backend(rendezvous, settings.group_id, timeout_s, options)


def _check_serves_cpu(store: Any, rank: int) -> None:
    """A group written in Python replaces all backends of a mixed string, the CPU's included.

    torch tells the device for which it asks only by the prefix of the store.
    """
    key = f"shardline/device/{rank}"
    store.set(key, "")
    if not store.underlying_store.check([f"cpu//{key}"]):
        raise ValueError(
            f"in a mixed backend string, {NAME!r} must be given for the CPU alone: write {NAME!r}, "
            f"which sends CUDA tensors to NCCL, or 'cpu:{NAME},cuda:nccl'"
        )


def register() -> None:
    """Also the entry point by which newer versions of torch find the backend without an import."""
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
