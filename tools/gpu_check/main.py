"""Checks Shardline on this machine's GPUs, and prints a table that is fit for a bug report.

It needs Python 3.12 with torch, and installs nothing. It fails if a row fails or did not run.
"""

import argparse
import dataclasses
import json
import math
import signal
import sys
import tempfile
import time
from pathlib import Path

import checks
from bundle import Bundle
from rows import Row, table, verdict


def _seconds(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError("it must be a positive number of seconds")
    return float(text)


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpu_check.pyz", description=__doc__)
    choose = parser.add_mutually_exclusive_group().add_argument
    choose("--quick", action="store_true", help="only what users do, in two minutes")
    choose("--only", nargs="+", choices=checks.names(), metavar="PART", help="see --list")
    add = parser.add_argument
    add("--list", action="store_true", help="print the parts and their seconds, and run nothing")
    add("--logs", type=Path, help="a directory for each program's output")
    add("--json", type=Path, help="a file for the table, which is written after each row")
    add("--timeout", type=_seconds, help="seconds for each part, instead of its own")
    add("--total", type=_seconds, help="seconds for the whole command")
    add(
        "--rehearse",
        action="store_true",
        help="try the command itself, on simulated GPUs and tiny sizes, with no speed targets",
    )
    return parser


def _run(
    bundle: Bundle, parts: list[checks.Part], end: float, machine: str, file: Path | None
) -> list[Row]:
    rows: list[Row] = []

    def save(waiting: list[checks.Part]) -> None:
        """A command that is killed leaves a file that says what it had not finished."""
        if file:
            unfinished = [Row(part.name, "not run", "the command was ended") for part in waiting]
            listed = list(map(dataclasses.asdict, rows + unfinished))
            file.write_text(json.dumps({"machine": machine, "rows": listed}, indent=1))

    def emit(row: Row) -> None:
        lines = [f"{row.outcome}: {row.name}: {row.result}", *row.details.splitlines()]
        print("   " + "\n      ".join(lines), file=sys.stderr, flush=True)
        rows.append(row)
        save(waiting)

    save(waiting := list(parts))
    while waiting:
        part, began = waiting[0], time.monotonic()
        bundle.deadline = min(began + part.seconds, end)
        print(f"== {part.name}", file=sys.stderr, flush=True)
        if bundle.has_time():
            part.run(bundle, emit)
        else:
            emit(Row(part.name, "not run", "no time was left"))
        print(f"   {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True)
        del waiting[0]
        save(waiting)
    return rows


def main() -> int:
    began = time.monotonic()
    args = (parser := _make_parser()).parse_args()
    parts = checks.select(args.only) if args.only else checks.PARTS
    if args.quick:
        parts, args.total = [checks.QUICK], args.total or args.timeout or checks.QUICK.seconds
    if args.timeout or args.quick:
        parts = [dataclasses.replace(part, seconds=args.timeout or args.total) for part in parts]
    if args.list:
        print("\n".join(f"{part.name:<19}{part.seconds:4.0f} s  {part.summary}" for part in parts))
        return 0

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
            bundle = Bundle(Path(sys.argv[0]), Path(scratch), logs, args.rehearse)
            for number in (signal.SIGINT, signal.SIGTERM):  # The table is still printed.
                signal.signal(number, lambda *_: bundle.stopped.set())
            machine = bundle.probe()
        except (OSError, RuntimeError) as error:
            print(f"gpu_check: {error}", file=sys.stderr)
            return 2
        rows = _run(bundle, parts, began + (args.total or math.inf), machine, args.json)

    good, sentence = verdict(rows)
    print(f"\n{machine}\n\n{table(rows)}\n\n{sentence}", flush=True)
    print(f"The programs' output is in {logs}", file=sys.stderr)
    return 0 if good else 1
