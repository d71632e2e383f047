"""Checks Shardline on this machine's GPUs, and prints a table. It fails if any row does.

It needs Python 3.12 with torch, and compute-sanitizer on the PATH. It installs nothing.
"""

import argparse
import dataclasses
import json
import sys
import tempfile
from pathlib import Path

import checks
from bundle import Bundle
from rows import table


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu_check.pyz", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=checks.ALL, default=list(checks.ALL))
    parser.add_argument("--logs", type=Path, help="a directory for each program's output")
    parser.add_argument("--json", type=Path, help="a file for the table")
    parser.add_argument(
        "--timeout", type=float, default=1800, help="seconds for each program (1800)"
    )
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="try the command itself, on simulated GPUs and tiny sizes, with no speed targets",
    )
    args = parser.parse_args()
    if not 0 < args.timeout < 1e6:
        parser.error("--timeout must be positive")

    try:
        flag = "--json"
        if args.json:
            args.json.open("a").close()
        flag = "--logs"
        logs = args.logs or Path(tempfile.mkdtemp(prefix="gpu_check-"))
        logs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"{flag}: {error}")

    with tempfile.TemporaryDirectory() as scratch:
        try:
            bundle = Bundle(Path(sys.argv[0]), Path(scratch), logs, args.timeout, args.rehearse)
            machine = bundle.probe()
        except (OSError, RuntimeError) as error:
            print(f"gpu_check: {error}", file=sys.stderr)
            return 2
        rows = []
        for name in dict.fromkeys(args.only):
            print(f"== {name}", file=sys.stderr, flush=True)
            for row in checks.ALL[name](bundle):
                print(f"   {row.outcome}: {row.name}: {row.result}", file=sys.stderr, flush=True)
                rows.append(row)

    print(f"\n{machine}\n\n{table(rows)}\n\nThe programs' output is in {logs}")
    if args.json:
        report = {"machine": machine, "rows": list(map(dataclasses.asdict, rows))}
        args.json.write_text(json.dumps(report, indent=1))
    return 1 if any(row.outcome == "FAIL" for row in rows) else 0
