"""What a rank gets of a traced model under tensor, context, expert and pipeline parallelism.

Those are torch's, so they are priced by the formulas in docs/planner.md.
"""

import collections
import dataclasses
from typing import Any

from shardline._cli.hardware import Hardware
from shardline._cli.mesh_shape import MeshShape
from shardline._cli.model_trace import Traced, Weight
from shardline._util.bridge import EventKind


@dataclasses.dataclass
class Part:
    """One rank's ParamSpec and Trace messages, and what torch sends for it in each pass."""

    params: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    trace: dict[str, Any] = dataclasses.field(default_factory=dict)
    # By the name of the dimension. The trace's time includes these seconds.
    bytes: dict[str, float] = dataclasses.field(default_factory=dict)
    seconds: float = 0
    bytes_between_hosts: float = 0


@dataclasses.dataclass(frozen=True)
class _Exchange:
    """One collective or message, for which the computation waits."""

    bytes: float
    seconds: float
    bytes_between_hosts: float


def _exchanges(traced: Traced, mesh: MeshShape, hardware: Hardware) -> dict[str, _Exchange]:
    model = traced.structure
    hidden = traced.token_bytes * model.width / mesh.size("cp")
    wholes = {
        "tp": hidden,
        "cp": traced.token_bytes * 2 * model.key_value_heads * model.head_width / mesh.size("tp"),
        "ep": hidden * model.experts_per_token,
    }
    found = {}
    for name, whole in wholes.items():
        if (spread := mesh.spread([name], hardware.ranks_per_host)).ranks > 1:
            direct, count = name == "ep", whole * (spread.ranks - 1) / spread.ranks
            link = hardware.link(spread, direct)
            seconds = link["latency_seconds"] + count / link["rate"]
            found[name] = _Exchange(count, seconds, count * hardware.crossing(spread, direct))
    if (spread := mesh.spread(["pp"], hardware.ranks_per_host)).ranks > 1:
        hops, count = spread.ranks - 1, hidden / mesh.size("tp")
        link = hardware.link(spread)
        seconds = link["latency_seconds"] / hops + count / link["rate"]
        found["pp"] = _Exchange(count, seconds, count * (spread.hosts - 1) / hops)
    return found


# How many of its exchanges a layer makes in the forward and in the backward pass.
_PER_LAYER = {"tp": (4, 4), "cp": (1, 2), "ep": (2, 2)}


def _stages_of_events(traced: Traced, stages: int) -> list[int]:
    """What comes before the first layer is the first stage's, and after the last the last's."""
    found, outside = [], 0
    for event in traced.events:
        if event.kind is EventKind.BACKWARD:
            outside = stages - 1
        elif (layer := traced.weights[event.param].layer) is not None:
            outside = 0 if event.backward else stages - 1
            found.append(layer * stages // traced.structure.layers)
            continue
        found.append(outside)
    return found


def _spec(weight: Weight, mesh: MeshShape) -> dict[str, Any]:
    pieces = mesh.size(*["tp"] * (len(weight.shape) > 1), *["ep"] * weight.is_expert)
    domain = {"domain": 1} if weight.is_expert and mesh.size("ep") > 1 else {}
    return weight.spec | {"numel": -(-weight.spec["numel"] // pieces)} | domain


def split(traced: Traced, mesh: MeshShape, hardware: Hardware, passes: int) -> list[Part]:
    """A part for each stage of the pipeline, which runs `passes` micro-batches in a step."""
    exchanges = _exchanges(traced, mesh, hardware)
    stages = _stages_of_events(traced, mesh.size("pp"))
    parts = [_part(traced, mesh, exchanges, stages, stage) for stage in range(mesh.size("pp"))]
    for stage, part in enumerate(parts):
        part.trace["activation_bytes"] = _activation_bytes(traced, mesh, stages, stage, passes)
    return parts


def _part(
    traced: Traced, mesh: MeshShape, exchanges: dict[str, _Exchange], stages: list[int], stage: int
) -> Part:
    part, events = Part(bytes=collections.defaultdict(float)), []
    used = {e.param for e, at in zip(traced.events, stages, strict=True) if at == stage}
    unused = set(range(len(traced.weights))) - {event.param for event in traced.events}
    own = sorted((used - {-1}) | (unused if stage == 0 else set()))
    places = {index: place for place, index in enumerate(own)}
    part.params = [_spec(traced.weights[index], mesh) for index in own]
    with_experts = {weight.layer for weight in traced.weights if weight.is_expert}

    def exchange(name: str, times: int) -> float:
        if (one := exchanges.get(name)) is None:
            return 0
        part.bytes[name] += times * one.bytes
        part.bytes_between_hosts += times * one.bytes_between_hosts
        part.seconds += times * one.seconds
        return times * one.seconds

    seconds = exchange("pp", (stage > 0) + (stage < mesh.size("pp") - 1))
    visited = set()
    # An event's seconds are those since the one before, and so belong to that one's stage.
    for event, at, before in zip(traced.events, stages, [0, *stages], strict=False):
        seconds += (before == stage) * event.seconds / mesh.size("tp", "cp")
        if at != stage and event.kind is not EventKind.BACKWARD:
            continue
        events.append({"kind": event.kind, "param": places.get(event.param, 0), "seconds": seconds})
        seconds = 0
        layer = None if event.kind is EventKind.BACKWARD else traced.weights[event.param].layer
        if layer is None or (layer, event.backward) in visited:
            continue
        visited.add((layer, event.backward))
        for name, (forward, backward) in _PER_LAYER.items():
            times = backward + traced.recomputes * forward if event.backward else forward
            seconds += exchange(name, times * (name != "ep" or layer in with_experts))
    seconds += (stages[-1] == stage) * traced.last_seconds / mesh.size("tp", "cp")
    part.trace = {"events": events, "last_seconds": seconds}
    return part


def _activation_bytes(
    traced: Traced, mesh: MeshShape, stages: list[int], stage: int, passes: int
) -> int:
    """Under 1F1B a stage holds a micro-batch for itself and for each later stage."""

    def live_at(wanted: int) -> int:
        """The events on both sides of the stage's start see temporaries too."""
        first = stages.index(wanted)
        return (
            min(event.live_bytes for event in traced.events[first - 1 : first + 1]) if first else 0
        )

    peaks = [*(event.peak_bytes for event in traced.events), traced.last_peak_bytes]
    peak = max(p for p, at in zip(peaks, [0, *stages], strict=True) if at == stage) - live_at(stage)
    waiting = min(mesh.size("pp") - stage, passes) - 1
    peak += waiting and waiting * (live_at(stage + 1) - live_at(stage))
    # The peak includes a whole gradient, which is no smaller for having fewer tokens.
    cp, size = mesh.size("cp"), traced.element_bytes
    gradient = max(
        (w.spec["numel"] * size for w in traced.weights if w.spec["trainable"]), default=0
    )
    return (peak + gradient * (cp - 1)) // (cp * mesh.size("tp"))
