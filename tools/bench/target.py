"""What a part of the targets' benchmark is given, and what it returns."""

import dataclasses
from typing import Any, Literal

from measure import Setup


@dataclasses.dataclass(frozen=True)
class Target:
    measure: str
    value: float
    bound: Literal["at most", "at least", "over"]
    limit: float

    def is_met(self) -> bool:
        return {
            "at most": self.value <= self.limit,
            "at least": self.value >= self.limit,
            "over": self.value > self.limit,
        }[self.bound]

    def cells(self) -> list[str]:
        verdict = "met" if self.is_met() else "**missed**"
        return [self.measure, f"{self.bound} {self.limit:g}", f"{self.value:#.3g}", verdict]


@dataclasses.dataclass(frozen=True)
class Trial:
    setup: Setup  # With the allocator to preload, for the part that does.
    rounds: int


@dataclasses.dataclass(frozen=True)
class Outcome:
    targets: list[Target]
    heading: str  # Of the table in docs/performance.md.
    table: str
    measurements: Any
