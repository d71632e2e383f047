"""This rank's connection, through torchft, to the same rank of the other replicas."""

import contextlib
import gc
import weakref
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from shardline._checkpoint.all_ranks import AllRanks
from shardline._job.interface import address_for_peers_of
from shardline._replicas.checks import import_torchft
from shardline._runtime.runtime import Runtime

_CHUNK_BYTES = 1 << 26
_LABEL = "the quorum of the replicas"

_users: "weakref.WeakValueDictionary[str, Quorum]" = weakref.WeakValueDictionary()  # By lighthouse.


class _NoTransport:
    """In place of torchft's HTTP server for state, which would serve it from another thread."""

    def metadata(self) -> str:
        return ""

    def disallow_checkpoint(self) -> None:
        """It serves none."""

    def shutdown(self, wait: bool = True) -> None:
        """It holds nothing."""


class Quorum:
    """A round is `begin`, any number of transfers, and `commit`.

    No transfer raises for a lost replica. After the first that fails the rest do nothing, what
    they were to fill is garbage, and `commit` returns False on all ranks of this replica.
    """

    def __init__(self, runtime: Runtime) -> None:
        """Collective. From now on the lighthouse waits for this replica, while it lives."""
        options = runtime.options
        assert options.torchft is not None
        self._settings, self._options, self._device = options.torchft, options, runtime.device
        self._ranks = ranks = AllRanks(runtime, _LABEL)
        timeout = timedelta(seconds=self._settings.timeout_s)
        torchft = import_torchft(options)
        with ranks.together():
            _claim(self._settings.lighthouse, self)
        host = address_for_peers_of(urlsplit(self._settings.lighthouse).hostname or "")
        # torchrun's store would still have the address of the manager from before a restart.
        with ranks.together():
            store = None
            if ranks.is_first:
                store = dist.TCPStore(
                    host, 0, is_master=True, timeout=timeout, wait_for_workers=False
                )
        store_host, port = ranks.distinct((host, store.port if store else 0), among=[0])[0]
        self._group = _make_group(torchft, self._device, timeout)

        def start() -> Any:
            try:
                return torchft.Manager(
                    self._group,
                    load_state_dict=None,
                    state_dict=None,
                    min_replica_size=1,
                    use_async_quorum=False,
                    timeout=timeout,
                    quorum_timeout=timedelta(seconds=options.timeout_s),
                    connect_timeout=timeout,
                    rank=ranks.rank,
                    world_size=ranks.mesh.size,
                    store_addr=store_host,
                    store_port=port,
                    lighthouse_addr=self._settings.lighthouse,
                    replica_id=f"shardline_{self._settings.replica}",
                    hostname=f"[{host}]" if ":" in host else host,
                    checkpoint_transport=_NoTransport(),
                    init_sync=False,
                )
            except (RuntimeError, OSError) as error:
                raise RuntimeError(
                    f"replica {self._settings.replica} cannot reach torchft's lighthouse at "
                    f"{self._settings.lighthouse}. Start `torchft_lighthouse` there first ({error})"
                ) from error

        # The first rank starts the server, and the others would wait long for one that has failed.
        for is_turn in (ranks.is_first, not ranks.is_first):
            with ranks.together():
                if is_turn:
                    self._manager = start()
                    self.close = weakref.finalize(self, _close, self._manager, self._group, store)

    def is_open(self) -> bool:
        return hasattr(self, "close") and self.close.alive

    @property
    def place(self) -> int:
        """This replica's, among those of the round."""
        return int(self._group.parent.rank())

    @property
    def error(self) -> Exception | None:
        """Of this rank's first failed transfer in the round."""
        errored = self._manager.errored()
        return errored.original_exception if errored else None

    def begin(self, steps: int) -> None:
        """Collective. Waits until the lighthouse has said which replicas take part."""
        self._ranks.exchange([0])  # Here a rank that is missing from this replica is named.
        self._manager.load_state_dict({"step": steps, "batches_committed": 0})
        with self._ranks.together():
            try:
                self._manager.start_quorum(allow_heal=False)
            except (RuntimeError, OSError) as error:
                raise RuntimeError(
                    f"replica {self._settings.replica} got no quorum from torchft's lighthouse at "
                    f"{self._settings.lighthouse}. Either that has gone, or it has waited for "
                    f"other replicas for the {self._options.timeout_s:g} s of "
                    f"{self._options.name('timeout_s')} ({error})"
                ) from error

    def gather(self, own: list[int]) -> list[list[int]] | None:
        """Each replica's list, by its place. They have one length."""
        if self.error:
            return None
        row = torch.tensor(own, dtype=torch.int64, device=self._device)
        rows = [torch.empty_like(row) for _ in range(self._group.size())]
        options = dist.distributed_c10d.AllgatherOptions()
        done = self._run(lambda: self._group.allgather([rows], [row], options))
        return [each.tolist() for each in rows] if done else None

    def sum(self, values: torch.Tensor) -> bool:
        """In place. The manager's own `allreduce` would log a traceback for each lost replica."""
        options = dist.AllreduceOptions()
        return self._run(lambda: self._group.allreduce([values], options))

    def send(self, image: torch.Tensor, place: int) -> None:
        """Bytes in host memory, which pass through the device in chunks."""
        for part in (torch.tensor([len(image)], device="cpu"), *image.split(_CHUNK_BYTES)):
            chunk = part.to(self._device)
            if not self._run(lambda chunk=chunk: self._group.send([chunk], place, 0)):  # type: ignore[misc]
                return

    def receive(self, place: int) -> torch.Tensor:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        image = torch.empty(
            int(size) if self._receive(size, place) else 0, dtype=torch.uint8, device="cpu"
        )
        for part in image.split(_CHUNK_BYTES):
            self._receive(part, place)
        return image

    def _receive(self, part: torch.Tensor, place: int) -> bool:
        chunk = part if self._device.type == "cpu" else torch.empty_like(part, device=self._device)
        if done := self._run(lambda: self._group.recv([chunk], place, 0)):
            part.copy_(chunk)
        return done

    def _run(self, launch: Callable[[], Any]) -> bool:
        if self.error:
            return False
        try:
            launch().wait()
            # For NCCL this waits for the GPU, and tells whether the deadline has aborted the work.
            if aborted := self._group.errored():
                self._manager.report_error(aborted)
        except (RuntimeError, OSError) as error:
            self._manager.report_error(error)
        if self.error:
            self._hang_up()
        return not self.error

    def _hang_up(self) -> None:
        """So that a replica which waits for this one fails at once too.

        Gloo closes its sockets only when no work is left, and the error and cycles hold on to that.
        """
        assert self.error is not None
        self._manager.report_error(RuntimeError(str(self.error)))
        self._group.abort()
        gc.collect()

    def everywhere(self, own: bool) -> bool:
        """Collective. Whether it holds on all ranks of this replica."""
        return all(self._ranks.exchange([own]))

    def commit(self) -> bool:
        """Collective. After a failure, the next round connects the replicas anew."""
        # torchft's deadline for the vote is no longer than the one that another rank may sit out.
        self._ranks.exchange([0])
        return bool(self._manager.should_commit())


def _claim(lighthouse: str, quorum: Quorum) -> None:
    """Two managers of one process would each wait for the other."""
    if lighthouse in _users:
        gc.collect()  # Its model may have been dropped.
    if (other := _users.get(lighthouse)) is not None and other.is_open():
        raise ValueError(
            f"another model of this job trains through {lighthouse}, and a lighthouse serves one "
            "model. Start a lighthouse for each"
        )
    _users[lighthouse] = quorum


def _make_group(torchft: ModuleType, device: torch.device, timeout: timedelta) -> Any:
    kind = torchft.ProcessGroupNCCL if device.type == "cuda" else torchft.ProcessGroupGloo
    return kind(timeout=timeout)


def _close(manager: Any, group: Any, _store: dist.Store | None) -> None:
    """Ends the heartbeats. The store lives until then."""
    manager.shutdown(wait=False)
    with contextlib.suppress(RuntimeError):
        group.abort(errored=False)
