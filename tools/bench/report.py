"""Turns the training benchmark's runs into a Markdown table of ratios."""

import math
import statistics

import tables
from measure import Run

LOSS_TOLERANCE = 2e-3
_COLUMNS = (
    "System",
    "Step, s (range of rounds)",
    "Over the floor",
    "Speed over the faster rival",
    "MiB",
    "Over the smallest peer",
)


def _family(system: str) -> str:
    return system.partition("-")[0]


def _stage(system: str) -> int:
    return int(system.rpartition("-")[2])


def _rivals(system: str, systems: list[str]) -> list[str]:
    """FSDP2 has no stage 1, so its stage 2 stands in. It has no offload to disk."""
    stage = _stage(system)
    rivals = [f"deepspeed-{stage}", f"fsdp2-{max(stage, 2)}"]
    return [
        s for s in ([f"deepspeed-nvme-{stage}"] if "nvme" in system else rivals) if s in systems
    ]


def _rounds(runs: list[Run]) -> list[float]:
    return [statistics.median(run.seconds) for run in runs]


def seconds(runs: dict[str, list[Run]]) -> dict[str, float]:
    return {system: statistics.median(_rounds(all_)) for system, all_ in runs.items()}


def mib(runs: dict[str, list[Run]]) -> dict[str, float]:
    return {system: statistics.median(run.mib for run in all_) for system, all_ in runs.items()}


def table(runs: dict[str, list[Run]]) -> str:
    times, sizes = seconds(runs), mib(runs)
    peers = [system for system in runs if _family(system) in ("ddp", "deepspeed", "fsdp2")]
    rows = []
    for system, all_ in runs.items():
        floor = f"{times[system] / times['floor']:.2f}" if "floor" in runs else ""
        speed = memory = ""
        if _family(system) == "shardline" and peers:
            memory = f"{sizes[system] / min(sizes[peer] for peer in peers):.2f}"
            if rivals := _rivals(system, peers):
                speed = f"{min(times[rival] for rival in rivals) / times[system]:.2f}"
        step = tables.spread(_rounds(all_))
        rows.append([system, step, floor, speed, f"{sizes[system]:,.0f}", memory])
    return tables.table(_COLUMNS, rows)


def check_curves(curves: list[list[float]]) -> None:
    """Ends the program if two runs' losses differ at any step."""
    spread = max((max(step) / min(step) - 1 for step in zip(*curves, strict=True)), default=0.0)
    verdict = f"The systems' losses differ by at most {spread:.1e}, relatively."
    if spread > LOSS_TOLERANCE or not all(math.isfinite(x) for curve in curves for x in curve):
        raise SystemExit(f"{verdict} They must be finite, and within {LOSS_TOLERANCE}.")
    print(verdict)


def check_losses(runs: dict[str, list[Run]]) -> None:
    check_curves([run.losses for system, all_ in runs.items() if system != "floor" for run in all_])
