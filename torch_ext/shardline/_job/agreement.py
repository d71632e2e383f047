"""Makes `initialize` fail on all ranks if it fails on one, or if the ranks' inputs differ."""

import hashlib
import json

from shardline._job.health.failure import error_on
from shardline._job.rendezvous import Rendezvous


def agree(rendezvous: Rendezvous, outcome: dict[str, str] | Exception, timeout_s: float) -> None:
    """Collective. `outcome` describes each input under a readable name, or is this rank's error."""
    if isinstance(outcome, Exception):
        own = {"error": str(outcome)}
    else:
        own = {"digest": hashlib.sha256(json.dumps(outcome).encode()).hexdigest()}
    reports = rendezvous.exchange("inputs", own, timeout_s)
    if "digest" in own and all(report == own for report in reports):
        return

    try:
        if isinstance(outcome, Exception) and all(report == own for report in reports):
            raise outcome
        for rank, report in enumerate(reports):
            if "error" in report:
                failure = error_on(rendezvous.job_ranks[rank], report["error"])
                cause = outcome if isinstance(outcome, Exception) else None
                raise ValueError(failure.describe()) from cause
        other = next(rank for rank, report in enumerate(reports) if report != reports[0])
        facts = rendezvous.exchange(
            "facts", outcome if rendezvous.rank in (0, other) else {}, timeout_s
        )
        names = rendezvous.name([0]), rendezvous.name([other])
        raise ValueError(_first_difference(facts[0], facts[other], *names))
    finally:
        rendezvous.leave()


def _first_difference(
    first: dict[str, str], other: dict[str, str], first_rank: str, other_rank: str
) -> str:
    for name in first | other:
        if first.get(name) != other.get(name):
            return (
                f"the ranks differ: {name} is {first.get(name, 'absent')} on {first_rank} "
                f"but {other.get(name, 'absent')} on {other_rank}"
            )
    one, two = next(pair for pair in zip(first, other, strict=True) if pair[0] != pair[1])
    return f"the ranks differ in order: {first_rank} has {one} where {other_rank} has {two}"
