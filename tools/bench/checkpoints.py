"""Times the saving of GPT-2 124M on two ranks, and measures the memory of an export.

docs/performance.md has the method.
"""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import launch
import peers
import tables

SYSTEMS = ("deepspeed", "shardline", "shardline-async")
EXPORTS = ("124M", "774M")


def _run(python: Path, task: str, directory: str, ranks: int = 2) -> dict[str, Any]:
    result = launch.run(python, "checkpoints_rank.py", [task, directory], ranks=ranks)
    print(f"{task}: {result}", file=sys.stderr)
    return dict(result)


def _saves(runs: dict[str, list[dict[str, Any]]]) -> str:
    def rounds(system: str, key: str) -> list[float]:
        return [statistics.median(run[key]) for run in runs[system]]

    rival = statistics.median(rounds("deepspeed", "save"))
    rows = []
    for system in runs:
        save, *rest = (tables.spread(rounds(system, k), ".3f") for k in ("save", "lost", "load"))
        ratio = rival / statistics.median(rounds(system, "save"))
        rows.append([system, save, f"{ratio:.1f}", *rest])
    header = ["System", "In the call, s", "DeepSpeed's over that", "Lost in all, s", "Load, s"]
    return tables.table(header, rows)


def main() -> int:
    parser = peers.make_parser(__doc__, swap=True)
    parser.add_argument("--rounds", type=peers.positive, default=3)
    parser.add_argument("--exports", nargs="*", choices=EXPORTS, default=EXPORTS)
    args = parser.parse_args()
    python = peers.prepare(args.environment, args.wheel)
    args.swap.mkdir(parents=True, exist_ok=True)

    runs: dict[str, list[dict[str, Any]]] = {system: [] for system in SYSTEMS}
    for system in SYSTEMS * args.rounds:
        with tempfile.TemporaryDirectory(dir=args.swap) as directory:
            runs[system].append(_run(python, system, directory))
    exports = {}
    for size in args.exports:
        with tempfile.TemporaryDirectory(dir=args.swap) as directory:
            _run(python, f"make-{size}", directory)
            exports[size] = _run(python, "export", directory, ranks=1)

    print(_saves(runs), end="\n\n")
    for size, export in exports.items():
        peak, largest = export["peak"] / 2**20, export["largest"] / 2**20
        print(f"Exporting {size} takes {peak:.0f} MiB, {peak / largest:.2f} of its largest tensor.")
    peers.save_json(args.json, {"saves": runs, "exports": exports})
    return 0


if __name__ == "__main__":
    sys.exit(main())
