"""The handle by which one parameter reaches its values in the C++ engine."""

import abc
import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol

import torch
from torch import nn

from shardline._job.connection import JobConnection
from shardline._params.memoryless import MemorylessTensor
from shardline._params.tensors import data_of
from shardline._params.weight_aliases import Alias, can_be_written, store
from shardline._params.weight_writes import Block, PendingWrites
from shardline._runtime.runtime import Runtime
from shardline._util import interrupts
from shardline._util.bridge import from_capsule, to_capsule

if TYPE_CHECKING:
    import numpy

# By key, which for an engine's handle is id(parameter). DeepSpeed's helpers take a bare parameter
# and compiled graphs a bare integer, so there has to be one index per process. It owns nothing.
_handles: "weakref.WeakValueDictionary[int, BaseHandle]" = weakref.WeakValueDictionary()


@dataclasses.dataclass
class Binding:
    """What a sharded parameter and its views stand for, until its `.data` is assigned.

    The views then keep the old values, as in plain PyTorch, in a flat snapshot.
    """

    handle: "BaseHandle"
    snapshot: torch.Tensor | None = None


class BaseHandle(abc.ABC):
    """A weight's place in an engine or, before `initialize`, in an init store."""

    # Whether one rank can read the weight without the others.
    reads_alone: bool

    def __init__(
        self,
        connection: JobConnection,
        index: int,
        name: str,
        dtype: torch.dtype,
        device: torch.device,
        key: int,
    ) -> None:
        self.connection = connection
        self.index = index
        self.name = name
        self.dtype = dtype
        self.device = device
        self.key = key
        # For each GatheredParameters around it, whether that has a `modifier_rank`; their memory,
        # if the weight is sharded; and the arrays that were handed out there.
        self.contexts: list[bool] = []
        self.block: Block | None = None
        self.arrays: list[numpy.ndarray] = []
        self._moved = False

    def register(self) -> None:
        if previous := _handles.get(self.key):
            previous._moved = True
        _handles[self.key] = self

    def unregister(self) -> None:
        if _handles.get(self.key) is self:
            del _handles[self.key]

    @property
    def label(self) -> str:
        """What collectives call it. The same on all ranks."""
        return repr(self.name)

    @property
    @abc.abstractmethod
    def binding(self) -> Binding: ...

    @abc.abstractmethod
    def _new_binding(self) -> Binding: ...

    @abc.abstractmethod
    def acquire(self) -> torch.Tensor:
        """The whole weight, flat and for reading only, until `release`."""

    @abc.abstractmethod
    def release(self) -> None: ...

    @abc.abstractmethod
    def begin_write(self) -> torch.Tensor:
        """The whole weight, flat and writable, until `end_write`."""

    @abc.abstractmethod
    def end_write(self, written: bool) -> None: ...

    @abc.abstractmethod
    def broadcast(self, tensor: torch.Tensor, root: int, label: str) -> None:
        """Collective. Replaces any contiguous tensor on the handle's device by the root's."""

    @abc.abstractmethod
    def commit_writes(self) -> None:
        """Collective. Frees the copies that writes left, for all handles on its connection."""

    def forget_writes(self) -> None:  # noqa: B027 - an init store takes rank 0's values.
        """All of the weight is about to be replaced, so earlier differences no longer matter."""

    def overwrite(self, fill: Callable[[torch.Tensor], object]) -> bool:
        """If it saves a gather, has `fill` write all of a flat tensor that becomes the weight."""
        return False

    def enter_block(self, has_modifier: bool) -> None:
        """Collective. The start of a GatheredParameters."""
        whole = self.begin_write()
        self.block = self.block or Block(whole, self._on_lost_write())
        self.contexts.append(has_modifier)

    def leave_block(self) -> None:
        block = self.block
        assert block is not None
        self.contexts.pop()
        if self.contexts:
            return self.end_write(written=False)
        while self.arrays:
            self.arrays.pop().flags.writeable = False  # It is a snapshot from here on.
        self.block = None
        self.end_write(written=block.has_changed() or block.written)
        return self._keep(block)

    def expect_write(self) -> None:
        """Comes before a possible write. In a block, only one that changes a value counts."""
        if self.block is None:
            return
        if any(self.contexts):
            self.block.written = True
        else:
            self.block.watch()

    def _on_lost_write(self) -> Callable[[], None]:
        return lambda: None

    def _keep(self, block: Block) -> None:
        block.expire()

    def kept(self, block: Block | None) -> torch.Tensor | None:
        """The whole weight, flat, if a block that has ended still has its values."""
        return None if block is None or self.contexts else block.whole

    def share(self, root: int) -> None:
        """Collective, in a block. The root's values replace everyone's."""
        whole = self.begin_write()
        try:
            self.expect_write()
            self.broadcast(whole, root, f"the new value of {self.label}")
        finally:
            self.end_write(written=True)

    @contextlib.contextmanager
    def held(self) -> Iterator[torch.Tensor]:
        """`acquire` and `release` around a block."""
        with interrupts.atomic:
            whole = self.acquire()
            try:
                yield whole
            finally:
                self.release()

    @interrupts.atomic
    def copy(self) -> torch.Tensor:
        """The whole weight, flat and the caller's own."""
        whole = self.acquire()
        try:  # Compiled graphs call this at every step, and `held` would cost them time.
            return whole.clone()
        finally:
            self.release()

    def rebind(self) -> Binding:
        """Leaves all existing views with the present values."""
        self.binding.snapshot = self._snapshot()
        return self._new_binding()

    def _snapshot(self) -> torch.Tensor:
        return self.copy()


