"""The store in which a job's hosts meet, and a connection to it that survives its loss."""

import contextlib
import datetime
import socket
import threading
import time
import uuid
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from shardline._cli.launch.settings import Settings, join_endpoint
from shardline._job import sockets

_BEATS_PER_INTERVAL = 4
_GONE = b"-1"


class StoreLostError(Exception):
    """The store does not answer now. It may later, perhaps as an empty one."""


def serve(port: int) -> dist.TCPStore:
    """On every interface, until the result is dropped. Port 0 is a free one. May raise OSError."""
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    try:
        listener = socket.create_server(("", port), family=family, dualstack_ipv6=both)
    except OSError as error:
        raise OSError(f"cannot serve the rendezvous on port {port}: {error.strerror}") from error
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


class Connection:
    """One host's view of a job's keys, and of the other hosts' heartbeats.

    A heartbeat is a counter, which a thread raises. Each host times the others' silence on its own
    clock, so the hosts' clocks need not agree. No call waits for a key.
    """

    def __init__(self, host: str, port: int, job: str, settings: Settings) -> None:
        self.name = uuid.uuid4().hex
        self.endpoint = join_endpoint(host, port)
        self.identity = ""  # Of the store. One that was started again has another.
        self.is_refused = False  # Whether the last attempt found the host, and no store there.
        self._address = host, port
        self._prefix = f"shardline/hosts/{job}"
        self._settings = settings
        self._store: dist.Store | None = None
        self._lock = threading.Lock()
        self._heard: dict[str, tuple[bytes, float]] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def connect(self) -> None:
        """Does nothing if it is connected. Raises StoreLostError, as all other calls do."""
        if self._store is not None:
            return
        seconds = self._settings.lost_after_s
        try:
            # torch would retry for long, and print each failure.
            socket.create_connection(self._address, self._settings.replaced_after_s).close()
            with sockets.with_deadlines(seconds):
                client = dist.TCPStore(*self._address, timeout=datetime.timedelta(seconds=seconds))
        except (OSError, RuntimeError) as error:
            self.is_refused = isinstance(error, ConnectionRefusedError)
            raise StoreLostError(str(error)) from error
        self.is_refused = False
        self._store = dist.PrefixStore(self._prefix, client)
        self._heard.clear()  # The others may have been cut off too.
        self.call("add", f"beats/{self.name}", 1)
        self.identity = self.settle("identity", uuid.uuid4().hex)

    def call(self, method: str, *arguments: Any) -> Any:
        with self._lock:
            if self._store is None:
                raise StoreLostError("the connection was lost")
            try:
                return getattr(self._store, method)(*arguments)
            except RuntimeError as error:
                self._store = None
                raise StoreLostError(str(error).partition("\n")[0]) from error

    def read(self, key: str) -> str:
        """Empty if it is not set."""
        return str(self.call("get", key).decode()) if self.call("check", [key]) else ""

    def settle(self, key: str, value: str) -> str:
        """Sets it unless another host was first, and returns the value that holds."""
        return str(self.call("compare_set", key, "", value).decode())

    def silences(self, names: Iterable[str]) -> dict[str, float]:
        """For how long this host has seen no heartbeat of each. All must be in this store."""
        names = list(names)
        counts = self.call("multi_get", [f"beats/{name}" for name in names]) if names else []
        now, silences = time.monotonic(), {}
        for name, count in zip(names, counts, strict=True):
            if name not in self._heard or self._heard[name][0] != count:
                self._heard[name] = count, now
            silences[name] = float("inf") if count == _GONE else now - self._heard[name][1]
        return silences

    def expect(self, names: Iterable[str]) -> None:
        """Lets `silences` ask about hosts that have not come to a new store yet."""
        for name in names:
            self.call("add", f"beats/{name}", 0)

    def close(self) -> None:
        """Tells the others that they need not wait for this host."""
        self._closing.set()
        self._thread.join(2 * self._settings.lost_after_s)
        with contextlib.suppress(StoreLostError):
            self.call("set", f"beats/{self.name}", _GONE)

    def _beat(self) -> None:
        while not self._closing.wait(self._settings.keep_alive_interval / _BEATS_PER_INTERVAL):
            with contextlib.suppress(StoreLostError):
                self.call("add", f"beats/{self.name}", 1)
