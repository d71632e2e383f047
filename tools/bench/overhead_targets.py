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
    return tables.spread(values, ".3g")


def _time_updates(trial: Trial, arguments: list[object]) -> list[Any]:
    python = trial.setup.python
    return [launch.run(python, "update_rank.py", arguments, ranks=1) for _ in range(trial.rounds)]


def update(trial: Trial) -> Outcome:
    runs = _time_updates(trial, [_UPDATED, 1, 5, *_UPDATE_BYTES])
    rates = {
        system: [size * _UPDATED / statistics.median(run[system]) / 1e9 for run in runs]
        for system, size in _UPDATE_BYTES.items()
    }
    peer, *ours = map(statistics.median, rates.values())
    target = Target(
        "The update's bytes/s over torch's fused AdamW", min(ours) / peer, "at least", 1
    )
    rows = [(system, _UPDATE_BYTES[system], _spread(values)) for system, values in rates.items()]
    table = tables.table(["System", "Bytes an element", "GB/s (range of rounds)"], rows)
    return Outcome([target], "The update", table, runs)


def eight_bit(trial: Trial) -> Outcome:
    """In tensors of 1M elements, since the peers make temporaries of a tensor's size."""
    ours, rivals = "shardline-8bit", ("shardline-fp32", "bitsandbytes", "torchao")
    systems = (*rivals, ours, "shardline-8bit-no-masters")
    runs = _time_updates(trial, [_UPDATED, 64, 3, *systems])
    times = {s: [1e9 * statistics.median(run[s]) / _UPDATED for run in runs] for s in systems}
    over = {s: statistics.median(times[s]) / statistics.median(times[ours]) for s in systems}
    targets = [
        Target("The 8-bit update's speed over the fp32 one", over[rivals[0]], "at least", 1),
        *(Target(f"The same over {peer}", over[peer], "over", 1) for peer in rivals[1:]),
    ]
    rows = [(system, _spread(times[system]), f"{over[system]:.2f}") for system in systems]
    header = ["System", "ns an element (range of rounds)", f"Time over {ours}'s"]
    return Outcome(targets, "The 8-bit update", tables.table(header, rows), runs)


def tensors(trial: Trial) -> Outcome:
    ours = ("shardline-3", "shardline-sharded-3")
    cases = [(system, _FEW) for system in ("floor", "ddp", *ours)]
    cases.append((ours[0], _MANY))
    runs: dict[tuple[str, int], list[Any]] = {case: [] for case in cases}
    for _ in range(trial.rounds):
        for case, done in runs.items():
            done.append(launch.run(trial.setup.python, "tensors_rank.py", list(case)))
    trained = [case for case in cases if case[0] != "floor" and case[1] == _FEW]
    report.check_curves([run["losses"] for case in trained for run in runs[case]])

    def each(case: tuple[str, int], name: str) -> list[float]:
        return [run[name] for run in runs[case]]

    def ratio(name: str, case: tuple[str, int], base: str) -> float:
        return statistics.median(each(case, name)) / statistics.median(each((base, _FEW), name))

    whole, sharded = (ratio("step", ("ddp", _FEW), system) for system in ours)
    growth = ratio("total", cases[-1], ours[0])
    targets = [
        Target("2,000 small tensors, a step's speed over DDP", whole, "over", 1),
        Target("The same with a persistence threshold of 0", sharded, "over", 1),
        Target("Cost in all of ten times the tensors", growth, "at most", 11),
    ]
    rows = [
        (case[0], f"{case[1]:,}", *(_spread(each(case, n)) for n in ("start", "step", "total")))
        for case in cases
    ]
    table = tables.table(["System", "Tensors", "Start, s", "Step, s", "In all, s"], rows)
    return Outcome(targets, "Small tensors", table, list(runs.items()))


def host(trial: Trial) -> Outcome:
    runs: dict[str, list[Any]] = {system: [] for system in ("floor", "fsdp2-3", "shardline-gloo-3")}
    for _ in range(trial.rounds):
        for system, done in runs.items():
            done.append(launch.run(trial.setup.python, "host_rank.py", [system]))
    report.check_curves([run["losses"] for s in runs if s != "floor" for run in runs[s]])
    times = {s: [[1e3 * run[key] for run in runs[s]] for key in ("host", "step")] for s in runs}
    ours, theirs = (statistics.median(times[s][0]) for s in ("shardline-gloo-3", "fsdp2-3"))
    target = Target("Llama's structure, FSDP2's host time over ours", theirs / ours, "over", 1)
    rows = [(system, *map(_spread, columns)) for system, columns in times.items()]
    table = tables.table(["System", "Host, ms (range of rounds)", "Step, ms"], rows)
    return Outcome([target], "The host's time", table, runs)


def _formula(stage: int, ranks: int) -> float:
    """Bytes a parameter in fp32 with Adam: 4 of weight, 4 of gradient and 8 of moments."""
    sharded = (0, 8, 12, 16)[stage]
    return 16 - sharded + sharded / ranks


def state(trial: Trial) -> Outcome:
    runs = {n: launch.run(trial.setup.python, "state_rank.py", [], ranks=n) for n in (2, 4, 8)}
    ratios = {
        ranks: [
            (result["held"] / _formula(stage, ranks), result["resident"] / _formula(stage, ranks))
            for stage, result in enumerate(stages)
        ]
        for ranks, stages in runs.items()
    }
    worst = max(abs(held - 1) for row in ratios.values() for held, _ in row)
    target = Target("Counted state off the stage's formula, at worst", worst, "at most", 0.1)
    rows = [[n, *(f"{a:.2f} ({b:.2f})" for a, b in row)] for n, row in ratios.items()]
    table = tables.table(["Ranks", *(f"Stage {stage}" for stage in range(4))], rows)
    return Outcome([target], "Model state", table, runs)


def endurance(trial: Trial) -> Outcome:
    samples = launch.run(trial.setup.python, "endurance_rank.py", [])
    early, late = samples[1], samples[-1]  # The first one has the warm-up.
    handles = max(late[key] - early[key] for key in ("descriptors", "threads"))
    slowing = late["over_floor"] / early["over_floor"]
    targets = [
        Target("From step 400 to 2,000, MiB gained", late["mib"] - early["mib"], "at most", 2),
        Target("Descriptors or threads gained", handles, "at most", 0),
        Target("Step over the floor, at the end over at 400", slowing, "at most", 1.05),
    ]
    columns = {
        "Step": "{step:,.0f}",
        "MiB": "{mib:.1f}",
        "Descriptors": "{descriptors:.0f}",
        "Threads": "{threads:.0f}",
        "Step, ms": "{ms:.1f}",
        "Over the floor": "{over_floor:.2f}",
    }
    rows = [[cell.format(**sample) for cell in columns.values()] for sample in samples[1::2]]
    return Outcome(targets, "A long run", tables.table(list(columns), rows), samples)
