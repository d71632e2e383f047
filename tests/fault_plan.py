"""Draws a job, its program and one fault from a seed."""

import dataclasses
import random

import torch
from backend_calls import COLLECTIVES, POINT_TO_POINT, REDUCING, ROOTED, Call
from backend_ranks import Layout, host_each, one_host, two_hosts

KILLS = ["kill before", "kill inside"]
STALLS = ["stop before", "stop inside", "sleep"]
MISMATCHES = ["size", "dtype", "kind", "root", "skip"]

_DTYPES = [torch.float32, torch.int32, torch.bfloat16, torch.int64]
_KINDS = [kind for kind in COLLECTIVES if "managed" not in kind] + POINT_TO_POINT * 3


@dataclasses.dataclass(frozen=True)
class Plan:
    seed: int
    layout: Layout
    program: list
    victim: int
    fault: str
    step: int
    delay_s: float  # From the start of the step to a fault inside it.
    instead: Call | None  # What the victim calls in a mismatch.

    def __str__(self):
        lines = [f"SHARDLINE_FAULT_SEEDS={self.seed}: {self.layout}"]
        for step, call in enumerate(self.program):
            lines.append(f"  {step}: {call}")
            if step == self.step:
                detail = f"after {self.delay_s:.4f} s" if "inside" in self.fault else self.instead
                lines.append(f"     rank {self.victim}: {self.fault} {detail or ''}")
        return "\n".join(lines)


def _layout(rng, name):
    if name != "hosts":
        return (one_host if name == "shm" else host_each)(rng.randint(2, 4))
    hosts = [0, 1] + [rng.randrange(2) for _ in range(rng.randint(1, 2))]
    rng.shuffle(hosts)
    return two_hosts(*hosts)


def _call(rng, size, step, kinds, large):
    kind = rng.choice(kinds)
    # Counts, and their halves, differ between steps, so that a skipped call shows.
    count = 32 * (rng.randint(9_000, 18_000) if large else rng.randint(0, 60)) + 2 * step + 2
    return Call(
        kind,
        count,
        rng.choice(_DTYPES),
        rng.choice(["SUM", "MAX"]) if kind in REDUCING else "SUM",
        root=rng.randrange(size),
        async_op=rng.random() < 0.4,
        seed=step,
    )


def _changed(rng, call, fault, size):
    if fault == "size":
        return dataclasses.replace(call, count=call.count + 2)
    if fault == "dtype":
        return dataclasses.replace(call, dtype=rng.choice([d for d in _DTYPES if d != call.dtype]))
    if fault == "root":
        return dataclasses.replace(call, root=(call.root + rng.randrange(1, size)) % size)
    if fault == "kind":
        kinds = [*ROOTED, "all_reduce", "all_gather", "all_to_all", "barrier"]
        others = [kind for kind in kinds if not call.kind.startswith(kind)]
        return dataclasses.replace(call, kind=rng.choice(others))
    return None


def draw(seed):
    rng = random.Random(seed)
    # Any ten seeds in a row have every fault, and any thirty have it on every layout.
    layout = _layout(rng, ["shm", "gloo", "hosts"][seed % 3])
    faults = KILLS + STALLS + MISMATCHES
    fault, length = faults[seed % len(faults)], rng.randint(3, 10)
    step = rng.randrange(length)

    # A mismatch is between collectives. Ranks that wait for each other's messages have no culprit.
    kinds = [_KINDS] * (length + 1)
    sized = [kind for kind in _KINDS if kind not in ("barrier", *POINT_TO_POINT)]
    if fault in MISMATCHES:
        kinds[step] = ROOTED if fault == "root" else sized
    if fault == "skip":
        kinds[step + 1] = sized
    large = {rng.randrange(length), step if "inside" in fault else None}
    program = [_call(rng, layout.size, i, kinds[i], i in large) for i in range(length)]
    program.append(Call("barrier"))

    instead = _changed(rng, program[step], fault, layout.size)
    victim, delay_s = rng.randrange(layout.size), rng.uniform(0, 0.004)
    return Plan(seed, layout, program, victim, fault, step, delay_s, instead)
