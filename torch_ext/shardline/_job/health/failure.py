"""The messages of comm/health/failure.proto, which documents their fields."""

import dataclasses
import enum
import json
from collections.abc import Iterable
from typing import Any

from shardline import _native
from shardline._util.bridge import text_proto

Kind = enum.Enum(
    "Kind",
    "ERROR EXIT TIMEOUT MESSAGE_TIMEOUT DEVICE_TIMEOUT JOIN_TIMEOUT MISMATCH DEADLOCK INTERRUPT",
)


@dataclasses.dataclass(frozen=True)
class RankState:
    rank: int = 0
    operation: str = ""
    location: str = ""
    last_seen: bool = False
    error: str = ""


@dataclasses.dataclass(frozen=True)
class Failure:
    kind: Kind
    ranks: list[RankState] = dataclasses.field(default_factory=list)
    waiter: RankState = RankState()
    timeout_s: float = 0.0
    call_number: int = 0
    code: int = 0
    error: str = ""
    exited: list[int] = dataclasses.field(default_factory=list)
    unheard: list[int] = dataclasses.field(default_factory=list)
    waiting: list[RankState] = dataclasses.field(default_factory=list)
    needed_by: RankState = RankState()
    store_lost: bool = False

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Failure":
        """Takes all fields, as the extension and `to_json` give them."""
        typed: dict[str, Any] = {"kind": Kind[fields["kind"]]}
        typed |= {name: RankState(**fields[name]) for name in ("waiter", "needed_by")}
        typed |= {name: [RankState(**s) for s in fields[name]] for name in ("ranks", "waiting")}
        return cls(**fields | typed)

    def to_json(self) -> str:
        """For the store."""
        return json.dumps(dataclasses.asdict(self) | {"kind": self.kind.name})

    def to_text_proto(self) -> str:
        """For the extension."""
        return text_proto(dataclasses.asdict(self))

    def describe(self) -> str:
        """The message that the user gets."""
        return _native.describe_failure(self.to_text_proto())


def error_on(rank: int, error: str) -> Failure:
    """A rank's own error. Lone surrogates, as from a path that is not UTF-8, are escaped."""
    escaped = error.encode(errors="backslashreplace").decode()
    return Failure(Kind.ERROR, [RankState(rank, error=escaped)])


def not_reached(ranks: Iterable[int], waiter: RankState, timeout_s: float) -> Failure:
    """`ranks` have not come to the step of start-up that `waiter` is in."""
    return Failure(Kind.JOIN_TIMEOUT, [RankState(rank) for rank in ranks], waiter, timeout_s)
