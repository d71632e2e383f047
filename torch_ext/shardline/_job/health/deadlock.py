"""Finds ranks that wait for each other in different operations, long before the deadline.

A channel compares only its own calls. So it cannot see that one rank waits in a gather while
another waits in a reduction, or in a collective of the program's own.
"""

from shardline._job.health.failure_vote import Report, list_calls
from shardline._job.rendezvous import Rendezvous

# For how many ticks of every rank nothing must have changed.
_STILL_TICKS = 6


class DeadlockFinder:
    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._since: dict[int, Report] = {}

    def look(self, reports: dict[int, Report]) -> str:
        """Takes the latest reports, and returns the error if there is a deadlock."""
        if len(reports) < self._rendezvous.size or not _all_wait_in_vain(reports):
            self._since = {}
            return ""
        if not self._since or any(_state(self._since[r]) != _state(reports[r]) for r in reports):
            self._since = reports
        if any(reports[r]["tick"] < self._since[r]["tick"] + _STILL_TICKS for r in reports):
            return ""
        table = list_calls(self._rendezvous, reports)
        return f"the ranks called different operations, and each waits for the others:{table}"


def _state(report: Report) -> object:
    return report["blocked"], report["lanes"]


def _all_wait_in_vain(reports: dict[int, Report]) -> bool:
    """Whether each rank is blocked, and has under way only what another rank has not begun."""
    lanes = {lane for report in reports.values() for lane in report["lanes"]}
    begun_by_all = {
        lane: min(report["lanes"].get(lane, (0, ""))[0] for report in reports.values())
        for lane in lanes
    }
    for report in reports.values():
        vain = [
            count > begun_by_all[lane] for lane, (count, call) in report["lanes"].items() if call
        ]
        if not (report["blocked"] and vain and all(vain)):
            return False
    return True
