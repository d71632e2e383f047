"""What each lossy option that is off would save an engine. It turns none of them on."""

from typing import Any

from shardline import _native
from shardline._options import LOSSY, Options
from shardline._util import report
from shardline._util.bridge import EventKind, text_proto

_TRAFFIC = ("quantized_weights", "quantized_gradients")


def savings(
    options: Options, engine: dict[str, Any], data_ranks: int, on_gpu: bool
) -> dict[str, dict[str, int]]:
    """A rank's bytes in each tier and, as "traffic", in a step, by the user's name of the option.

    `engine` is the EngineOptions. The planner would spend what is saved, so it is left out.
    """
    if not engine["params"]:
        return {}
    trace = _assumed_trace(engine["params"])
    machine = _native.assumed_machine(not on_gpu)

    def needs(change: dict[str, bool]) -> dict[str, int]:
        changed = {key: value for key, value in engine.items() if key != "planner"} | change
        request = {"options": changed, "world_size": data_ranks, "machine": machine, "trace": trace}
        forecast = _native.forecast(text_proto(request | {"without_timeline": True}), False)
        memory = report.by_tier(forecast["memory"])
        traffic = forecast["gathered_bytes"] + forecast["reduced_bytes"]
        return {tier: sum(uses.values()) for tier, uses in memory.items()} | {"traffic": traffic}

    possible = {
        "eight_bit_moments": engine["moments"] > 0,
        "bf16_masters": True,
        "quantized_weights": not engine["share_memory"],
        "quantized_gradients": not engine["share_memory"] and not options.reproducible,
    }
    now, found = needs({}), {}
    for field in LOSSY:
        if possible.get(field) and not getattr(options, field):
            saved = {kind: now[kind] - count for kind, count in needs({field: True}).items()}
            total = saved["traffic"] if field in _TRAFFIC else sum(saved.values())
            if total > 0:
                found[options.names.get(field, field)] = {k: n for k, n in saved.items() if n}
    return found


def describe(found: dict[str, dict[str, int]], kinds: tuple[str, ...]) -> str:
    """A sentence, to follow another, about those that save any of `kinds`. It may be empty."""
    totals = {name: sum(saved.get(kind, 0) for kind in kinds) for name, saved in found.items()}
    parts = [f"{name} {report.size(total)}" for name, total in totals.items() if total > 0]
    return f". These options are lossy, and would save: {', '.join(parts)}" if parts else ""


def _assumed_trace(params: list[dict[str, Any]]) -> dict[str, Any]:
    """Weights are used in their order, and then in the reverse."""
    events = [{"kind": EventKind.USE, "param": index} for index in range(len(params))]
    events.append({"kind": EventKind.BACKWARD})
    for index, param in reversed(list(enumerate(params))):
        kinds = (EventKind.USE, EventKind.GRADIENT) if param["trainable"] else (EventKind.USE,)
        events += [{"kind": kind, "param": index} for kind in kinds]
    return {"events": events}
