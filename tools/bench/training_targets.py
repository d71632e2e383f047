"""The targets that are measured on GPT-2 124M."""

import dataclasses
from typing import Any

import measure
import report
from target import Outcome, Target, Trial

_OURS, _COPYING, _GLOO = "shardline-3", "shardline-copying-3", "shardline-gloo-3"
_PEERS = ["ddp", "deepspeed-2", "deepspeed-3", "fsdp2-3"]

Runs = dict[str, list[measure.Run]]


def _compare(trial: Trial, systems: list[str], **changes: Any) -> Runs:
    setup = dataclasses.replace(trial.setup, **changes)
    runs = measure.compare(["floor", *systems], setup, trial.rounds)
    report.check_losses(runs)
    return runs


def short(trial: Trial) -> Outcome:
    runs = _compare(trial, [*_PEERS, _OURS, _COPYING, _GLOO], preload=None)
    seconds, mib = report.seconds(runs), report.mib(runs)
    ours, rival = seconds[_OURS], min(seconds["deepspeed-3"], seconds["fsdp2-3"])
    over_gloo = rival / seconds[_GLOO]
    memory = mib[_OURS] / min(mib[peer] for peer in _PEERS)
    targets = [
        Target("Step over the floor, 128 tokens", ours / seconds["floor"], "at most", 1.1),
        Target("Speed over DDP", seconds["ddp"] / ours, "at least", 1.3),
        Target("With Gloo alone, speed over DeepSpeed and FSDP2", over_gloo, "at least", 1.5),
        Target("Memory over the smallest peer's", memory, "at most", 0.6),
        Target("With Gloo alone, speed over DDP", seconds["ddp"] / seconds[_GLOO], "at least", 1.1),
        Target("With Gloo alone, memory over DDP's", mib[_GLOO] / mib["ddp"], "at most", 0.7),
        Target(
            "Copying, step over the floor", seconds[_COPYING] / seconds["floor"], "at most", 1.15
        ),
    ]
    return Outcome(targets, "Stage 3", report.table(runs), runs)


def tcmalloc(trial: Trial) -> Outcome:
    runs = _compare(trial, [*_PEERS, _OURS])
    seconds = report.seconds(runs)
    lead = min(seconds[peer] for peer in _PEERS) / seconds[_OURS]
    target = Target("With tcmalloc, speed over the fastest peer", lead, "over", 1)
    return Outcome([target], "With tcmalloc", report.table(runs), runs)


def long(trial: Trial) -> Outcome:
    runs = _compare(trial, ["ddp", _OURS], preload=None, tokens=1024)
    seconds = report.seconds(runs)
    cost = seconds[_OURS] / seconds["floor"]
    target = Target("Step over the floor, 1,024 tokens", cost, "at most", 1.02)
    return Outcome([target], "With 1,024 tokens", report.table(runs), runs)
