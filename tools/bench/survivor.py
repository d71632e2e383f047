"""Kills one of two replicas under torchft again and again, and follows the other's progress.

Each replica has two ranks that shard a small Llama over Gloo, with Shardline or with FSDP2.
"""

import argparse
import contextlib
import ctypes
import dataclasses
import itertools
import json
import os
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import launch
import peers
import tables
from recovery_report import Curves, plot_progress
from target import Target

SYSTEMS = {"shardline": "Shardline", "fsdp2": "FSDP2"}
_START_S = 300
_PR_SET_PDEATHSIG = 1

Processes = list[subprocess.Popen[bytes]]


@dataclasses.dataclass(frozen=True)
class Run:
    """Times are seconds since the replicas' third step together."""

    times: list[float]  # Of the survivor's steps.
    replicas: list[int]  # Whose batches counted in each.
    losses: list[float]
    kills: list[float]

    def gaps(self) -> list[float]:
        """From each step to the next. The last ends with the first step after the run's end."""
        return [later - earlier for earlier, later in itertools.pairwise([0.0, *self.times])]

    def steps(self, duration_s: float) -> int:
        return sum(moment <= duration_s for moment in self.times)

    def rejoins(self) -> int:
        return sum(later > earlier for earlier, later in itertools.pairwise(self.replicas))


