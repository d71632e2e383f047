"""Lets the ranks talk through torch's store, which works before and after any transport does."""

import contextlib
import json
import os
import time
from typing import Any

import torch.distributed as dist


class Meeting:
    """The part of the default group's store that belongs to one call of `initialize`."""

    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"shardline/{attempt}", dist.distributed_c10d._get_default_store())
        self.store = dist.PrefixStore(str(store.add(f"calls/{self.rank}", 1)), store)

    def post(self, topic: str, value: Any) -> None:
        self.store.set(f"{topic}/{self.rank}", json.dumps(value))

    def collect(self, topic: str, timeout_s: float) -> dict[int, Any]:
        """What each rank has posted, once all have or the time is up."""
        keys = [f"{topic}/{rank}" for rank in range(self.size)]
        deadline = time.monotonic() + timeout_s
        pause = 0.001
        ranks = list(range(self.size))
        while not self.store.check(keys):
            if time.monotonic() > deadline:
                ranks = [rank for rank in ranks if self.store.check([keys[rank]])]
                break
            time.sleep(pause)
            pause = min(2 * pause, 0.1)
        values = self.store.multi_get([keys[rank] for rank in ranks])
        return {rank: json.loads(value) for rank, value in zip(ranks, values, strict=True)}

    def exchange(self, topic: str, value: Any, timeout_s: float) -> list[Any]:
        """Every rank's value, in rank order."""
        self.post(topic, value)
        values = self.collect(topic, timeout_s)
        if missing := [str(rank) for rank in range(self.size) if rank not in values]:
            raise RuntimeError(
                f"rank {', '.join(missing)} did not reach initialize within {timeout_s:g} s"
            )
        return list(values.values())

    def leave(self) -> None:
        """Before raising on all ranks: rank 0 may host the store, which the others still read."""
        with contextlib.suppress(RuntimeError):
            self.post("left", True)
            if self.rank == 0:
                self.collect("left", timeout_s=2)
