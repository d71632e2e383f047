"""Where the weights of `zero.Init` live until `initialize`.

The C++ init store holds the shards. Here the weights that were used last stay *open*, whole on
every rank, so that a run of small writes costs one gather and one store. What is open must be the
same on all ranks, so it never depends on one rank's garbage collector.
"""

import collections
import contextlib
import ctypes
import functools
import mmap
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardline import _native
from shardline._job.connection import LANES, JobConnection
from shardline._job.mesh import Mesh
from shardline._job.rendezvous import Rendezvous
from shardline._params.base_handle import BaseHandle
from shardline._util.bridge import from_capsule, text_proto, to_capsule
from shardline._util.freed_memory import Trimmer

# Opening a weight closes those of up to this many times its size. So a bias leaves its layer's
# weight open, and all that is open is little more than the largest.
_CLOSES_UP_TO = 8
_MADV_PAGEOUT = 21


class InitHandle(BaseHandle):
    """Like a storage, it knows no parameter, and frees its shard when its last tensor goes."""

    reads_alone = False

    def __init__(self, init_store: "InitStore", index: int, name: str, flat: torch.Tensor) -> None:
        super().__init__(
            init_store.connection,
            init_store.mesh,
            index,
            name,
            flat.dtype,
            flat.device,
            key=id(self),
        )
        self.init_store = init_store
        self.numel = flat.numel()
        self.nbytes = flat.nbytes
        self.first_name = name  # `name` grows into a path, which may differ between ranks.
        self.recurrent = False
        # The rest describes it while it is open.
        self.whole: torch.Tensor | None = flat
        self.holds = 0
        self.written = True
        self.borrowed = True  # `whole` is the user's memory, of which there may be other tensors.
        self.register()
        dropping: Any = weakref.finalize(self, _drop, init_store.native.drop, index, os.getpid())
        dropping.atexit = False

    @property
    def label(self) -> str:
        return f"{self.first_name!r} ({self.numel} {str(self.dtype).removeprefix('torch.')})"

    def take_after(self, other: "InitHandle") -> None:
        self.name, self.first_name, self.recurrent = other.name, other.first_name, other.recurrent

    def acquire(self) -> torch.Tensor:
        if self.written and not self.holds and not self.init_store.building:
            self.init_store.close_all()  # So that every rank reads rank 0's values.
        return self.begin_write()

    def release(self) -> None:
        self.holds -= 1

    def begin_write(self) -> torch.Tensor:
        if self.whole is None:
            self.init_store.make_room(self.name, self.nbytes)
            self.whole = self._gather()
            self.init_store.open[self.index] = self
        self.holds += 1
        return self.whole

    def end_write(self, written: bool) -> None:
        self.holds -= 1
        self.written |= written

    def copy(self) -> torch.Tensor:
        if self.whole is not None and not self.holds:
            self.init_store.close_all()
        return self._gather() if self.whole is None else self.whole.clone()

    def overwrite(self, fill: Callable[[torch.Tensor], object]) -> bool:
        if self.whole is not None:
            return False
        self.init_store.make_room(self.name, self.nbytes)
        with torch.inference_mode(False):
            whole = torch.empty(self.numel, dtype=self.dtype, device=self.device)
        fill(whole)
        self.whole, self.written = whole, True
        self.init_store.open[self.index] = self
        return True

    def broadcast(self, tensor: torch.Tensor, root: int, label: str) -> None:
        on_host = tensor.cpu()
        self.init_store.native.broadcast(to_capsule(on_host), root, label)
        if on_host is not tensor:
            tensor.copy_(on_host)

    def commit_writes(self) -> None:
        self.init_store.close_all()

    def _gather(self) -> torch.Tensor:
        with _explained(self.name), torch.inference_mode(False):
            return from_capsule(self.init_store.native.read(self.index), self.dtype).to(self.device)


