"""The handle by which one parameter reaches its values in the C++ engine."""

import abc
import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol

import torch
from torch import nn

from shardline._job.connection import JobConnection
from shardline._runtime.runtime import Runtime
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
        # For each GatheredParameters around it, whether that will keep writes made behind
        # torch's back; and the arrays that were handed out there.
        self.contexts: list[bool] = []
        self.arrays: list[numpy.ndarray] = []
        self._moved = False

    def register(self) -> None:
        if previous := _handles.get(self.key):
            previous._moved = True
        _handles[self.key] = self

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

    def overwrite(self, fill: Callable[[torch.Tensor], object]) -> bool:
        """If it saves a gather, has `fill` write all of a flat tensor that becomes the weight."""
        return False

    @contextlib.contextmanager
    def held(self) -> Iterator[torch.Tensor]:
        """`acquire` and `release` around a block."""
        whole = self.acquire()
        try:
            yield whole
        finally:
            self.release()

    def copy(self) -> torch.Tensor:
        """The whole weight, flat and the caller's own."""
        whole = self.acquire()
        try:  # Compiled graphs call this at every step, and `held` would cost them time.
            return whole.clone()
        finally:
            self.release()

    def rebind(self) -> Binding:
        """Leaves all existing views with the present values."""
        self.binding.snapshot = self.copy()
        return self._new_binding()


@dataclasses.dataclass(frozen=True)
class Entry:
    """A parameter that the engine is to take, and the dtype that it will have there."""

    name: str
    param: nn.Parameter
    dtype: torch.dtype
    tied: bool  # The model has it under several names.
    recurrent: bool  # It belongs to one of torch's recurrent layers.


class Owner(Protocol):
    """The session that a parameter belongs to, as far as the layers below it need it."""

    def trains(self, handle: "ParamHandle") -> bool:
        """Whether the parameter is in the optimizer."""

    def check(self, handle: "ParamHandle") -> None:
        """Takes in a new `.data` of the parameter, or raises if that does not fit."""

    def suspect(self, handle: "ParamHandle") -> None:
        """Notes that the ranks may have written different values to it."""

    def end_pass(self) -> None:
        """Collective. Ends the backward pass, unless it has ended."""

    def end_with_graph(self) -> None:
        """Within a backward pass of autograd: has the pass end when autograd is done."""


class ParamHandle(BaseHandle):
    """A parameter's place in an engine. It may outlive its owner, to which it refers weakly."""

    def __init__(self, runtime: Runtime, index: int, entry: Entry, sharded: bool) -> None:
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
        self._binding = Binding(self)

    @property
    def binding(self) -> Binding:
        return self._binding

    def _new_binding(self) -> Binding:
        self._binding = Binding(self)
        return self._binding

    def acquire(self) -> torch.Tensor:
        return self._fetch(self.native.acquire)

    def release(self) -> None:
        self.native.release(self.index)

    def begin_write(self) -> torch.Tensor:
        return self._fetch(self.native.begin_write)

    def end_write(self, written: bool) -> None:
        self.native.end_write(self.index, written)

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
