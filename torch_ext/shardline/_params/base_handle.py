"""What a sharded tensor needs of the place where its values are."""

import abc
import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch

from shardline._job.connection import JobConnection
from shardline._job.mesh import Mesh
from shardline._params.attachment import Attachment
from shardline._params.weight_writes import Block
from shardline._util import interrupts

if TYPE_CHECKING:
    import numpy

# By key, which for an engine's handle is id(parameter). DeepSpeed's helpers take a bare parameter
# and compiled graphs a bare integer, so there has to be one index per process. It owns nothing.
_handles: "weakref.WeakValueDictionary[int, BaseHandle]" = weakref.WeakValueDictionary()


class Binding(Attachment):
    """What a sharded parameter and its views stand for, until the parameter's `.data` is assigned.

    The views then keep the old values, as in plain PyTorch, in a flat `snapshot`.
    """

    def __init__(self, handle: "BaseHandle") -> None:
        super().__init__()
        self.handle = handle
        self.snapshot: torch.Tensor | None = None


class BaseHandle(abc.ABC):
    """A weight's place in an engine or, before `initialize`, in an init store."""

    # Whether one rank can read the weight without the others.
    reads_alone: bool
    # Whether it travels as codes, so that the passes compute with values that are not exact.
    coded = False

    def __init__(
        self,
        connection: JobConnection,
        mesh: Mesh,
        index: int,
        name: str,
        dtype: torch.dtype,
        device: torch.device,
        key: int,
    ) -> None:
        self.connection = connection
        self.mesh = mesh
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
        # Weak, so that a handle which only its tensors keep ends with the last of them.
        self._weak_binding: Callable[[], Binding | None] = lambda: None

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
    def binding(self) -> Binding:
        return self._weak_binding() or self._new_binding()

    def _new_binding(self) -> Binding:
        binding = Binding(self)
        self._weak_binding = weakref.ref(binding)
        return binding

    @abc.abstractmethod
    def acquire(self) -> torch.Tensor:
        """The whole weight, flat and for reading only, until `release`. Its values are exact."""

    def acquire_decoded(self) -> torch.Tensor:
        """The same with the values that the passes compute with."""
        return self.acquire()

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

    def attach(self) -> None:
        """Gives the weight's tensors the memory that it has now, or takes it away."""
        if self.block is not None and self.block.whole is not None:
            self.binding.attach(self.block.whole, False, None)
        else:
            self.binding.detach()

    def make_whole(self) -> None:  # noqa: B027 - only an engine's ranks serve each other.
        """Enters a block for code that needs the memory, where one rank may do that alone."""

    def enter_block(self, has_modifier: bool, param: torch.Tensor) -> None:
        """Collective. The start of a GatheredParameters."""
        whole = self.begin_write()
        self.block = self.block or Block(whole, self._on_lost_write())
        self.contexts.append(has_modifier)
        self._lay_open(whole, param)

    def _lay_open(self, whole: torch.Tensor, param: torch.Tensor) -> None:
        assert self.block is not None
        if not any(self.contexts):
            self.block.watch()  # A kernel may write it with no word.
        self.binding.attach(whole, False, param)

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
        self.attach()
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
    def held(self, decoded: bool = False) -> Iterator[torch.Tensor]:
        """`acquire` and `release` around a block."""
        with interrupts.atomic:
            whole = self.acquire_decoded() if decoded else self.acquire()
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
        self.binding.detach()
        return self._new_binding()

    def _snapshot(self) -> torch.Tensor:
        return self.copy()


def registered() -> list[BaseHandle]:
    return list(_handles.values())


def find_by_key(key: int) -> BaseHandle | None:
    return _handles.get(key)
