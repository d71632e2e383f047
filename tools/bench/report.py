"""Turns the training benchmark's runs into a Markdown table of ratios."""

import math
import statistics

import tables
from measure import Run

LOSS_TOLERANCE = 2e-3
# For a system that rounds on purpose, as a part of how far the exact loss falls in the run.
LOSSY_TOLERANCE = 0.1
_LOSSY_WORDS = {"8bit", "quantized", "sums16", "bf16"}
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
    stages = {"deepspeed": stage, "fsdp2": max(stage, 2)}
    alike = (s for s in systems if _family(s) in stages and ("nvme" in s) == ("nvme" in system))
    return [s for s in alike if _stage(s) == stages[_family(s)]]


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


def _check_lossy(system: str, runs: list[Run], exact: list[float]) -> None:
    gaps = [abs(a - b) for run in runs for a, b in zip(run.losses, exact, strict=True)]
    fall = exact[0] - exact[-1]
    verdict = f"{system}'s loss is off by at most {max(gaps):.4f}, in a fall of {fall:.4f}."
    if not all(gap <= LOSSY_TOLERANCE * fall for gap in gaps):
        raise SystemExit(f"{verdict} It must be finite, and within {LOSSY_TOLERANCE:.0%} of that.")
    print(verdict)


def check_losses(runs: dict[str, list[Run]]) -> None:
    """Ends the program unless the exact systems agree, and the lossy ones stay near them."""
    lossy = [system for system in runs if _LOSSY_WORDS.intersection(system.split("-"))]
    exact = [run.losses for s in runs if s not in ("floor", *lossy) for run in runs[s]]
    if lossy and not exact:
        raise SystemExit(f"The losses of {', '.join(lossy)} need an exact system to compare with.")
    check_curves(exact)
    for system in lossy:
        _check_lossy(system, runs[system], exact[0])
