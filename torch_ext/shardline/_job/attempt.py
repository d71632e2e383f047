"""Keeps the ranks of a restarted job from reading what their predecessors left in the store.

torchrun's store outlives them, with their addresses. Its count of restarts differs between hosts.
"""

import os
import time
import uuid

import torch.distributed as dist

from shardline._job.health.failure import RankState, not_reached

_has_fresh_store = False


def attempt_prefix() -> str:
    """What sets this attempt's keys apart. Without a fresh store, torchrun's count must do."""
    return "0" if _has_fresh_store else os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


def store_is_reused() -> bool:
    shared = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return shared and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def fresh_store(store: dist.Store, rank: int, size: int, timeout_s: float) -> dist.Store:
    """Collective. Each rank asks under a random name, and rank 0 answers with its own."""
    global _has_fresh_store  # noqa: PLW0603 (a process belongs to one attempt)
    _has_fresh_store = True
    store = dist.PrefixStore("shardline/attempt", store)
    name = uuid.uuid4().hex
    if rank != 0:
        store.set(f"asks/{rank}", name)
        name = store.get(f"answer/{name}").decode()
        store.set(f"{name}/heard/{rank}", "")
        return dist.PrefixStore(name, store)
    waiting, deadline = list(range(1, size)), time.monotonic() + timeout_s
    while waiting := [r for r in waiting if not store.check([f"{name}/heard/{r}"])]:
        if time.monotonic() > deadline:
            failure = not_reached(waiting, RankState(0, "init_distributed"), timeout_s)
            raise RuntimeError(failure.describe())
        for key in (f"asks/{r}" for r in waiting):
            if store.check([key]):
                store.set(f"answer/{store.get(key).decode()}", name)
        time.sleep(0.02)
    return dist.PrefixStore(name, store)
