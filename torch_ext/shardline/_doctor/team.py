"""The supervisors of one check: a lone command's process, or every task of a launcher.

They talk only through the job's store, so they can report that Gloo or NCCL does not connect. Their
ranks meet in the same store, as ranks do that torchrun has restarted, so no other port is needed.
"""

import datetime
import json
import os
import socket
import time
from typing import Any
from unittest import mock

import torch.distributed as dist

from shardline import _native
from shardline._job.distributed import init_distributed
from shardline._job.launcher import LOOPBACK

_BACKEND = "store_only"


def is_launched() -> bool:
    size = _native.integer_variable("WORLD_SIZE")
    return _native.find_tasks().size > 1 if size is None else size > 1


class Team:
    """This supervisor is number `index` of `size`, and looks after `ranks` of `world_size`."""

    def __init__(
        self, store: dist.Store, index: int, size: int, ranks: range, variables: dict[str, str]
    ) -> None:
        self.index, self.size, self.ranks = index, size, ranks
        self.world_size = size * len(ranks)
        self.variables = variables | {
            "WORLD_SIZE": str(self.world_size),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
        # With it, the store's load stays bounded however many poll it.
        self.poll_s = max(0.02, size / 2000)
        self._store = store
        self._round = 0

    @classmethod
    def alone(cls, ranks: int) -> "Team":
        listener = socket.create_server((LOOPBACK, 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            LOOPBACK,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        return cls(store, 0, 1, range(ranks), {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port)})

    @classmethod
    def of_launcher(cls, timeout_s: float) -> "Team":
        stores = []

        def connect(store: dist.Store, rank: int, size: int, _: object) -> dist.ProcessGroup:
            stores.append(store)
            return dist.ProcessGroup(store, rank, size)

        dist.Backend.register_backend(_BACKEND, connect, devices=["cpu"])
        # The GPU is left to the rank, because it may admit only one process.
        with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"):
            init_distributed(_BACKEND, verbose=False, timeout=datetime.timedelta(seconds=timeout_s))
            names = ("MASTER_ADDR", "MASTER_PORT", "LOCAL_RANK")
            variables = {name: os.environ[name] for name in names if name in os.environ}
        rank = dist.get_rank()
        return cls(stores[0], rank, dist.get_world_size(), range(rank, rank + 1), variables)

    def gather(self, value: Any, timeout_s: float) -> list[Any]:
        """Collective. Supervisor 0 gets every value, and the others an empty list."""
        self._round += 1
        keys = [f"{self._round}/{index}" for index in range(self.size)]
        self._store.set(keys[self.index], json.dumps(value))
        if self.index != 0:
            return []
        if not self._appear(keys, timeout_s):
            absent = [index for index, key in enumerate(keys) if not self._store.check([key])]
            raise RuntimeError(f"the command of {_native.name_ranks(absent)} no longer answers")
        return [json.loads(text) for text in self._store.multi_get(keys)]

    def broadcast(self, value: Any, timeout_s: float) -> Any:
        """Collective. Returns supervisor 0's value."""
        self._round += 1
        key = str(self._round)
        if self.index == 0:
            self._store.set(key, json.dumps(value))
        if not self._appear([key], timeout_s):
            raise RuntimeError("the command of rank 0 no longer answers")
        return json.loads(self._store.get(key))

    def raise_alarm(self) -> int:
        """Tells all of trouble before the next collective. Returns how many have done so by now."""
        return self._store.add(f"{self._round}/alarm", 1)

    def has_alarm(self) -> bool:
        return self._store.check([f"{self._round}/alarm"])

    def _appear(self, keys: list[str], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._store.check(keys):
            if time.monotonic() > deadline:
                return False
            time.sleep(self.poll_s)
        return True
