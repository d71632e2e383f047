"""One process's side of a handle: its native objects and its requests."""

import dataclasses
import functools
import os
import threading

import torch

from shardline import _native
from shardline._aio import cuda, tensors
from shardline._aio.request import Request
from shardline._util.logging import logger
from shardline._util.paths import expand

Target = str | bytes | os.PathLike[str] | int

# Each request in flight has its file open twice, and 1,024 descriptors is a common limit.
_MOST_IN_FLIGHT = 128


@functools.cache
def _say(notice: str) -> None:
    """Once in a process, however many handles it has."""
    logger.warning("%s", notice)


def _addresses(tensor: torch.Tensor) -> range:
    """All of them, for a tensor that does not show its memory."""
    try:
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
    except (RuntimeError, NotImplementedError):
        start = 0
    return range(start, start + storage.nbytes()) if start else range(2**64)


@dataclasses.dataclass(frozen=True)
class _Shape:
    """What the order of two requests depends on, beyond what one native queue sees."""

    writes: bool
    staged: bool
    validates: bool
    gpu: _native.GpuIo | None
    file: tuple[int, int]
    # The addresses of the tensor's storage.
    memory: range

    def follows(self, earlier: "_Shape") -> bool:
        rereads = self.writes and not earlier.writes
        shares = self.memory.start in earlier.memory or earlier.memory.start in self.memory
        return (
            earlier.validates
            or ((rereads or (shares and not self.writes)) and (self.staged or earlier.staged))
            or (self.file == earlier.file and self.gpu is not earlier.gpu)
        )


class HandleState:
    def __init__(self, options: str, use_gds: bool) -> None:
        self.pid = os.getpid()
        self.io = _native.Io(options)
        self._cufile = cuda.CUFILE if use_gds else None
        self._gpus: dict[int, _native.GpuIo | None] = {}
        self._lock = threading.RLock()
        self._in_flight: dict[Request, _Shape] = {}
        self._unreported: list[Request] = []
        self.tidy()

    def gpu(self, index: int | None) -> _native.GpuIo | None:
        """None also for a GPU that the native code cannot use."""
        if index is None:
            return None
        with self._lock:
            if index not in self._gpus:
                if problem := _native.check_gpu(cuda.DRIVER, index):
                    _say(f"{problem}, so its tensors go through torch's copies")
                    self._gpus[index] = None
                else:
                    self._gpus[index] = _native.GpuIo(self.io, cuda.DRIVER, index, self._cufile)
            return self._gpus[index]

    def submit(
        self,
        tensor: torch.Tensor,
        target: Target,
        offset: int,
        *,
        writes: bool,
        validate: bool = False,
        durable: bool = False,
    ) -> Request:
        index = cuda.index_of(tensor)
        gpu = self.gpu(index)
        reachable = gpu is not None or tensors.is_host(tensor)
        staged = not (reachable and tensors.is_plain(tensor))
        if isinstance(target, int):
            path, file = b"", self.io.reopen(target, writes)
        else:
            path = os.fsencode(expand(target))
            file = self.io.open(path, writes)
            path = os.path.join(os.getcwdb(), path) if validate else path
        shape = _Shape(writes, staged, validate, gpu, file.identity(), _addresses(tensor))
        self._make_way(shape)

        if staged:
            place = tensor.device if reachable else torch.device("cpu")
            memory = torch.empty(tensor.shape, dtype=tensor.dtype, device=place)
            if writes:
                with torch.no_grad():
                    memory.copy_(tensor)
        else:
            memory = tensor.detach()  # It keeps the storage alive.
            if not writes:
                torch.autograd.graph.increment_version(tensor)

        if gpu is None or index is None:
            events = [self.io.move(writes, file, offset, memory)]
            events += [self.io.sync(file)] if durable else []
        else:
            stream = cuda.current_stream(index)
            events = [gpu.move(writes, file, offset, memory, stream)]
            events += [gpu.sync(file, stream)] if durable else []

        def finish() -> None:
            if validate:
                tensors.compare(memory, path, offset)
            if staged and not writes:
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(memory)

        request = Request(events, finish if validate or staged else None, self.tidy)
        with self._lock:
            self._in_flight[request] = shape
            if len(self._unreported) % _MOST_IN_FLIGHT == 0:
                self._unreported = [r for r in self._unreported if not r._reported]
            self._unreported.append(request)
        return request

    def _make_way(self, shape: _Shape) -> None:
        with self._lock:
            self._in_flight = {r: s for r, s in self._in_flight.items() if not r._settled}
            earlier = list(self._in_flight.items())
        for place, (request, other) in enumerate(earlier):
            if shape.follows(other) or place <= len(earlier) - _MOST_IN_FLIGHT:
                request._settle()

    def settle(self) -> list[Request]:
        """Ends and returns the requests so far, but for some that were waited for."""
        with self._lock:
            requests = list(self._unreported)
        for request in requests:
            request._settle()
        return requests

    def wait(self) -> int:
        """Ends the requests so far, and raises the first error that nobody has seen."""
        requests = self.settle()
        with self._lock:
            requests = [request for request in requests if not request._reported]
            for request in requests:
                request._reported = True
            self._unreported = [r for r in self._unreported if not r._reported]
        errors = [request._error for request in requests if request._error is not None]
        if len(errors) > 1:
            errors[0].add_note(f"{len(errors) - 1} more failed, the last with: {errors[-1]}")
        if errors:
            raise errors[0]
        return len(requests)

    def tidy(self) -> None:
        """Drops the tensors of requests that have ended, and logs the fallbacks."""
        for native in (self.io, *self._gpus.values()):
            if native is not None:
                native.collect()
                for notice in native.take_notices():
                    _say(notice)

    def close(self) -> None:
        """For a handle that goes, or is there at exit."""
        if os.getpid() != self.pid:
            return
        for request in self.settle():
            if request._error is not None and not request._reported:
                logger.error("a request that nobody waited for has failed: %s", request._error)
