"""Fine-tunes distilgpt2 with each lossy option, and compares held-out losses with exact training's.

docs/performance.md has the method. Each run leaves a file in --results, and is not made again.
The table and the plot, curves.svg, are of all the runs that are there.
"""

import json
import sys
from pathlib import Path

import curves_report
import launch
import peers
from curves_variants import VARIANTS


def _read(directory: Path) -> curves_report.Results:
    paths = {name: directory / f"{name}.json" for name in VARIANTS}
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    if len({(result["text"], *result["steps"]) for result in results.values()}) > 1:
        raise SystemExit(f"The runs in {directory} differ in their text or their steps.")
    needed = {"exact", *(VARIANTS[name].baseline or name for name in results)}
    if missing := sorted(needed - results.keys()):
        raise SystemExit(f"The comparison needs --runs {' '.join(missing)} too.")
    return results


def main() -> None:
    parser = peers.make_parser(__doc__)
    parser.add_argument("--results", type=peers.user_path, required=True, help="a directory")
    parser.add_argument("--runs", nargs="*", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--steps", type=peers.positive, default=300)
    args = parser.parse_args()
    python = peers.prepare(args.environment, args.wheel)
    args.results.mkdir(parents=True, exist_ok=True)
    for name in args.runs:
        if not (path := args.results / f"{name}.json").exists():
            variant = VARIANTS[name]
            arguments = [json.dumps(variant.config()), variant.seed, args.steps]
            result = launch.run(python, "curves_rank.py", arguments, ranks=variant.ranks)
            peers.save_json(path, result)
            print(f"{name}: {result['losses']}", file=sys.stderr)

    results = _read(args.results)
    peers.save_json(args.json, results)
    (args.results / "curves.svg").write_text(curves_report.plot(results))
    print(curves_report.table(results))
    if missed := curves_report.missed(results):
        raise SystemExit(f"Not within {curves_report.TOLERANCE:.1%}: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
