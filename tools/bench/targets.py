"""Measures the speed and memory targets. With --write it updates the manual's tables and chart.

docs/performance.md has the methods. Leave the machine idle while it runs.
"""

import os
from pathlib import Path

import chart
import overhead_targets
import peers
import tables
import training_targets
from measure import Setup
from target import Outcome, Trial

PARTS = {
    part.__name__: part
    for part in (
        training_targets.short,
        training_targets.tcmalloc,
        training_targets.long,
        overhead_targets.update,
        overhead_targets.eight_bit,
        overhead_targets.tensors,
        overhead_targets.host,
        overhead_targets.state,
        overhead_targets.endurance,
    )
}
_PARTS_HELP = (
    "all by default. The first three train GPT-2 on 128 tokens, with tcmalloc and on 1,024 tokens, "
    "and take about ten minutes each; the rest take a minute or two"
)
_DEBIAN_TCMALLOC = "/usr/lib/x86_64-linux-gnu/libtcmalloc_minimal.so.4"


def _summary(outcomes: list[Outcome]) -> str:
    rows = [target.cells() for outcome in outcomes for target in outcome.targets]
    return tables.table(["Measure", "Target", "Measured", "Verdict"], rows)


def _write(outcome: Outcome) -> None:
    docs = Path(os.environ["BUILD_WORKSPACE_DIRECTORY"], "docs")
    page = tables.replace((docs / "performance.md").read_text(), outcome.heading, outcome.table)
    (docs / "performance.md").write_text(page)
    (docs / "speed.svg").write_text(chart.chart(page))
    print(f"Wrote performance.md and speed.svg in {docs}\n")


def main() -> None:
    parser = peers.make_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help=_PARTS_HELP)
    parser.add_argument(
        "--rounds", type=peers.positive, default=3, help="the manual's figures are of 3"
    )
    parser.add_argument(
        "--steps", type=peers.positive, default=3, help="timed steps of GPT-2 in each round"
    )
    parser.add_argument(
        "--tcmalloc", type=peers.user_path, default=_DEBIAN_TCMALLOC, help="the library to preload"
    )
    parser.add_argument("--write", action="store_true", help="into docs/")
    args = parser.parse_args()
    if "tcmalloc" in args.parts and not args.tcmalloc.is_file():
        parser.error(f"{args.tcmalloc} does not exist; Debian's libtcmalloc-minimal4 has tcmalloc")

    python = peers.prepare(args.environment, args.wheel)
    trial = Trial(Setup(python, 128, args.steps, args.tcmalloc, peers.default_swap()), args.rounds)
    outcomes = {}
    for name in args.parts:
        outcomes[name] = outcome = PARTS[name](trial)
        print(f"{outcome.heading}\n\n{outcome.table}\n", flush=True)
        peers.save_json(args.json, outcomes)
        if args.write:
            _write(outcome)
    print(_summary(list(outcomes.values())))


if __name__ == "__main__":
    main()
