"""What the replicas tell each other at the start of a round, and what follows from that."""

import dataclasses
import hashlib
import math
import operator
import struct

from shardline._replicas.checks import FACTS

# Replicas with the same state find the same norm, but for the rounding of different processors.
_NORM_TOLERANCE = 1e-3


def digest(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7])


@dataclasses.dataclass(frozen=True)
class Member:
    replica: int
    steps: int
    lineage: int  # Replicas that have the same have had the same gradients since they were equal.
    is_stale: bool  # It has finished a step without the others.
    has_gradients: bool  # Otherwise it is between steps, and can give or take state.
    nonce: int
    weights: int  # A digest of one parameter, which `steps` chooses.
    rates: int  # A digest of the learning rates.
    norm: float  # Of the last update, after all that the loop did to the gradients.
    facts: tuple[int, ...]  # A digest for each of FACTS.

    def pack(self) -> list[int]:
        *numbers, norm, facts = dataclasses.astuple(self)
        return [*map(int, numbers), *struct.unpack("q", struct.pack("d", norm)), *facts]

    @classmethod
    def unpack(cls, row: list[int]) -> "Member":
        replica, steps, lineage, stale, gradients, nonce, weights, rates, bits, *facts = row
        (norm,) = struct.unpack("d", struct.pack("q", bits))
        flags = bool(stale), bool(gradients)
        return cls(replica, steps, lineage, *flags, nonce, weights, rates, norm, tuple(facts))


class Roll:
    """All ranks of all replicas in a round draw the same conclusions from it."""

    def __init__(self, members: list[Member]) -> None:
        """They are in the order of their places."""
        self.members = members
        self._by_merit = sorted(
            members, key=lambda m: (-m.steps, m.is_stale, not m.has_gradients, m.replica)
        )
        self.leader = self._by_merit[0]  # Its state is the one that counts.
        self.contributors = [m for m in members if m.has_gradients and self.is_current(m)]

    def is_current(self, member: Member) -> bool:
        state = operator.attrgetter("steps", "lineage", "weights")
        return bool(state(member) == state(self.leader))

    def objection(self, member: Member) -> str:
        """Why it must leave, if it must. The leader never does."""
        leader, own = self.leader, f"replica {member.replica}"
        for name, ours, theirs in zip(FACTS, member.facts, leader.facts, strict=True):
            if ours != theirs:
                return f"{own} differs from replica {leader.replica} in {name}"
        if next(m for m in self._by_merit if m.replica == member.replica) is not member:
            return f"another job is {own} already. Give each replica a number of its own"
        if member not in self.contributors:
            return ""
        if member.rates != leader.rates:
            return (
                f"{own} has other learning rates than replica {leader.replica}. Under shard(), "
                "give the scheduler to shardline.resume, so that a rejoining replica gets its state"
            )
        if not math.isclose(member.norm, leader.norm, rel_tol=_NORM_TOLERANCE):
            return (
                f"{own} has updated with gradients of norm {member.norm:g}, and replica "
                f"{leader.replica} with {leader.norm:g}. All must clip and scale alike. Under "
                "shard(), give the GradScaler to shardline.resume"
            )
        return ""
