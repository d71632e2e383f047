"""The handle by which one parameter reaches its values in the C++ engine."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import nn

from shardline._params.base_handle import BaseHandle, Binding, find_by_key
from shardline._params.memoryless import MemorylessTensor
from shardline._params.region import Region
from shardline._params.tensors import data_of, is_distributed, local_of
from shardline._params.weight_aliases import Alias, can_be_written, store
from shardline._params.weight_writes import Block, PendingWrites
from shardline._runtime.runtime import Runtime
from shardline._util.bridge import PARAM_DTYPES, from_capsule, to_capsule

if TYPE_CHECKING:
    from shardline._params.distribution import Distribution


@dataclasses.dataclass(frozen=True)
class Entry:
    """A parameter that the engine is to take, and the dtype that it will have there."""

    name: str
    param: nn.Parameter
    dtype: torch.dtype
    tied: bool  # The model has it under several names.
    recurrent: bool  # It belongs to one of torch's recurrent layers.
    scripted: bool  # It belongs to a TorchScript module.
    # It can never train, and the engine only keeps its bytes: a code, or a dtype that it lacks.
    opaque: bool
    # Which of a larger tensor's elements it has, unless it is all there is.
    region: Region | None = None
    # An earlier part of the mesh has the same values, so these are neither in the norm nor saved.
    duplicate: bool = False
    # Unless all data ranks have the same values: for each, a number shared by those with its own.
    pieces: tuple[int, ...] | None = None
    # The job's numbers for the ranks of this one's tensor group that have the same values.
    copies: tuple[int, ...] = ()
    # Its name on the first pipeline stage that has it too, if that is an earlier one.
    tied_to: str | None = None

    @property
    def stored(self) -> tuple[torch.dtype, int]:
        """The dtype and the number of the elements that the engine sees."""
        if self.dtype in PARAM_DTYPES:
            return self.dtype, local_of(self.param).numel()
        return torch.float16, -(-local_of(self.param).nbytes // 2)


class Owner(Protocol):
    """The session that a parameter belongs to, as far as the layers below it need it."""

    def trains(self, handle: "ParamHandle") -> bool:
        """Whether the parameter is in the optimizer."""

    def take_in(self, handle: "ParamHandle") -> None:
        """Collective. Takes in a new tensor inside the parameter, or raises if it does not fit."""

    def find_swaps(self) -> None:
        """Gives parameters back the hooks that a `module.to(...)` has cost them."""

    def lent(self, handle: "ParamHandle") -> contextlib.AbstractContextManager[None]:
        """Goes around the engine's own reading of the weight."""

    def note_assigned_gradient(self, handle: "ParamHandle") -> None:
        """The user has assigned a tensor to the parameter's `.grad`."""

    def end_pass(self) -> None:
        """Collective. Ends the backward pass, unless it has ended."""

    def end_with_graph(self) -> None:
        """Within a backward pass of autograd: has the pass end when autograd is done."""

    def begin_with_graph(self) -> bool:
        """The same before any gradient has come. Returns False if none can."""


class Unit(Protocol):
    """The HeldUnit of a sharded weight, as far as the weight needs it."""

    holds: int
    autocast: bool
    awaits_loss: bool

    def hold_for_kernel(self) -> None: ...

    def add_cast(self, binding: Binding, values: torch.Tensor) -> None: ...

    def keep_casts_of(self, handle: "ParamHandle") -> None: ...


class Call(Protocol):
    """A call of a module that is under way."""

    # When it began: whether gradients were on, and the number of autograd's task or -1.
    records: bool
    task: int
    # The compiled code that it runs, if any.
    inner: Callable[..., Any] | None