class Cluster(contextlib.ExitStack):
    """A lighthouse and two replicas, which end with the block or with this process."""

    def __init__(self, python: Path, system: str, args: argparse.Namespace) -> None:
        super().__init__()
        self._python, self._system, self._args = python, system, args
        self._directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._log = self.enter_context((self._directory / "log").open("w"))
        self._port = launch.environment(python, None, 1)["MASTER_PORT"]
        self._running: dict[int, Processes] = {}
        self.callback(self._kill_all)

    def _spawn(
        self, arguments: list[object], environment: dict[str, str]
    ) -> subprocess.Popen[bytes]:
        script = Path(__file__).with_name("survivor_rank.py")
        return subprocess.Popen(
            list(map(str, [self._python, script, *arguments])),
            env=environment | {"RUST_LOG": "warn"},
            stdout=self._log,
            stderr=self._log,
            preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),  # noqa: PLW1509
        )

    def start_lighthouse(self) -> None:
        arguments: list[object] = ["lighthouse", self._port, self._args.heartbeat_timeout]
        self._running[-1] = [self._spawn(arguments, launch.environment(self._python, None, 1))]

    def start(self, replica: int) -> None:
        common = launch.environment(self._python, None, 2) | {
            "TORCHFT_LIGHTHOUSE": f"http://127.0.0.1:{self._port}",
            "REPLICA_GROUP_ID": str(replica),
            "NUM_REPLICA_GROUPS": "2",
        }
        file = self._directory / f"steps{replica}"
        file.touch()
        arguments = [self._system, self._args.layers, self._args.timeout, file]
        self._running[replica] = [
            self._spawn(arguments, common | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"
        ]

    def kill(self, key: int) -> None:
        for process in self._running[key]:
            process.kill()
        for process in self._running.pop(key):
            process.wait()

    def _kill_all(self) -> None:
        for key in list(self._running):
            self.kill(key)

    def steps(self) -> list[list[float]]:
        """The survivor's, each with its time, number, replicas and loss."""
        return list(map(json.loads, (self._directory / "steps0").read_text().split("\n")[:-1]))

    def pause(self, deadline: float) -> None:
        """Raises if a process has ended by itself, or at the deadline."""
        time.sleep(0.25)
        ended = any(p.poll() is not None for own in self._running.values() for p in own)
        if ended or time.monotonic() > deadline:
            output = (self._directory / "log").read_text()[-6000:]
            raise RuntimeError(f"{self._system} has {'failed' if ended else 'stalled'}:\n{output}")


def measure(python: Path, system: str, args: argparse.Namespace) -> Run:
    with Cluster(python, system, args) as cluster:
        cluster.start_lighthouse()
        cluster.start(0)
        cluster.start(1)
        deadline = time.monotonic() + _START_S
        while len(together := [step for step in cluster.steps() if step[2] == 2]) < 3:
            cluster.pause(deadline)
        origin, kills = together[2][0], list[float]()
        deadline = origin + args.duration + _START_S
        while cluster.steps()[-1][0] < origin + args.duration:
            cluster.pause(deadline)
            now = time.monotonic() - origin
            if (len(kills) + 0.25) * args.kill_every <= now < args.duration:
                kills.append(now)
                cluster.kill(1)
                cluster.start(1)
        steps = [step for step in cluster.steps() if step[0] > origin]
    times, _, replicas, losses = map(list, zip(*steps, strict=True))
    return Run([moment - origin for moment in times], list(map(int, replicas)), losses, kills)


def report(runs: dict[str, Run], duration_s: float) -> str:
    header = ["System", "Steps", "Replicas' batches", "Step of both, s", "Longest pause, s"]
    rows = []
    for system, run in runs.items():
        steps, gaps = run.steps(duration_s), run.gaps()
        of_both = [gap for gap, count in zip(gaps, run.replicas, strict=True) if count == 2]
        times = (f"{seconds:.2f}" for seconds in (statistics.median(of_both or [0]), max(gaps)))
        ends = f"{run.rejoins()} of {len(run.kills)}", f"{run.losses[-1]:.2f}"
        rows.append([SYSTEMS[system], steps, sum(run.replicas[:steps]), *times, *ends])
    ours, theirs = runs["shardline"], runs["fsdp2"]
    ratio = ours.steps(duration_s) / max(1, theirs.steps(duration_s))
    targets = [
        Target("The survivor's longest time for a step, s", max(ours.gaps()), "at most", 5),
        Target("Its steps over those of FSDP2", ratio, "over", 1),
        # A survivor that stayed alone would step faster.
        Target("Kills that no rejoin followed", len(ours.kills) - ours.rejoins(), "at most", 0),
    ]
    verdicts = tables.table(["Measure", "Target", "Result", ""], map(Target.cells, targets))
    return f"{tables.table([*header, 'Rejoins', 'Last loss'], rows)}\n\n{verdicts}"


def plot(runs: dict[str, Run], duration_s: float) -> str:
    curves: Curves = {
        SYSTEMS[system]: [(at, n) for n, at in enumerate([0.0, *run.times]) if at <= duration_s]
        for system, run in runs.items()
    }
    title = "Steps of the surviving replica. At each dashed line, the other is killed"
    return plot_progress(title, curves, runs["shardline"].kills, duration_s, {})


def main() -> None:
    parser = peers.make_parser(__doc__)
    page = Path(os.environ.get("BUILD_WORKSPACE_DIRECTORY", "."), "docs/replicas.svg")
    parser.add_argument("--svg", type=peers.user_path, default=page, help="for the picture")
    for flag, default, meaning in (
        ("--duration", 300, "the seconds that each system trains"),
        ("--kill-every", 60, "the seconds between kills. The first comes after a quarter of them"),
        ("--heartbeat-timeout", 2, "the seconds after which the lighthouse gives a replica up"),
        ("--timeout", 30, "the seconds after which a transfer between replicas has failed"),
        ("--layers", 4, "of the Llama, which is 512 wide"),
    ):
        parser.add_argument(flag, type=peers.positive, default=default, help=meaning)
    args = parser.parse_args()
    python = peers.prepare(args.environment, args.wheel)
    runs = {}
    for system in SYSTEMS:
        runs[system] = measure(python, system, args)
        peers.save_json(args.json, runs)
    print(report(runs, args.duration))
    args.svg.write_text(plot(runs, args.duration))


if __name__ == "__main__":
    main()
