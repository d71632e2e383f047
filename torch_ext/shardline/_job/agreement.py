"""Makes a start fail on all ranks if it fails on one, or if the ranks' inputs differ."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from shardline._job.health.failure import error_on
from shardline._job.rendezvous import Rendezvous

# Describes each input under a readable name.
Facts = dict[str, str]


def agree(
    rendezvous: Rendezvous,
    outcome: Facts | Exception,
    timeout_s: float,
    scoped: Mapping[str, Facts] | None = None,
) -> None:
    """Collective. `outcome` has the facts that all ranks must have in common, or this one's error.

    Each of `scoped` is compared only between the ranks that have it under the same key.
    """
    own: dict[str, Any]
    if isinstance(outcome, Exception):
        scopes, own = {}, {"error": str(outcome)}
    else:
        scopes = {"": outcome, **(scoped or {})}
        own = {"digests": {scope: _digest(facts) for scope, facts in scopes.items()}}
    reports = rendezvous.exchange("inputs", own, timeout_s)
    failed = [rank for rank, report in enumerate(reports) if "error" in report]
    differing = None if failed else _first_pair([report["digests"] for report in reports])
    if not failed and differing is None:
        return

    try:
        if differing is None:
            if isinstance(outcome, Exception) and all(report == own for report in reports):
                raise outcome
            failure = error_on(rendezvous.job_ranks[failed[0]], reports[failed[0]]["error"])
            cause = outcome if isinstance(outcome, Exception) else None
            raise ValueError(failure.describe()) from cause
        scope, first, other = differing
        facts = rendezvous.exchange(
            "facts", scopes[scope] if rendezvous.rank in (first, other) else {}, timeout_s
        )
        names = rendezvous.name([first]), rendezvous.name([other])
        raise ValueError(_first_difference(facts[first], facts[other], *names))
    finally:
        rendezvous.leave()


def _digest(facts: Facts) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _first_pair(digests: list[dict[str, str]]) -> tuple[str, int, int] | None:
    """A scope and two ranks that differ in it. That of all ranks comes first: it has the mesh."""
    firsts: dict[str, int] = {}
    pairs = [
        (scope, firsts[scope], rank)
        for rank, own in enumerate(digests)
        for scope, digest in own.items()
        if digests[firsts.setdefault(scope, rank)][scope] != digest
    ]
    return min(pairs, default=None)


def _first_difference(first: Facts, other: Facts, first_rank: str, other_rank: str) -> str:
    for name in first | other:
        if first.get(name) != other.get(name):
            return (
                f"the ranks differ: {name} is {first.get(name, 'absent')} on {first_rank} "
                f"but {other.get(name, 'absent')} on {other_rank}"
            )
    one, two = next(pair for pair in zip(first, other, strict=True) if pair[0] != pair[1])
    return f"the ranks differ in order: {first_rank} has {one} where {other_rank} has {two}"
