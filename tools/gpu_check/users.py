"""Runs the scenarios of `shardline doctor --train`. Its argument is "all" or "quick"."""

import sys
from pathlib import Path

import child
from rows import Row

from shardline._doctor import machine, report, supervisor
from shardline._doctor.catalog import BY_NAME, KILLED_RANK, SCENARIOS, Scenario

# For the last scenario's end, and the clean-up.
_SPARE_S = 5


def run(ranks: int, scenarios: list[Scenario], seconds: float) -> None:
    def show(row: report.Row) -> None:
        name = f"users, {ranks} rank(s): {row.name}"
        child.report(Row(name, row.outcome, row.result, row.details))

    options = supervisor.Options(scenarios, Path(), ranks, max(seconds - _SPARE_S, 1))
    supervisor.check(options, show, lambda _: None)


def main(extent: str) -> None:
    gpus = machine.count_gpus()
    if gpus != 1:
        run(gpus or 2, list(SCENARIOS), child.seconds_left())
        return
    # One rank is what the card's owner runs, and only two show what ranks do to each other.
    quick = extent == "quick"
    alone = [scenario for scenario in SCENARIOS if scenario != KILLED_RANK]
    run(1, alone, child.seconds_left() * (0.8 if quick else 0.5))
    run(2, [BY_NAME["stage3"], KILLED_RANK] if quick else list(SCENARIOS), child.seconds_left())


if __name__ == "__main__":
    main(sys.argv[1])