class ParamHandle(BaseHandle):
    """A parameter's place in an engine. It may outlive its owner, to which it refers weakly."""

    def __init__(
        self, runtime: Runtime, index: int, entry: Entry, sharded: bool, pending: PendingWrites
    ) -> None:
        key = id(entry.param)
        connection, mesh = runtime.connection, runtime.mesh
        super().__init__(connection, mesh, index, entry.name, entry.dtype, runtime.device, key)
        self.runtime = runtime
        self.native = runtime.native
        # The user's object, which has the gradient and is in the optimizer.
        self.param: torch.Tensor = entry.param
        # What has the engine's weight, and its shape: the same, or the tensor inside a DTensor.
        self.local: torch.Tensor = local_of(entry.param)
        self.shape = self.local.shape
        self.region, self.duplicate = entry.region, entry.duplicate
        self.pieces, self.copies = entry.pieces, entry.copies
        self.distribution: Distribution | None = None
        if is_distributed(entry.param):
            from shardline._params import distribution  # A slow import.

            self.distribution = distribution.Distribution(entry.param, entry.dtype, entry.region)
        self.tied, self.tied_to = entry.tied, entry.tied_to
        self.opaque = entry.opaque
        self.sharded = sharded
        self.coded = runtime.options.quantized_weights and self.native.travels_as_codes(index)
        self.is_written_in_passes = False
        self.reads_alone = runtime.shares_memory
        self.owner: Callable[[], Owner | None] = lambda: None
        self.pending = pending
        # Those of a sharded weight. `Scopes` sets them.
        self.unit: Unit | None = None
        self.lend: Callable[[], Callable[[ParamHandle], None] | None] = lambda: None
        self.running: Sequence[Call] = ()
        # While a whole weight is parked, this gives it the engine's memory again.
        self.unpark: Callable[[], None] | None = None
        self._binding = Binding(self)
        self._open_writes: list[torch.Tensor] = []
        self._pulled = False  # The open write has taken in new values from the alias.

    @property
    def binding(self) -> Binding:
        return self._binding

    def _new_binding(self) -> Binding:
        self._binding = Binding(self)
        return self._binding

    @functools.cached_property
    def owner_ranks(self) -> tuple[int, ...]:
        """The data ranks whose shards make up one copy of the parameter. This one is among them."""
        return tuple(self.native.owner_ranks(self.index))

    def to_local(self, value: Any) -> Any:
        """What this rank's part has of a tensor that is like the parameter."""
        is_like = self.distribution is not None and torch.is_tensor(value)
        return self.distribution.to_local(value) if self.distribution and is_like else value

    def from_local(self, local: torch.Tensor) -> torch.Tensor:
        """The reverse, for a tensor of the handle's `shape`."""
        return self.distribution.from_local(local) if self.distribution else local

    def as_gradient(self, local: torch.Tensor) -> torch.Tensor:
        """The same for a tensor that is to be the parameter's `.grad`."""
        return self.distribution.as_gradient(local) if self.distribution else local

    @property
    def gradient(self) -> torch.Tensor | None:
        """What this rank's part has of the parameter's `.grad`."""
        return self.to_local(self.param.grad)  # type: ignore[no-any-return]

    @gradient.setter
    def gradient(self, local: torch.Tensor | None) -> None:
        self.param.grad = None if local is None else self.as_gradient(local)

    @property
    def version(self) -> int:
        """It grows with each write that torch counts."""
        return self.param._version + self.local._version

    def engine_memory(self) -> torch.Tensor:
        """For a weight that is not sharded. Only parking moves it. The parameter may leave it."""
        whole = self._fetch(self.native.acquire)
        self.release()
        return data_of(whole.view(self.shape))

    def acquire(self) -> torch.Tensor:
        return self._acquire(computing=False)

    def acquire_decoded(self) -> torch.Tensor:
        return self._acquire(computing=True)

    def _acquire(self, computing: bool) -> torch.Tensor:
        # A rank gathers even what it will not read, since another may no longer have the alias.
        whole = self._gather(computing)
        if self.sharded and self.index not in self.pending.aliases:
            return whole
        try:
            if not self.sharded:
                return data_of(self.local).contiguous().view(-1)
            if not self._open_writes:
                alias = self.pending.aliases[self.index]
                decoded = computing and self.coded and not alias.has_changed()
                return whole if decoded else alias.values()
            self._pull(whole)
            return whole
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        self.native.release(self.index)

    def begin_write(self) -> torch.Tensor:
        whole = self._fetch(self.native.begin_write)
        self._open_writes.append(whole)
        try:
            self._pull(whole)
            if self.unit is not None and len(self._open_writes) == 1:
                if self.unit.holds:
                    self.attach()
                self.unit.keep_casts_of(self)
        except BaseException:
            self.end_write(written=False)
            raise
        return whole

    def attach(self) -> None:
        held = self.unit is not None and self.unit.holds > 0
        if not (held or (self.contexts and self.sharded)):
            return self._binding.detach()
        whole = self.acquire_decoded()
        self.release()
        if whole.storage_offset():  # It is an alias's.
            whole = from_capsule(to_capsule(whole.view(torch.uint8)), self.dtype)
        direct = held and self.index not in self.pending.aliases
        return self._binding.attach(whole, direct, self.local)

    def is_autocast(self, dtype: torch.dtype) -> bool:
        """Whether a cast to `dtype` is autocast's, as far as that can be told."""
        unit = self.unit
        if unit is None or not (unit.holds and unit.autocast) or self.contexts:
            return False
        if self.index in self.pending.aliases:  # A write to that would change the cast unseen.
            return False
        return not self.opaque and self.dtype != dtype == torch.get_autocast_dtype(self.device.type)

    def is_for_loss(self, dtype: torch.dtype) -> bool:
        """Whether a cast may be that of a loss which reads the head, and needs no exact gather."""
        if not (self.coded and self.unit and self.unit.awaits_loss) or self.running:
            return False
        is_plain = not self.contexts and self.index not in self.pending.aliases
        return is_plain and dtype.is_floating_point and torch.is_grad_enabled()

    def make_whole(self) -> None:
        if lend := self.lend():
            lend(self)

    def _lay_open(self, whole: torch.Tensor, param: torch.Tensor) -> None:
        self.pending.in_blocks += 1
        if self.sharded:
            super()._lay_open(whole, self.local)

    def leave_block(self) -> None:
        self.pending.in_blocks -= 1
        super().leave_block()

    def _pull(self, whole: torch.Tensor) -> None:
        if alias := self.pending.aliases.get(self.index):
            self._pulled |= alias.pull(whole)

    def end_write(self, written: bool) -> None:
        whole = self._open_writes.pop()
        counts = self.sharded and not self._open_writes and (written or self._pulled)
        try:
            if written and (alias := self.pending.aliases.get(self.index)):
                alias.push(whole)
            if counts:
                self._pulled = False
                self.pending.counts[self.index] += 1
                self.pending.expire_blocks([self.index])
                if self.runtime.ranks > 1:
                    self.pending.note(self.index, whole)
        finally:
            self.native.end_write(self.index, counts)
            if self._binding.memory is not None and not self._open_writes:
                self.attach()

    def forget_writes(self) -> None:
        if not self.contexts:
            self.pending.digests.pop(self.index, None)

    def assign(self, value: torch.Tensor, binding: Binding | None) -> Binding:
        """Collective. Makes `value` the `.data` of a sharded weight, and returns its new binding.

        That is `binding` if `value` is the snapshot of that earlier one, whose views then follow
        the weight again.
        """
        if (value.dtype, value.device) != (self.dtype, self.device):
            raise RuntimeError(
                f"the `.data` of {self.label} cannot be a {value.dtype} tensor on {value.device}"
            )
        if binding is not None:
            binding.snapshot, self._binding = None, binding
        self.pending.aliases.pop(self.index, None)
        self.forget_writes()
        whole = self.begin_write()
        try:
            self.expect_write()
            store(whole.view(self.shape), value)
            alias = Alias(value, whole)
        finally:
            self.end_write(written=True)
        # In a block one rank may be alone, and could not go on gathering another weight.
        lasts = not self.contexts or not isinstance(value, MemorylessTensor)
        if lasts and can_be_written(value):
            self.pending.add_alias(self.index, alias)
        return self._binding

    def update_alias(self) -> None:
        """Collective, after the engine itself has changed the shards."""
        whole = self._gather(computing=False)
        try:
            if alias := self.pending.aliases.get(self.index):
                alias.push(whole)
        finally:
            self.release()

    def _snapshot(self) -> torch.Tensor:
        if (alias := self.pending.aliases.get(self.index)) is None:
            return self.copy()
        with self.held():
            return alias.values()

    def _on_lost_write(self) -> Callable[[], None]:
        return functools.partial(self.pending.lost.add, self.index)

    def _keep(self, block: Block) -> None:
        if self.sharded:
            self.pending.keep(self.index, block)
        else:
            self.pending.suspects.add(self.index)

    def kept(self, block: Block | None) -> torch.Tensor | None:
        whole, alias = super().kept(block), self.pending.aliases.get(self.index)
        return whole if whole is None or alias is None else alias.values()

    def share(self, root: int) -> None:
        if owner := self.owner():
            owner.take_in(self)
        if self.sharded:
            super().share(root)
            self.pending.digests.pop(self.index, None)
            self.pending.lost.discard(self.index)
        else:
            values = (data := data_of(self.local)).contiguous()
            self.broadcast(values, root, f"the new value of {self.label}")
            if values is not data:
                store(data, values)

    def broadcast(self, tensor: torch.Tensor, root: int, label: str) -> None:
        self.native.broadcast(to_capsule(tensor.view(-1).view(torch.uint8)), root, label)

    def commit_writes(self) -> None:
        self.native.commit_writes()

    def to_tensor(self, capsule: object) -> torch.Tensor:
        """The flat weight. The engine rounds an opaque one up to whole elements of its own."""
        if not self.opaque:
            return from_capsule(capsule, self.dtype)
        raw = from_capsule(capsule, torch.uint8)
        return raw[: self.shape.numel() * self.dtype.itemsize].view(self.dtype)

    def _gather(self, computing: bool) -> torch.Tensor:
        if self.coded:
            return self._fetch(self.native.acquire_for, computing)
        return self._fetch(self.native.acquire)

    def _fetch(self, call: Callable[..., object], *args: bool) -> torch.Tensor:
        if self._moved:
            raise RuntimeError(f"this view of {self.name!r} is from before its latest initialize")
        if self.unpark is not None:
            self.unpark()
        try:
            return self.to_tensor(call(self.index, *args))
        except RuntimeError as error:
            self.explain(error)
            raise

    def explain(self, error: RuntimeError) -> None:
        """Adds the remedies to the error of a gather."""
        if not self.reads_alone and not isinstance(error, torch.OutOfMemoryError):
            error.add_note(
                f"Every rank takes part in reading {self.name!r}. To read, evaluate or save on one "
                "rank, enter zero.GatheredParameters on all ranks first. If ranks take different "
                "ways through a module, mark it with utils.set_z3_leaf_modules before initialize."
            )


def find_handle(param_id: int) -> ParamHandle | None:
    """The parameter's handle in an engine."""
    handle = find_by_key(param_id)
    return handle if isinstance(handle, ParamHandle) else None


def increment_versions(handles: Iterable[ParamHandle]) -> None:
    """So that autograd refuses a graph from before the engine's write, as in plain PyTorch."""
    tensors = {id(tensor): tensor for h in handles for tensor in (h.param, h.local)}
    torch.autograd.graph.increment_version(list(tensors.values()))


def note_assigned_gradient(param: torch.Tensor) -> None:
    """Follows each assignment to the `.grad` of any parameter."""
    handle = find_handle(id(param))
    if handle is not None and param.grad is not None and (owner := handle.owner()) is not None:
        owner.note_assigned_gradient(handle)
