"""Turns the training benchmark's runs into a Markdown table of ratios."""

import statistics

from measure import Run

LOSS_TOLERANCE = 2e-3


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


def table(runs: dict[str, list[Run]]) -> str:
    rounds = {s: [statistics.median(run.seconds) for run in all_] for s, all_ in runs.items()}
    seconds = {system: statistics.median(values) for system, values in rounds.items()}
    mib = {system: max(run.mib for run in all_) for system, all_ in runs.items()}
    peers = [system for system in runs if _family(system) in ("ddp", "deepspeed", "fsdp2")]

    lines = [
        "| System | Step, s (range of rounds) | Over the floor | Speed over the faster rival "
        "| MiB | Over the smallest peer |",
        "|---|---|---|---|---|---|",
    ]
    for system in runs:
        floor = f"{seconds[system] / seconds['floor']:.2f}" if "floor" in runs else ""
        speed = memory = ""
        if _family(system) == "shardline" and peers:
            memory = f"{mib[system] / min(mib[peer] for peer in peers):.2f}"
            if rivals := _rivals(system, peers):
                speed = f"{min(seconds[rival] for rival in rivals) / seconds[system]:.2f}"
        step = f"{seconds[system]:.2f} ({min(rounds[system]):.2f}-{max(rounds[system]):.2f})"
        lines.append(f"| {system} | {step} | {floor} | {speed} | {mib[system]:,.0f} | {memory} |")
    return "\n".join(lines)


def loss_spread(runs: dict[str, list[Run]]) -> float:
    """The largest relative difference between two training systems' losses at one step."""
    curves = [run.losses for system, all_ in runs.items() if system != "floor" for run in all_]
    return max((max(step) / min(step) - 1 for step in zip(*curves, strict=True)), default=0.0)
