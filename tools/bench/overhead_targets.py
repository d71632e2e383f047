"""The targets that single out one cost, each on a model of its own."""

import statistics
from typing import Any

import launch
import report
import tables
from target import Outcome, Target, Trial

_FEW, _MANY = 2000, 20000
_UPDATED = 2**26
# The gradient is read. The moments and the fp32 weight are read and written; an fp16 one, written.
_UPDATE_BYTES = {"torch": 28, "shardline-fp32": 28, "shardline-fp16": 30}


def _spread(values: list[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g}-{max(values):.3g})"


def update(trial: Trial) -> Outcome:
    arguments: list[object] = [_UPDATED, 5 * trial.rounds]
    seconds = launch.run(trial.setup.python, "update_rank.py", arguments, ranks=1)
    rates = {
        system: [size * _UPDATED / value / 1e9 for value in seconds[system]]
        for system, size in _UPDATE_BYTES.items()
    }
    peer, *ours = map(statistics.median, rates.values())
    target = Target("The update's bytes/s over torch's fused AdamW", min(ours) / peer, "at least", 1)
    rows = [(system, _UPDATE_BYTES[system], _spread(values)) for system, values in rates.items()]
    table = tables.table(["System", "Bytes an element", "GB/s (range)"], rows)
    return Outcome([target], "The update", table, seconds)


def tensors(trial: Trial) -> Outcome:
    cases = [(system, _FEW) for system in ("floor", "ddp", "shardline-3", "shardline-sharded-3")]
    cases.append(("shardline-3", _MANY))
    runs: dict[tuple[str, int], list[Any]] = {case: [] for case in cases}
    for _ in range(trial.rounds):
        for case, done in runs.items():
            done.append(launch.run(trial.setup.python, "tensors_rank.py", list(case)))
    trained = [case for case in cases if case[0] != "floor" and case[1] == _FEW]
    report.check_curves([run["losses"] for case in trained for run in runs[case]])

    def each(case: tuple[str, int], name: str) -> list[float]:
        return [run[name] for run in runs[case]]

    def ratio(name: str, case: tuple[str, int]) -> float:
        return statistics.median(each(case, name)) / statistics.median(each(cases[2], name))

    targets = [
        Target("2,000 small tensors, speed over DDP", ratio("step", cases[1]), "over", 1),
        Target("Cost of ten times the tensors", ratio("total", cases[-1]), "at most", 11),
    ]
    rows = [
        (case[0], f"{case[1]:,}", *(_spread(each(case, n)) for n in ("start", "step", "total")))
        for case in cases
    ]
    table = tables.table(["System", "Tensors", "Start, s", "Step, s", "In all, s"], rows)
    return Outcome(targets, "Small tensors", table, list(runs.items()))


def _formula(stage: int, ranks: int) -> float:
    """Bytes a parameter in fp32 with Adam: 4 of weight, 4 of gradient and 8 of moments."""
    sharded = (0, 8, 12, 16)[stage]
    return 16 - sharded + sharded / ranks


def state(trial: Trial) -> Outcome:
    runs = {n: launch.run(trial.setup.python, "state_rank.py", [], ranks=n) for n in (2, 4, 8)}
    rows, worst = [], 0.0
    for ranks, stages in runs.items():
        cells = [str(ranks)]
        for stage, result in enumerate(stages):
            held, resident = (result[name] / _formula(stage, ranks) for name in ("held", "resident"))
            worst = max(worst, held)
            cells.append(f"{held:.2f} ({resident:.2f})")
        rows.append(cells)
    target = Target("Model state over the stage's formula, at worst", worst, "at most", 1.1)
    table = tables.table(["Ranks", *(f"Stage {stage}" for stage in range(4))], rows)
    return Outcome([target], "Model state", table, runs)


def endurance(trial: Trial) -> Outcome:
    samples = launch.run(trial.setup.python, "endurance_rank.py", [])
    early, late = samples[1], samples[-1]  # The first one has the warm-up.
    targets = [
        Target(f"After 2,000 steps, {what} over that at 400", late[key] / early[key], "at most", top)
        for what, key, top in (
            ("memory", "mib", 1.01),
            ("the number of descriptors", "descriptors", 1),
            ("step time", "over_floor", 1.05),
        )
    ]
    rows = [
        (f"{s['step']:,}", f"{s['mib']:.1f}", s["descriptors"], s["threads"], f"{s['over_floor']:.2f}")
        for s in samples[1::2]
    ]
    table = tables.table(["Step", "MiB", "Descriptors", "Threads", "Step over the floor"], rows)
    return Outcome(targets, "A long run", table, samples)
