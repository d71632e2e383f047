"""DeepSpeed's `aio_handle`."""

import operator
import os
import weakref
from typing import Any

import torch

from shardline._aio import cuda, tensors
from shardline._aio.request import Request
from shardline._aio.state import HandleState, Target
from shardline._util.bridge import from_capsule

Path = str | bytes | os.PathLike[str]

_BACKENDS = ("auto", "uring", "threads")
SECTOR_BYTES = 512


def _whole(name: str, value: int, least: int, most: int = 2**31 - 1) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not least <= value <= most:
        raise ValueError(f"{name} must be {least} to {most}, not {value}")
    return value


def _is_async(given: bool | None, keywords: dict[str, Any]) -> bool:
    """DeepSpeed names the argument `async`, which Python can take only from a dict."""
    if given is None:
        given = keywords.pop("async", None)
    if keywords:
        raise TypeError(f"unexpected argument {next(iter(keywords))!r}")
    if given is None:
        raise TypeError("the argument 'async' is missing")
    return given


class aio_handle:
    """Reads and writes tensors at any offset of a file. Thread-safe, and usable after a fork.

    A failure raises OSError with the path, the offset and the cause. docs/aio.md has the rest.
    """

    _USE_GDS = False

    def __init__(
        self,
        block_size: int = 1024 * 1024,
        queue_depth: int = 128,
        single_submit: bool = False,
        overlap_events: bool = False,
        intra_op_parallelism: int = 1,
        *,
        backend: str = "auto",
        timeout_s: float = 600,
    ) -> None:
        if backend not in _BACKENDS:
            raise ValueError(f"backend must be one of {_BACKENDS}, not {backend!r}")
        if not timeout_s > 0:
            raise ValueError(f"timeout_s must be positive, not {timeout_s}")
        self._block_size = _whole("block_size", block_size, 1, 2**30)
        self._queue_depth = _whole("queue_depth", queue_depth, 1)
        self._single_submit = bool(single_submit)
        self._overlap_events = bool(overlap_events)
        self._parallelism = _whole("intra_op_parallelism", intra_op_parallelism, 1)
        self._options = (
            f"block_size: {self._block_size} queue_depth: {self._queue_depth} "
            f"single_submit: {self._single_submit} overlap_events: {self._overlap_events} "
            f"intra_op_parallelism: {self._parallelism} backend: {backend.upper()} "
            f"timeout_s: {float(timeout_s)}"
        )
        self._own_state = self._start()

    def _start(self) -> HandleState:
        state = HandleState(self._options, self._USE_GDS)
        weakref.finalize(self, state.close)
        return state

    @property
    def _state(self) -> HandleState:
        if self._own_state.pid != os.getpid():  # A forked child has none of its threads.
            self._own_state = self._start()
        return self._own_state

    def _submit(
        self, buffer: torch.Tensor, target: Target, offset: int, writes: bool, **options: bool
    ) -> Request:
        tensors.check(buffer, writes)
        offset = _whole("file_offset", offset, 0, 2**63 - 1 - buffer.numel() * buffer.itemsize)
        return self._state.submit(buffer, target, offset, writes=writes, **options)

    def get_block_size(self) -> int:
        return self._block_size

    def get_queue_depth(self) -> int:
        return self._queue_depth

    def get_single_submit(self) -> bool:
        return self._single_submit

    def get_overlap_events(self) -> bool:
        return self._overlap_events

    def get_intra_op_parallelism(self) -> int:
        return self._parallelism

    def get_alignment(self) -> int:
        """What DeepSpeed needs sizes to be a multiple of. Here any size will do."""
        return self._parallelism * SECTOR_BYTES

    def read(
        self, buffer: torch.Tensor, filename: Path, validate: bool, file_offset: int = 0
    ) -> int:
        """Waits for this read alone, and returns 0."""
        self._submit(buffer, os.fspath(filename), file_offset, False, validate=validate).wait()
        return 0

    def write(
        self, buffer: torch.Tensor, filename: Path, validate: bool, file_offset: int = 0
    ) -> int:
        """Waits for this write alone, and returns 0."""
        self._submit(buffer, os.fspath(filename), file_offset, True, validate=validate).wait()
        return 0

    def pread(
        self,
        buffer: torch.Tensor,
        filename: Path,
        validate: bool,
        async_: bool | None = None,
        file_offset: int = 0,
        **keywords: Any,
    ) -> int:
        """Starts a read. Returns 0 if it is asynchronous, and otherwise what `wait` does."""
        later = _is_async(async_, keywords)
        self._submit(buffer, os.fspath(filename), file_offset, False, validate=validate)
        return 0 if later else self.wait()

    def pwrite(
        self,
        buffer: torch.Tensor,
        filename: Path,
        validate: bool,
        async_: bool | None = None,
        file_offset: int = 0,
        **keywords: Any,
    ) -> int:
        """Starts a write. Returns 0 if it is asynchronous, and otherwise what `wait` does."""
        later = _is_async(async_, keywords)
        self._submit(buffer, os.fspath(filename), file_offset, True, validate=validate)
        return 0 if later else self.wait()

    def sync_pread(self, buffer: torch.Tensor, filename: Path, file_offset: int = 0) -> int:
        return self.pread(buffer, filename, False, False, file_offset)

    def sync_pwrite(self, buffer: torch.Tensor, filename: Path, file_offset: int = 0) -> int:
        return self.pwrite(buffer, filename, False, False, file_offset)

    def async_pread(self, buffer: torch.Tensor, filename: Path, file_offset: int = 0) -> int:
        return self.pread(buffer, filename, False, True, file_offset)

    def async_pwrite(
        self,
        buffer: torch.Tensor,
        filename: Target | None = None,
        file_offset: int = 0,
        *,
        fd: int | None = None,
    ) -> int:
        """Takes a path or an open descriptor, which the caller may close at once."""
        target = filename if fd is None else fd
        if target is None or (filename is not None and fd is not None):
            raise TypeError("async_pwrite takes either filename or fd")
        self._submit(buffer, target, file_offset, True)
        return 0

    def submit_read(self, buffer: torch.Tensor, filename: Target, file_offset: int = 0) -> Request:
        """Starts a read from a path or a descriptor, and returns its own future."""
        return self._submit(buffer, filename, file_offset, False)

    def submit_write(
        self, buffer: torch.Tensor, filename: Target, file_offset: int = 0, *, durable: bool = False
    ) -> Request:
        """Starts a write, and returns its own future.

        A `durable` write ends only when its bytes and the file's name would survive a power cut.
        """
        return self._submit(buffer, filename, file_offset, True, durable=durable)

    def wait(self) -> int:
        """Waits for the requests that nobody has waited for, and returns how many they were.

        If some fail, it raises the first error after all have ended.
        """
        return self._state.wait()

    # The second argument is spelled as in DeepSpeed.
    def new_cpu_locked_tensor(self, num_elem: int, example_tenosr: torch.Tensor) -> torch.Tensor:
        """A flat tensor of the example's dtype, which the disk and a GPU reach without a copy."""
        if not isinstance(example_tenosr, torch.Tensor):
            raise TypeError(f"the example must be a tensor, not {type(example_tenosr).__name__}")
        size = _whole("num_elem", num_elem, 0, 2**56) * example_tenosr.itemsize
        state = self._state
        memory = state.io.allocate(size, state.gpu(cuda.current_index()))
        tensor = from_capsule(memory, example_tenosr.dtype)
        setattr(tensor.untyped_storage(), tensors.LOCKED, True)
        state.tidy()
        return tensor

    def free_cpu_locked_tensor(self, tensor: torch.Tensor) -> bool:
        """Returns whether it was a locked tensor. The memory goes with its last view."""
        if not tensors.is_locked(tensor) or tensor.storage_offset() != 0:
            return False
        delattr(tensor.untyped_storage(), tensors.LOCKED)
        return True

    def is_pinned(self, buffer: torch.Tensor) -> bool:
        """Whether it is a view of any handle's locked tensor, or torch has pinned it."""
        return tensors.is_locked(buffer) or buffer.is_pinned()


class pin_handle:
    """Only an `aio_handle`'s methods for locked tensors, which all handles share."""

    def __init__(self) -> None:
        handle = aio_handle(queue_depth=1)
        self.new_cpu_locked_tensor = handle.new_cpu_locked_tensor
        self.free_cpu_locked_tensor = handle.free_cpu_locked_tensor
        self.is_pinned = handle.is_pinned
