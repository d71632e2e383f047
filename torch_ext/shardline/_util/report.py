"""Puts the engine's and the planner's figures into the terms that users see."""

import json
from collections.abc import Sequence
from typing import Any

TIERS = ("device", "host", "disk")


def by_tier(uses: list[dict[str, Any]]) -> dict[str, dict[str, int]]:
    """For MemoryUse messages."""
    return {
        tier: {use["kind"]: use["bytes"] for use in uses if use["tier"] == tier.upper()}
        for tier in TIERS
    }


def describe_plan(plan: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    def outside(tiers: list[str]) -> dict[str, str]:
        return {names[i]: tier.lower() for i, tier in enumerate(tiers) if tier != "DEVICE"}

    return {
        "prefetch_size": max(plan["prefetch_size"], 0),
        "kept": [names[index] for index in plan["kept"]],
        "deferred": [names[index] for index in plan["deferred"]],
        "offloaded_state": outside(plan["state_tiers"]),
        "offloaded_weights": outside(plan["weight_tiers"]),
    }


def describe_forecast(forecast: dict[str, Any]) -> dict[str, Any]:
    return {
        "fits": forecast["fits"],
        "memory": by_tier(forecast["memory"]),
        "offloaded_activation_bytes": forecast["plan"]["offloaded_activation_bytes"],
        "traffic": {
            name: forecast[f"{name}_bytes"] for name in ("gathered", "reduced", "host", "disk")
        },
        "step_seconds": forecast["step_seconds"],
        "compute_seconds": forecast["compute_seconds"],
    }


def memory_report(report: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    forecast = report["forecast"]
    return {
        "memory": by_tier(report["memory"]),
        "peak": dict(zip(TIERS, report["peaks"], strict=False)),
        "plan": describe_plan(report["plan"], names),
        "prediction": forecast and describe_forecast(forecast),
        "machine": forecast and report["machine"],
    }


def perfetto(timelines: dict[str, dict[str, Any]]) -> str:
    """Chrome's JSON format, with a process for each Timeline message."""
    events: list[dict[str, Any]] = []
    for pid, (title, timeline) in enumerate(timelines.items(), 1):
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}})
        lanes = sorted({span["lane"] for span in timeline["spans"]})
        for tid, lane in enumerate(lanes, 1):
            events.append(
                {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": lane}}
            )
        for span in timeline["spans"]:
            begin, end = 1e6 * span["begin_seconds"], 1e6 * span["end_seconds"]
            place = {"pid": pid, "tid": 1 + lanes.index(span["lane"])}
            events.append(
                {"ph": "X", "name": span["name"], "ts": begin, "dur": end - begin} | place
            )
    return json.dumps({"traceEvents": events})


def size(count: float) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB")):
        if count >= 2**power:
            return f"{count / 2**power:.1f} {unit}"
    return f"{count / 1024:.1f} KiB"
