"""The numbers of hosts that an elastic job may have, and what keeps its global batch the same."""

import os

from shardline._native import integer_variable

# `shardline run` sets it to those numbers, as in "2,3,4", if there are several.
VARIABLE = "_SHARDLINE_HOST_COUNTS"


def host_counts() -> list[int]:
    """In rising order. Empty outside an elastic range."""
    return [int(count) for count in os.environ.get(VARIABLE, "").split(",") if count]


def hosts() -> tuple[int, int] | None:
    """How many hosts the job has now, and how many at most. None outside an elastic range."""
    counts, now = host_counts(), integer_variable("GROUP_WORLD_SIZE")
    return (now, counts[-1]) if counts and now else None


def accumulation_steps(at_most_hosts: int) -> int:
    """Those that give the global batch which `at_most_hosts` steps give on the most hosts."""
    now, most = hosts() or (1, 1)
    if at_most_hosts * most % now:
        fitting = [count for count in host_counts() if at_most_hosts * most % count == 0]
        raise ValueError(
            f"{now} hosts cannot keep the global batch that {most} hosts have with "
            f"gradient_accumulation_steps = {at_most_hosts}. Use a smaller micro-batch and more "
            f"steps, or start the job with --num_nodes {','.join(map(str, fitting))}"
        )
    return at_most_hosts * most // now