class InitStore:
    """Its handles keep it alive. Numbers of handles agree between the ranks."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        timeout_s: float,
        gloo_only: bool,
        directory: str | None,
        io_options: dict[str, Any],
    ) -> None:
        """Collective. With a `directory`, the shards go to a swap file there."""
        host_map = rendezvous.map_hosts(timeout_s, gloo_only=gloo_only)
        self._name = host_map.name
        self.mesh = Mesh.flat(rendezvous.job_ranks, rendezvous.rank)
        self.connection = JobConnection(rendezvous, host_map, LANES[:1], timeout_s)
        try:
            self.native = _native.InitStore(
                self.connection.native, directory, text_proto(io_options)
            )
        except BaseException:
            self.connection.close()
            raise
        self.connection.health.engine_call = self.native.call_of
        self.open: dict[int, InitHandle] = {}
        # Inside a block of `zero.Init`, this takes the plain copy of a parameter, with the memo.
        self.building: Callable[[torch.Tensor, InitHandle, dict[int, Any]], None] | None = None
        self._count = 0
        self._trimmer = Trimmer()
        weakref.finalize(self, _close, self.connection)

    def state(self) -> list[Any] | None:
        """Ranks that have the same can go on using it together. None after a failure."""
        if self.connection.native.failed() or self.connection.has_failed_call():
            return None
        return [self._name, self._count, sorted(self.open)]

    def reserve(self) -> int:
        self._count += 1
        return self._count - 1

    def add(self, name: str, flat: torch.Tensor, index: int | None = None) -> InitHandle:
        """Collective. The handle is open on the memory of `flat`."""
        if twin := self._open_on(name, flat):
            return twin
        index = self.reserve() if index is None else index
        self.make_room(name, flat.nbytes)
        self.open[index] = InitHandle(self, index, name, flat)
        return self.open[index]

    def make_room(self, name: str, nbytes: int) -> None:
        """Collective. Ranks may come here for the same weights in different orders."""
        self._close(name, [h for h in self._idle() if h.nbytes <= _CLOSES_UP_TO * nbytes])

    def close_all(self) -> None:
        """Collective, unless every open weight is in use."""
        if handles := self._idle():
            self._close(handles[0].name, handles)

    def on_all_ranks(self, indices: list[int], label: str) -> list[int]:
        """Collective. The handles that every rank names, in order."""
        common = functools.reduce(operator.and_, (m for (m,) in self._exchange(label, indices)))
        return sorted(index for index in indices if common >> index & 1)

    def _idle(self) -> list[InitHandle]:
        return [handle for handle in self.open.values() if not handle.holds]

    def _close(self, name: str, handles: list[InitHandle]) -> None:
        if self.building:  # A write through the user's tensor must still reach the weight.
            aliased = self._aliased()
            handles = [handle for handle in handles if handle not in aliased]
        offered = [handle.index for handle in handles]
        with _explained(name):
            masks = self._exchange(
                f"the closing of weights, of which zero.Init has made {self._count}",
                offered,
                [handle.index for handle in handles if handle.written],
            )
        common, written = functools.reduce(operator.and_, (m for m, _ in masks)), masks[0][1]
        handles.clear()  # Or it would keep dropped weights.
        for index in sorted(index for index in offered if common >> index & 1):
            handle = self.open[index]
            if written >> index & 1:
                self._store(handle)
            handle.whole, handle.written, handle.borrowed = None, False, False
            del self.open[index]
            self._trimmer.note(handle.nbytes)

    def _store(self, handle: InitHandle) -> None:
        assert handle.whole is not None
        first = self.connection.rendezvous.rank == 0
        unread = handle.whole.is_cuda and not first
        whole = torch.empty_like(handle.whole, device="cpu") if unread else handle.whole.cpu()
        with _explained(handle.name):
            self.native.write(handle.index, handle.label, to_capsule(whole))
        if handle.borrowed and not whole.untyped_storage().resizable():
            _page_out(whole)

    def _exchange(self, label: str, *sets: list[int]) -> list[list[int]]:
        """Each rank's sets of handles, as masks."""
        width = self._count // 8 + 1
        own = b"".join(sum(1 << i for i in indices).to_bytes(width) for indices in sets)
        joined = self.native.exchange(own, label)
        masks = [int.from_bytes(joined[at : at + width]) for at in range(0, len(joined), width)]
        return [masks[at : at + len(sets)] for at in range(0, len(masks), len(sets))]

    def _borrowed(self) -> list[tuple[InitHandle, torch.Tensor]]:
        return [(h, h.whole) for h in self.open.values() if h.borrowed and h.whole is not None]

    def _aliased(self) -> set[InitHandle]:
        storages = {handle: whole.untyped_storage() for handle, whole in self._borrowed()}
        ours = collections.Counter(storage._cdata for storage in storages.values())
        return {
            handle
            for handle, storage in storages.items()  # Python's object for it counts too.
            if torch._C._storage_Use_Count(storage._cdata) > ours[storage._cdata] + 1
        }

    def _open_on(self, name: str, flat: torch.Tensor) -> InitHandle | None:
        start, end = flat.data_ptr(), flat.data_ptr() + flat.nbytes
        for handle, whole in self._borrowed():
            if whole.data_ptr() < end and start < whole.data_ptr() + handle.nbytes:
                if (whole.data_ptr(), whole.shape, whole.dtype) == (start, flat.shape, flat.dtype):
                    return handle
                raise shared_memory_error(handle.name, name)
        return None


def shared_memory_error(name: str, other: str) -> ValueError:
    return ValueError(
        f"parameters {name!r} and {other!r} share memory; "
        "tie them by using one Parameter in both places"
    )


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        error.add_note(
            f"This rank was using {name!r}. Until initialize, all ranks must build, read and write "
            "a model from zero.Init alike. To use it on one rank, enter zero.GatheredParameters on "
            "all ranks first."
        )
        raise


def _page_out(tensor: torch.Tensor) -> None:
    """A hint, for a tensor in a mapped file, whose pages would stay until all of it is unmapped."""
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_PAGEOUT)


def _drop(drop: Callable[[int], None], index: int, pid: int) -> None:
    if os.getpid() == pid:  # A forked child shares the swap file.
        drop(index)


def _close(connection: JobConnection) -> None:
    # The garbage collector may run on one of the very threads that closing waits for.
    if threading.current_thread() is threading.main_thread():
        connection.close()
    else:
        threading.Thread(target=connection.close, daemon=False).start()
