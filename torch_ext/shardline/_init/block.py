"""A block in which modules are built sharded, and the init store that it uses."""

import contextlib
import dataclasses
import json
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from shardline._init.construction import Construction
from shardline._job.agreement import agree
from shardline._job.rendezvous import Rendezvous
from shardline._params.init_store import InitStore
from shardline._util.logging import logger


@dataclasses.dataclass(frozen=True)
class Settings:
    dtype: torch.dtype | None
    timeout_s: float
    gloo_only: bool
    directory: str | None
    io: dict[str, Any]
    engine_uses_disk: bool  # It will then report the fallbacks of the disk.


class _Thread(threading.local):
    """Blocks nest like `torch.no_grad`, and follow each other with nothing to pass between them."""

    def __init__(self) -> None:
        self.block: tuple[Construction, Settings] | None = None
        self.init_stores: weakref.WeakValueDictionary[str, InitStore] = (
            weakref.WeakValueDictionary()
        )
        self.reports = False  # Whether this is the first rank of the block's group.
        self.reported: set[str] = set()


_thread = _Thread()


@contextlib.contextmanager
def block(
    job_ranks: Iterable[int],
    read_settings: Callable[[], Settings],
    given: bool,
    timeout_s: float,
) -> Iterator[Construction]:
    """Collective over `job_ranks`. An error of `read_settings`, or differing ones, raise on all.

    `given` says whether the user has asked for any setting, and `timeout_s` is the deadline of a
    rank whose own settings cannot be read.
    """
    if _thread.block is not None:
        construction, outer = _thread.block
        is_same = sorted(job_ranks) == list(construction.init_store.mesh.job_ranks)
        if (read_settings() != outer or not is_same) and given:
            say_once("a nested block's settings have no effect: the outermost block's hold")
        yield construction
        return

    rendezvous = Rendezvous.of_ranks(job_ranks, "zero.Init")
    _thread.reports = rendezvous.rank == 0
    try:
        settings = read_settings()
    except Exception as error:
        agree(rendezvous, error, timeout_s)
        raise
    facts = {
        "the dtype of zero.Init": str(settings.dtype),
        "the tier of zero.Init": "the disk" if settings.directory else "host memory",
        "the transport of zero.Init": "gloo" if settings.gloo_only else "the default",
    }
    agree(rendezvous, facts, settings.timeout_s)
    init_store = _find_init_store(rendezvous, settings)
    construction = Construction(init_store, settings.dtype)
    _thread.block = construction, settings
    try:
        with construction.running():
            yield construction
    finally:
        _thread.block = None
    for notice in () if settings.engine_uses_disk else init_store.native.take_notices():
        say_once(notice)


def _find_init_store(rendezvous: Rendezvous, settings: Settings) -> InitStore:
    """Collective. Blocks share one while they can, since each has a thread, a file and buffers."""
    needs = (settings.timeout_s, settings.gloo_only, settings.directory, settings.io)
    key = json.dumps([rendezvous.job_ranks, needs], default=str)
    init_store = _thread.init_stores.get(key)
    own = init_store.state() if init_store else None
    states = rendezvous.exchange("init store", own, settings.timeout_s)
    if init_store is None or own is None or any(state != own for state in states):
        init_store = _thread.init_stores[key] = InitStore(rendezvous, *needs)
    return init_store


def say_once(text: str) -> None:
    if _thread.reports and text not in _thread.reported:
        _thread.reported.add(text)
        logger.warning("zero.Init: %s", text)