@dataclasses.dataclass(frozen=True)
class Entry:
    """A parameter that the engine is to take, and the dtype that it will have there."""

    name: str
    param: nn.Parameter
    dtype: torch.dtype
    tied: bool  # The model has it under several names.
    recurrent: bool  # It belongs to one of torch's recurrent layers.
    scripted: bool  # It belongs to a TorchScript module.


class Owner(Protocol):
    """The session that a parameter belongs to, as far as the layers below it need it."""

    def trains(self, handle: "ParamHandle") -> bool:
        """Whether the parameter is in the optimizer."""

    def take_in(self, handle: "ParamHandle") -> None:
        """Collective. Takes in a new tensor inside the parameter, or raises if it does not fit."""

    def lent(self, handle: "ParamHandle") -> contextlib.AbstractContextManager[None]:
        """Goes around the engine's own reading of the weight."""

    def note_assigned_gradient(self, handle: "ParamHandle") -> None:
        """The user has assigned a tensor to the parameter's `.grad`."""

    def end_pass(self) -> None:
        """Collective. Ends the backward pass, unless it has ended."""

    def end_with_graph(self) -> None:
        """Within a backward pass of autograd: has the pass end when autograd is done."""


class ParamHandle(BaseHandle):
    """A parameter's place in an engine. It may outlive its owner, to which it refers weakly."""

    def __init__(
        self, runtime: Runtime, index: int, entry: Entry, sharded: bool, pending: PendingWrites
    ) -> None:
        key = id(entry.param)
        super().__init__(runtime.connection, index, entry.name, entry.dtype, runtime.device, key)
        self.runtime = runtime
        self.native = runtime.native
        self.param: torch.Tensor = entry.param
        self.shape = entry.param.shape
        self.tied = entry.tied
        self.sharded = sharded
        self.reads_alone = runtime.shares_memory
        self.owner: Callable[[], Owner | None] = lambda: None
        self.pending = pending
        self._binding = Binding(self)
        self._open_writes: list[torch.Tensor] = []
        self._pulled = False  # The open write has taken in new values from the alias.

    @property
    def binding(self) -> Binding:
        return self._binding

    def _new_binding(self) -> Binding:
        self._binding = Binding(self)
        return self._binding

    def engine_memory(self) -> torch.Tensor:
        """For a weight that is not sharded. It never moves, but the parameter may leave it."""
        whole = self._fetch(self.native.acquire)
        self.release()
        return data_of(whole.view(self.shape))

    def acquire(self) -> torch.Tensor:
        # A rank gathers even what it will not read, since another may no longer have the alias.
        whole = self._fetch(self.native.acquire)
        if self.sharded and self.index not in self.pending.aliases:
            return whole
        try:
            if not self.sharded:
                return data_of(self.param).contiguous().view(-1)
            if not self._open_writes:
                return self.pending.aliases[self.index].values()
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
        except BaseException:
            self.end_write(written=False)
            raise
        return whole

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
                self.pending.expire_blocks([self.index])
                if self.runtime.ranks > 1:
                    self.pending.note(self.index, whole)
        finally:
            self.native.end_write(self.index, counts)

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
        whole = self._fetch(self.native.acquire)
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
            values = (data := data_of(self.param)).contiguous()
            self.broadcast(values, root, f"the new value of {self.label}")
            if values is not data:
                store(data, values)

    def broadcast(self, tensor: torch.Tensor, root: int, label: str) -> None:
        self.native.broadcast(to_capsule(tensor), root, label)

    def commit_writes(self) -> None:
        self.native.commit_writes()

    def _fetch(self, call: Callable[[int], object]) -> torch.Tensor:
        if self._moved:
            raise RuntimeError(f"this view of {self.name!r} is from before its latest initialize")
        try:
            return from_capsule(call(self.index), self.dtype)
        except RuntimeError as error:
            if not self.reads_alone and not isinstance(error, torch.OutOfMemoryError):
                error.add_note(
                    f"Every rank takes part in reading {self.name!r}. To read or save on one rank, "
                    "enter zero.GatheredParameters on all ranks first."
                )
            raise


def find_by_key(key: int) -> BaseHandle | None:
    return _handles.get(key)


def find_handle(param_id: int) -> ParamHandle | None:
    """The parameter's handle in an engine."""
    handle = _handles.get(param_id)
    return handle if isinstance(handle, ParamHandle) else None


def note_assigned_gradient(param: torch.Tensor) -> None:
    """Follows each assignment to the `.grad` of any parameter."""
    handle = find_handle(id(param))
    if handle is not None and param.grad is not None and (owner := handle.owner()) is not None:
        owner.note_assigned_gradient(handle)
