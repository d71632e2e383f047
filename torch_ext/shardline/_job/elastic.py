"""The numbers of hosts that an elastic job may have, and what keeps its global batch the same."""

import os
from collections.abc import Callable

from shardline._native import integer_variable
from shardline._util.callers import calling_framework

# `shardline run` sets it to those numbers, as in "2,3,4", if there are several.
VARIABLE = "_SHARDLINE_HOST_COUNTS"
# It sets this one to "HOST:PORT ID" if the job has a rendezvous endpoint.
RENDEZVOUS_VARIABLE = "_SHARDLINE_RENDEZVOUS"


def host_counts() -> list[int]:
    """In rising order. Empty outside an elastic range."""
    return [int(count) for count in os.environ.get(VARIABLE, "").split(",") if count]


def hosts() -> tuple[int, int] | None:
    """How many hosts the job has now, and how many at most. None outside an elastic range."""
    counts, now = host_counts(), integer_variable("GROUP_WORLD_SIZE")
    return (now, counts[-1]) if counts and now else None


def check_counts(keeps_batch: Callable[[int], bool], settings: str) -> None:
    """Raises ValueError unless every number of hosts does, and not only once one has been lost."""
    counts = host_counts()
    if unfit := [count for count in counts if not keeps_batch(count)]:
        fitting = ",".join(str(count) for count in counts if count not in unfit)
        raise ValueError(
            f"this job may have {unfit[0]} host(s), which cannot give the global batch of "
            f"{settings}. Use a smaller micro-batch and more steps"
            + f", or start the job with --num_nodes {fitting}"
            * bool(fitting)
        )


def accumulation_steps(at_most_hosts: int) -> int:
    """Those that give the global batch which `at_most_hosts` steps give on the most hosts."""
    now, most = hosts() or (1, 1)
    settings = f"{most} hosts with gradient_accumulation_steps = {at_most_hosts}"
    check_counts(lambda count: at_most_hosts * most % count == 0, settings)
    return at_most_hosts * most // now


def check_adapter() -> None:
    """These frameworks count micro-batches themselves, with numbers that we cannot change."""
    if hosts() and (framework := calling_framework()) in ("Accelerate", "Lightning"):
        raise ValueError(
            f"under {framework} the global batch would change with the number of hosts. Give "
            "`shardline run` one number in --num_nodes"
        )
