"""The planner's benchmarks: stage 3 over a slow link, with four accumulation steps.

docs/performance.md has the method. It needs `ip`, `tc`, a C++ compiler and user namespaces.
"""

import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import launch
import peers
import tables
from measure import MemoryWatch
from report import LOSS_TOLERANCE
from slow_link import SlowLink, rate_for

PARAMETERS, ACCUMULATION_STEPS = 124_439_808, 4
PASSES = ("keep", "defer", "prefetch", "reduce", "order", "gather", "recompute")
BUDGETS_MIB = (1750, 2000, 2250, 2500, 2750)
PARTS = {
    "peers": [
        *("deepspeed", "fsdp2", "deepspeed-tuned", "fsdp2-tuned"),
        *("unplanned", "eager", "compiled"),
    ],
    "passes": ["compiled", *(f"without-{name}" for name in PASSES)],
    "budgets": [f"budget-{mib}" for mib in BUDGETS_MIB],
}

Runs = dict[str, list[dict[str, Any]]]


def _measure(python: Path, link: SlowLink, system: str, steps: int) -> dict[str, Any]:
    watch = MemoryWatch(sampling_s=0.05, idle_s=0.2)
    run = launch.run(python, "planned_rank.py", [system, steps], pause=watch, enter=link.enter)
    result: dict[str, Any] = run | {
        "seconds": statistics.median(run["seconds"]),
        "mib": watch.peak_mib,
    }
    print(f"{system}: {result}", file=sys.stderr)
    return result


def _median(runs: Runs, system: str, key: str = "seconds") -> float:
    return float(statistics.median(run[key] for run in runs[system]))


def _step(runs: Runs, system: str) -> str:
    return tables.spread([run["seconds"] for run in runs[system]])


def _table(runs: Runs, systems: list[str], columns: dict[str, Callable[[str], str]]) -> str:
    rows = [[s, _step(runs, s), *(cell(s) for cell in columns.values())] for s in systems]
    return tables.table(["System", "Step, s (range of rounds)", *columns], rows)


def _tables(runs: Runs, parts: list[str]) -> list[str]:
    def speed_over(*rivals: str) -> Callable[[str], str]:
        return lambda s: f"{min(_median(runs, r) for r in rivals) / _median(runs, s):.2f}"

    def ratio(key: str, base: str) -> Callable[[str], str]:
        return lambda s: f"{statistics.median(run[key] / run[base] for run in runs[s]):.2f}"

    def memory(system: str) -> str:
        return f"{max(run['mib'] for run in runs[system]):,.0f}"

    columns: dict[str, dict[str, Callable[[str], str]]] = {
        "peers": {
            "Speed over the faster default": speed_over("deepspeed", "fsdp2"),
            "Over the faster tuned": speed_over("deepspeed-tuned", "fsdp2-tuned"),
            "MiB": memory,
        },
        "passes": {"Speed over all passes": speed_over("compiled"), "MiB": memory},
        "budgets": {
            "Peak of a rank, MiB": lambda s: f"{max(run['peak'] for run in runs[s]) / 2**20:,.0f}",
            "Predicted over measured memory": ratio("predicted_bytes", "peak"),
            "Predicted over measured time": ratio("predicted_seconds", "seconds"),
        },
    }
    return [_table(runs, PARTS[part], columns[part]) for part in parts]


def main() -> int:
    parser = peers.make_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=peers.positive, default=3)
    parser.add_argument("--steps", type=peers.positive, default=1, help="timed steps in each round")
    args = parser.parse_args()

    python = peers.prepare(args.environment, args.wheel)
    link = SlowLink()
    floor = _measure(python, link, "floor", args.steps)["seconds"]
    link.limit(rate := rate_for(PARAMETERS, ACCUMULATION_STEPS, floor))
    runs: Runs = {system: [] for part in args.parts for system in PARTS[part]}
    for _ in range(args.rounds):
        for system, done in runs.items():
            done.append(_measure(python, link, system, args.steps))
            peers.save_json(args.json, runs)

    print(f"The floor is {floor:.2f} s, and the link {rate / 1e6:.0f} MB/s.")
    print("", *_tables(runs, args.parts), sep="\n\n")
    curves = [run["losses"] for done in runs.values() for run in done]
    spread = max(max(step) / min(step) - 1 for step in zip(*curves, strict=False))
    print(f"\nThe systems' losses differ by at most {spread:.1e}, relatively.")
    return 0 if spread <= LOSS_TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
