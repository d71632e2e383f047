"""Runs collectives on CPU tensors through the native channel."""

from typing import TypeGuard

import torch
from torch import Tensor, nn

from shardline import _native
from shardline._backend.call import OPS, SCALARS, Call, Kind, Side, bytes_of, tensors_of

_EXCHANGES = (Kind.ALL_TO_ALL, Kind.GATHER, Kind.SCATTER)
_IN_PLACE = (Kind.BROADCAST, Kind.ALL_REDUCE, Kind.REDUCE)


def is_plain(tensor: object) -> TypeGuard[Tensor]:
    """Whether the values lie in order at data_ptr(). The device is not looked at."""
    return (
        (type(tensor) is Tensor or type(tensor) is nn.Parameter)
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_conj()
        and not tensor.is_neg()
    )


def check_strided(tensor: Tensor) -> None:
    if tensor.layout is not torch.strided:
        raise ValueError(f"only all_reduce takes a tensor of layout {tensor.layout}")


def stage(tensor: Tensor, dtype: torch.dtype, load: bool) -> Tensor:
    """A plain CPU tensor of the same shape."""
    staged = torch.empty(tensor.shape, dtype=dtype, device="cpu")
    if load:
        write_back(staged, tensor)
    return staged


def write_back(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
        tensor.copy_(values)


class Host:
    """One thread at a time may use it."""

    def __init__(self, connection: _native.Connection, rank: int, ranks: int) -> None:
        self._channel = _native.Channel(connection)
        self._rank = rank
        self._ranks = ranks

    def run(self, call: Call, timeout_s: float) -> None:
        kind, send, receive, dtype, size, op, root = call
        scalar = SCALARS.get(dtype, 0)
        simple = scalar and (op is None or op.factor is None) and kind not in _EXCHANGES
        if simple and is_plain(receive) and (send is None or is_plain(send)):
            source, code = 0 if send is None else address_of(send), op.code if op else 0
            target = address_of(receive)
            return self._channel.run(kind, source, target, size, scalar, code, root, timeout_s)
        if isinstance(receive, Tensor) and receive.is_sparse and kind == Kind.ALL_REDUCE:
            return self._sum_sparse(call, receive, timeout_s)
        return self._run_staged(call, timeout_s)

    def compare(self, call: Call, timeout_s: float) -> None:
        """For a call whose data is on a GPU."""
        self._run_plain(call, timeout_s, on_gpu=True)

    def barrier(self, timeout_s: float, label: str = "", wait_for_all: bool = False) -> None:
        self._channel.run_any(
            Kind.BARRIER, 0, 0, 0, 0, 0, 0, timeout_s, [], [], label, False, wait_for_all
        )

    def _run_staged(self, call: Call, timeout_s: float) -> None:
        """Copies what the channel cannot use where it is."""
        factor = call.op.factor if call.op else None
        dtype = torch.float32 if call.op and call.dtype not in SCALARS else call.dtype
        in_place = call.kind in _IN_PLACE
        keeps_result = call.kind != (Kind.BROADCAST if call.root == self._rank else Kind.REDUCE)
        outputs = tensors_of(call.receive)
        # An exchange may overwrite a piece before it has left.
        written = {_storage(t) for t in outputs if call.kind in _EXCHANGES and is_plain(t)}

        def prepare(tensor: Tensor, read: bool, taken: set[int]) -> Tensor:
            check_strided(tensor)
            if keeps_result and (in_place or not read) and _repeats(tensor):
                raise ValueError("an expanded tensor cannot take a result; clone it first")
            scale = read and factor is not None
            usable = is_plain(tensor) and dtype == call.dtype and not scale
            if usable and not (taken and _storage(tensor) in taken):
                return tensor
            staged = stage(tensor, dtype, load=read)
            return staged.mul_(factor) if scale and factor is not None else staged

        sends = [prepare(tensor, True, written) for tensor in tensors_of(call.send)]
        receives = [prepare(tensor, in_place, set()) for tensor in outputs]
        staged = call._replace(
            send=_like(call.send, sends),
            receive=_like(call.receive, receives),
            dtype=dtype,
            size=call.size // call.dtype.itemsize * dtype.itemsize,
        )
        self._run_plain(staged, timeout_s, label="" if dtype == call.dtype else str(call.dtype))
        if keeps_result:
            for tensor, result in zip(outputs, receives, strict=True):
                if result is not tensor:
                    write_back(tensor, result)

    def _run_plain(
        self, call: Call, timeout_s: float, label: str = "", on_gpu: bool = False
    ) -> None:
        def address(tensor: Tensor) -> int:
            return 1 if on_gpu else address_of(tensor)  # Not null, and never read.

        starts, pieces = [], []
        for side in (call.send, call.receive):
            whole = isinstance(side, Tensor)
            starts.append(address(side) if isinstance(side, Tensor) else 0)
            pieces.append([] if whole else [(address(t), bytes_of(t)) for t in tensors_of(side)])
        scalar = SCALARS.get(call.dtype, 0)
        code = call.op.code if call.op else 0
        self._channel.run_any(
            call.kind, starts[0], starts[1], call.size, scalar, code, call.root, timeout_s,
            pieces[0], pieces[1], label or ("" if scalar else str(call.dtype)), on_gpu, False,
        )  # fmt: skip

    def _sum_sparse(self, call: Call, tensor: Tensor, timeout_s: float) -> None:
        """Every rank gets all ranks' entries, and adds them up."""
        if call.op not in (OPS["SUM"], OPS["AVG"]):
            raise ValueError("a sparse tensor can only be summed or averaged")
        own = tensor.detach().coalesce()
        name = f"the sum of a sparse {tensor.dtype} tensor of shape {list(tensor.shape)}"

        def gather(rows: Tensor, counts: list[int]) -> Tensor:
            whole = rows.new_empty(sum(counts), *rows.shape[1:])
            call = Call(Kind.ALL_GATHER, rows, whole.split(counts), rows.dtype, rows.nbytes)
            self._run_plain(call, timeout_s, name)
            return whole

        count = torch.tensor([own._nnz()], device="cpu")
        counts = gather(count, [1] * self._ranks).tolist()
        indices = gather(own.indices().t().contiguous(), counts).t()
        values = gather(own.values().contiguous(), counts)
        total = torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=False)
        total = total.coalesce()
        write_back(tensor, total if call.op == OPS["SUM"] else total / self._ranks)


def address_of(tensor: Tensor) -> int:
    address = tensor.data_ptr()
    if not address and tensor.numel():
        raise ValueError("the tensor's storage has been freed")
    return address


def _repeats(tensor: Tensor) -> bool:
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() > 0 and any(size > 1 and stride == 0 for size, stride in dimensions)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _like(side: Side, tensors: list[Tensor]) -> Side:
    return tensors[0] if isinstance(side, Tensor) else tensors or None
