"""`shardline doctor --train`. Without that flag, the command is the native program's."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from shardline._cli.plan import positive
from shardline._doctor import supervisor
from shardline._doctor.catalog import BY_NAME, SCENARIOS
from shardline._doctor.report import Report, Row


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="try what this machine offers, and with --train whether training works",
        description="Trains small models on every GPU, and compares them with plain PyTorch. "
        "For several hosts, start it with torchrun, srun or mpirun.",
        epilog="example: shardline doctor --train --only trainer lora",
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument
    names = list(BY_NAME)
    add("--train", action="store_true", required=True)
    add("--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    add("--ranks", type=positive, metavar="N", help="default: one for each GPU, or two on the CPU")
    add("--directory", type=Path, default=".", help="for a checkpoint and swap files; default: .")
    timeout = "for all of it; default: 120, and 15 for each further rank, up to 600"
    add("--timeout", type=positive, metavar="SECONDS", help=timeout)
    add("--json", action="store_true", help="print the report as JSON")


def _run(args: argparse.Namespace) -> int:
    def show_progress(row: Row) -> None:
        print(f"{row.name}: {row.outcome}", file=sys.stderr, flush=True)

    def show(report: Report) -> None:
        print(json.dumps(report.facts(), indent=1) if args.json else report.text(), flush=True)

    scenarios = [scenario for scenario in SCENARIOS if scenario.name in args.only]
    options = supervisor.Options(scenarios, args.directory, args.ranks, args.timeout)
    return 0 if supervisor.check(options, show_progress, show) else 1
