"""Finds the true cause of a failure through the store, so that all hosts report the same one."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, TypedDict, TypeVar

from shardline._job.rendezvous import Rendezvous

T = TypeVar("T")

TICK_S = 0.25
_STORE_TIMEOUT_S = 3.0


class Report(TypedDict):
    """What a rank posts at each tick while it waits, and now and then while it is idle."""

    tick: int
    # Each lane's count of operations, and the last one's description if it has not ended.
    lanes: dict[str, tuple[int, str]]
    whereabouts: str
    # Names the wait that the main thread is in, if it is in one that only other ranks can end.
    blocked: str


def calls_of(report: Report | None) -> str:
    return " and ".join(call for _, call in report["lanes"].values() if call) if report else ""


def list_calls(rendezvous: Rendezvous, reports: dict[int, Report]) -> str:
    """A line for each set of ranks that do the same."""
    callers: dict[str, list[int]] = {}
    for rank, report in reports.items():
        place = f", at {report['whereabouts']}" if report["whereabouts"] else ""
        callers.setdefault(calls_of(report) + place, []).append(rank)
    return "".join(f"\n  {rendezvous.name(ranks)}: {text}" for text, ranks in callers.items())


class SilentStoreError(RuntimeError):
    pass


class FailureVote:
    """Thread-safe. Methods that use the store raise SilentStoreError if it is lost or slow."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.rendezvous = rendezvous
        self.after_failure: Callable[[], None] = lambda: None
        self._lost = False
        self._stuck: threading.Thread | None = None

    def post(self, topic: str, value: Any) -> None:
        self._ask(lambda: self.rendezvous.post(topic, value))

    def collect(self, topic: str, timeout_s: float = 0) -> dict[int, Any]:
        return self._ask(lambda: self.rendezvous.collect(topic, timeout_s), timeout_s)

    def verdict(self) -> str:
        """The group's failure, if a rank has published one."""
        store = self.rendezvous.store
        return self._ask(lambda: store.get("verdict") if store.check(["verdict"]) else b"").decode()

    def explain(self, failure: str, late: bool) -> str:
        """Network::Explain. `late` says that the failure is a missed deadline."""
        try:
            if late:
                failure = self.verdict() or self._name_the_absent(failure)
            failure = self._ask(
                lambda: self.rendezvous.store.compare_set("verdict", "", failure)
            ).decode()
        except SilentStoreError:
            return (
                f"{failure}. The job's store does not answer either, so rank 0, which hosts it "
                "unless a launcher does, has exited or stalled"
            )
        with contextlib.suppress(SilentStoreError):
            self.after_failure()
        return failure

    def _name_the_absent(self, failure: str) -> str:
        """Those that wait for nothing, or have stopped ticking. Any other is held up by them."""
        first: dict[int, Report] = self.collect("report")
        for _ in range(4):
            time.sleep(TICK_S)
            if verdict := self.verdict():
                return verdict
        second: dict[int, Report] = self.collect("report")

        def ticks(rank: int) -> bool:
            return rank not in first or second[rank]["tick"] > first[rank]["tick"]

        others = [rank for rank in range(self.rendezvous.size) if rank != self.rendezvous.rank]
        absent = [rank for rank in others if not (calls_of(second.get(rank)) and ticks(rank))]
        absent = absent or [rank for rank in others if not calls_of(first.get(rank))]
        # comm/shm_board.cc and mailbox.cc word the failure.
        wait, _, seen_here = failure.partition(": rank ")
        if not absent:
            return f"{wait}, and all ranks are waiting:{list_calls(self.rendezvous, second)}"
        # For a message only the other end matters, unless that is held up itself.
        suspects = [[rank] for rank in absent] if " with tag " in wait else [absent]
        if any(f"rank {seen_here}".startswith(f"{self.rendezvous.name(s)} did") for s in suspects):
            return failure
        places = [
            f"; {self.rendezvous.name([rank])} was last seen at {second[rank]['whereabouts']}"
            for rank in absent[:8]
            if rank in second and second[rank]["whereabouts"]
        ]
        return f"{wait}: {self.rendezvous.name(absent)} did not arrive{''.join(places)}"

    def _ask(self, question: Callable[[], T], extra_s: float = 0) -> T:
        """On a thread, because a store whose host is stopped never answers."""
        if self._lost or (self._stuck and self._stuck.is_alive()):
            raise SilentStoreError
        answers: list[T] = []

        def run() -> None:
            try:
                answers.append(question())
            except RuntimeError:
                self._lost = True  # torch logs every attempt at length.

        thread = threading.Thread(target=run, name="shardline store", daemon=True)
        with contextlib.suppress(RuntimeError):  # Python starts no thread while it shuts down.
            thread.start()
            thread.join(_STORE_TIMEOUT_S + extra_s)
        if not answers:
            self._stuck = thread
            raise SilentStoreError
        return answers[0]
