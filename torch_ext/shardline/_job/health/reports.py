"""What ranks report of themselves while they make no progress, and what follows from it.

Each function takes the latest reports by the ranks' numbers in the group, and `job_ranks` gives
the numbers that a Failure uses.
"""

import dataclasses
from collections.abc import Sequence
from typing import TypedDict

from shardline._job.health.failure import Failure, Kind, RankState

# The time between two reports of a rank.
TICK_S = 0.25

# For how many ticks of every rank nothing must have changed in a deadlock.
_STILL_TICKS = 6
# How many absent ranks of other hosts an error gives the locations of.
_MOST_LOCATIONS = 8

# For each sequence of operations, their count, and the last one's description if it has not ended.
# The ranks that take part in a sequence have the same name for it.
Lanes = dict[str, tuple[int, str]]


class Report(TypedDict):
    tick: int
    lanes: Lanes
    # The program's line that the main thread is at.
    location: str
    # Names the wait that the main thread is in, if it is in one that only other ranks can end.
    blocked: str


Reports = dict[int, Report]


def name_the_absent(
    timeout: Failure, earlier: Reports, later: Reports, own: int, job_ranks: Sequence[int]
) -> Failure:
    """Puts the ranks that caused `timeout` in place of those that rank `own` waited for.

    The reports are several ticks apart. A rank is absent if it waits for nothing, or has stopped
    ticking. Any other rank is only held up by those. If there is none, a rank that has only just
    begun to wait was too late.
    """

    def waits(rank: int) -> bool:
        return bool(_operations(later.get(rank))) and (
            rank not in earlier or later[rank]["tick"] > earlier[rank]["tick"]
        )

    others = [rank for rank in range(len(job_ranks)) if rank != own]
    absent = [rank for rank in others if not waits(rank)]
    absent = absent or [rank for rank in others if not _operations(earlier.get(rank))]
    if not absent:
        return dataclasses.replace(timeout, ranks=[], waiting=_states(later, job_ranks))

    # For a message only the other end matters, unless that is held up itself.
    if timeout.kind is Kind.MESSAGE_TIMEOUT and timeout.ranks:
        absent = [rank for rank in absent if job_ranks[rank] == timeout.ranks[0].rank] or absent

    # What this host's journal says of a rank is newer than the rank's report.
    known = {state.rank: state for state in timeout.ranks if state.location or state.operation}
    for rank in absent[:_MOST_LOCATIONS]:
        if rank in later:
            reported = RankState(job_ranks[rank], location=later[rank]["location"], last_seen=True)
            known.setdefault(reported.rank, reported)
    culprits = [job_ranks[rank] for rank in absent if job_ranks[rank] not in timeout.exited]
    return dataclasses.replace(timeout, ranks=[known.get(r, RankState(r)) for r in culprits])


class DeadlockFinder:
    """Finds ranks that wait for each other in different operations, long before the deadline.

    A channel compares only its own calls. So it cannot see that one rank waits in a gather while
    another waits in a reduction, or in a collective of the program's own.
    """

    def __init__(self, job_ranks: Sequence[int]) -> None:
        self._job_ranks = job_ranks
        self._since: Reports = {}

    def look(self, reports: Reports) -> Failure | None:
        """Returns the deadlock, once every rank has gone on reporting its part in it."""
        if len(reports) < len(self._job_ranks) or not _all_are_blocked(reports):
            self._since = {}
            return None
        if not self._since or any(_waits(self._since[r]) != _waits(reports[r]) for r in reports):
            self._since = reports
        if any(reports[r]["tick"] < self._since[r]["tick"] + _STILL_TICKS for r in reports):
            return None
        return Failure(Kind.DEADLOCK, _states(reports, self._job_ranks))


def _operations(report: Report | None) -> str:
    return " and ".join(call for _, call in report["lanes"].values() if call) if report else ""


def _states(reports: Reports, job_ranks: Sequence[int]) -> list[RankState]:
    return [
        RankState(job_ranks[rank], _operations(report), report["location"])
        for rank, report in reports.items()
    ]


def _waits(report: Report) -> object:
    return report["blocked"], report["lanes"]


def _all_are_blocked(reports: Reports) -> bool:
    """Whether each rank is blocked, and has under way only what another rank has not begun."""
    begun_by_all: dict[str, int] = {}
    for report in reports.values():
        for lane, (count, _) in report["lanes"].items():
            begun_by_all[lane] = min(count, begun_by_all.get(lane, count))
    for report in reports.values():
        ahead = [
            count > begun_by_all[lane] for lane, (count, call) in report["lanes"].items() if call
        ]
        if not (report["blocked"] and ahead and all(ahead)):
            return False
    return True
