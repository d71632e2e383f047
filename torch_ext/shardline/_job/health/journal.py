"""What the extension says of a connection's operations."""

from typing import NamedTuple

# In the order of comm/collective/lane.h.
LANES = ("gathers", "reductions", "collectives", "messages", "checkpoints", "replicas")
COLLECTIVES = LANES.index("collectives")


class JournalEntry(NamedTuple):
    """Journal::Entry in comm/health/journal.h, after the number of its rank in the job."""

    rank: int
    lane: int
    number: int
    description: str
    begin_ns: int
    end_ns: int
    failed: bool
