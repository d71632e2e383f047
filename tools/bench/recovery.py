"""Kills one of two hosts again and again, and counts the steps that training keeps.

Shardline goes on from snapshots in memory, and DeepSpeed from checkpoints. Each host is a network
namespace with one rank, the rendezvous is on a third, and a replacement starts at each kill.
"""

import argparse
import contextlib
import json
import math
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import peers
import recovery_report
import tables
from backend_network import Network, address  # type: ignore[import-not-found]
from host_cluster import Cluster  # type: ignore[import-not-found]
from recovery_report import Event, Run

_SCRIPT = Path(__file__).absolute().with_name("recovery_rank.py")
_STEPS_BEFORE_A_KILL = 8
_PATIENCE_S = 600
_LOSS_TOLERANCE = 0.01
_COMPARED_STEPS = 20  # Two systems round differently, and drift apart later.
# torchrun notices a dead host as soon as it safely can.
_TORCHRUN_TIMES = "keep_alive_interval=1,keep_alive_max_attempt=3,last_call_timeout=1,is_host=0"


class _Job:
    """Two hosts that train, from its creation on."""

    def __init__(
        self, cluster: Cluster, python: Path, arguments: list[object], directory: Path, kills: int
    ) -> None:
        self._cluster, self._python = cluster, python
        self._restarts = 2 * kills
        self._arguments = [*arguments, directory]
        self._events = directory / "events"
        cluster.start(cluster.outside, [python, "-m", "shardline", "rendezvous"], {})
        self.run = Run(launched=0)
        self.wait_until(lambda: "serving" in cluster.log(cluster.outside))
        self.run.launched = time.monotonic()
        for host in (0, 1):
            self._start(host)

    def _start(self, host: int) -> None:
        variables = {"PATH": f"{self._python.parent}:{os.environ['PATH']}", "DS_ACCELERATOR": "cpu"}
        endpoint = self._cluster.endpoint
        if self._arguments[0] == "shardline":
            launcher = f"shardline run --num_nodes=2 --rdzv_endpoint={endpoint} --no_local_rank"
        else:
            launcher = (
                f"torch.distributed.run --nnodes=2 --max-restarts={self._restarts} "
                f"--rdzv-backend=c10d --rdzv-endpoint={endpoint} --rdzv-conf={_TORCHRUN_TIMES} "
                f"--local-addr={address(host)}"
            )
            # Without the first, no replacement could join.
            variables |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
            variables |= {"GLOO_SOCKET_IFNAME": f"veth{host}"}
        command = [self._python, "-m", *launcher.split(), _SCRIPT, *self._arguments]
        self._cluster.start(host, command, variables)

    def replace(self, host: int) -> None:
        self.run.kills.append(time.monotonic())
        self._cluster.kill(host)
        self._start(host)

    def wait_until(self, condition: Callable[[], object], seconds: float = 0) -> None:
        deadline = time.monotonic() + seconds + _PATIENCE_S
        while True:
            text = self._events.read_text() if self._events.exists() else ""
            self.run.events = [Event(*json.loads(line)) for line in text.split("\n")[:-1]]
            if condition():
                return
            if any(code is not None for code in self._cluster.exit_codes().values()):
                raise SystemExit(f"A launcher of {self._arguments[0]} has ended.")
            if time.monotonic() > deadline:
                raise SystemExit(f"{self._arguments[0]} makes no progress.")
            time.sleep(0.2)

    def train_for(self, seconds: float) -> None:
        """Until that long after the first step."""
        self.wait_until(self.run.steps)
        end = self.run.steps()[0].time + seconds
        self.wait_until(lambda: time.monotonic() >= end, seconds)


class _Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._python = peers.prepare(args.environment, args.wheel)
        self.runs: dict[str, list[Run]] = {}
        for name in [name for name in os.environ if name.startswith("PYTHON")]:
            del os.environ[name]
        args.swap.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def _job(self, kind: str, system: str, every: object) -> Iterator[_Job]:
        name = f"{system}, every {every}, {kind}"
        print(name, file=sys.stderr)
        with (
            tempfile.TemporaryDirectory(dir=self._args.swap) as directory,
            Cluster(directory, 2, rendezvous=False, network=Network) as cluster,
        ):
            arguments = [system, self._args.model, every]
            kills = self._args.seconds // self._args.period
            job = _Job(cluster, self._python, arguments, Path(directory), kills)
            self.runs.setdefault(name, []).append(job.run)
            try:
                yield job
            finally:
                peers.save_json(self._args.json, self.runs)

    def auto(self) -> Run:
        """Until its third snapshot. The first two, which take the memory, cost the most."""
        with self._job("unbroken", "shardline", "auto") as job:
            job.wait_until(lambda: sum(event.kind == "snapshot" for event in job.run.events) >= 3)
        return job.run

    def unbroken(self) -> Run:
        with self._job("unbroken", "shardline", "never") as job:
            job.train_for(self._args.unbroken_seconds)
            job.wait_until(lambda: len(job.run.steps()) >= _STEPS_BEFORE_A_KILL)
        return job.run

    def one_kill(self, system: str, victim: int, within_step: float) -> Run:
        """With a save in every step. The kill comes after that part of a step."""
        with self._job("one kill", system, 1) as job:
            job.wait_until(lambda: len(job.run.steps()) >= _STEPS_BEFORE_A_KILL)
            time.sleep(within_step * job.run.step_s())
            job.replace(victim)
            job.wait_until(job.run.recoveries)
        return job.run

    def many_kills(self, system: str, every: object) -> Run:
        args = self._args
        with self._job("many kills", system, every) as job:
            for number, moment in enumerate(recovery_report.kill_times(args.period, args.seconds)):
                job.train_for(moment)
                job.replace(number % 2)
            job.train_for(args.seconds)
        return job.run

    def best_interval(self, step_s: float, save_s: float, runs: list[Run]) -> int:
        restart_s = statistics.median(run.recoveries()[0][1] for run in runs) - step_s
        print(f"step {step_s:.2f} s, save {save_s:.2f} s, restart {restart_s:.1f} s")
        args = self._args
        return recovery_report.best_interval(step_s, save_s, restart_s, args.period, args.seconds)

    def largest_loss_gap(self, system: str = "", steps: float = math.inf) -> float:
        """Between any two runs at one step. A restore that lost state would show here."""
        losses: dict[int, list[float]] = {}
        runs = (run for name, runs in self.runs.items() if name.startswith(system) for run in runs)
        for event in (e for run in runs for e in run.steps() if e.step <= steps):
            losses.setdefault(event.step, []).append(event.loss)
        return max(max(values) - min(values) for values in losses.values())


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def _one_kill_table(runs: dict[str, list[Run]]) -> str:
    rows = []
    for name, rounds in runs.items():
        lost, back = zip(*(run.recoveries()[0] for run in rounds), strict=True)
        cold = [run.cold_start_s() for run in rounds]
        over = [b - c for b, c in zip(back, cold, strict=True)]
        is_met = max(lost) <= 1 and statistics.median(over) <= 3
        times = [tables.spread(values, ".1f") for values in (cold, back)]
        times.append(f"{statistics.median(over):+.1f}")
        rows.append([name, max(lost), *times, _verdict(is_met) if name == "Shardline" else ""])
    header = ["One kill", "Finished steps lost, most", "Cold start, s", "Kill to first step, s"]
    return tables.table([*header, "Over a cold start, s", "At most 1 step and 3 s"], rows)


def _parse() -> argparse.Namespace:
    parser = peers.make_parser(__doc__, swap=True)
    add = parser.add_argument
    add("--rounds", type=peers.positive, default=3, help="of one kill, and of the unbroken runs")
    add("--seconds", type=peers.positive, default=600, help="of each run with many kills")
    add("--period", type=peers.positive, default=60, help="the seconds for each of those kills")
    add("--unbroken-seconds", type=peers.positive, default=30, help="of each unbroken run")
    add("--every-steps", help="of Shardline under many kills, or 'auto'; default: its best")
    add("--checkpoint-steps", type=peers.positive, help="of DeepSpeed; default: its best")
    add("--model", choices=["124M", "small"], default="124M")
    add("--picture", type=peers.user_path, default=peers.user_path("docs/recovery.svg"))
    args = parser.parse_args()
    if args.period > args.seconds:
        parser.error("--period must not be above --seconds")
    return args


def main() -> None:
    args = _parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The hosts are then cleared.
    bench = _Bench(args)
    plain, ours = [], []
    for number in range(args.rounds):
        plain.append(bench.unbroken().step_s())
        ours.append(bench.one_kill("shardline", number % 2, (number + 0.5) / args.rounds))
    theirs = bench.one_kill("deepspeed", 0, 0.5)
    print(_one_kill_table({"Shardline": ours, "DeepSpeed": [theirs]}), end="\n\n")

    step_s, each = statistics.median(plain), [run.step_s() for run in ours]
    rows = [
        [name, tables.spread(values), f"{statistics.median(values) / step_s - 1:+.1%}"]
        for name, values in {"none": plain, "in every step": each}.items()
    ]
    print(tables.table(["Snapshots", "Step, s", "Over none"], rows), end="\n\n", flush=True)

    intervals, share = bench.auto().snapshot_share()
    print(
        f'"auto" took {share:.1%} of {intervals} intervals: {_verdict(share <= 0.03)}.', flush=True
    )

    snapshot_s = max(statistics.median(each) - step_s, 0)
    every = args.every_steps or bench.best_interval(step_s, snapshot_s, ours)
    interval = args.checkpoint_steps or bench.best_interval(
        theirs.step_s() - theirs.save_s(), theirs.save_s(), [theirs]
    )
    runs = {
        f"Shardline, snapshots every {every} steps": bench.many_kills("shardline", every),
        f"DeepSpeed, checkpoints every {interval} steps": bench.many_kills("deepspeed", interval),
    }
    args.picture.write_text(recovery_report.plot(runs, step_s, args.seconds))
    most = args.seconds / step_s
    useful = {name: run.useful_steps(args.seconds) for name, run in runs.items()}
    unbroken = most, args.seconds / (theirs.step_s() - theirs.save_s())
    rows = [
        [name, f"{count:.0f}", f"{whole:.0f}", f"{count / whole:.0%}"]
        for (name, count), whole in zip(useful.items(), unbroken, strict=True)
    ]
    title = f"A kill every {args.period} s, for {args.seconds} s"
    print(tables.table([title, "Useful steps", "Unbroken, at its own rate", "Share"], rows))
    own, peer = useful.values()
    verdict = _verdict(own > 0 and (own >= 2 * peer or own >= 0.85 * most))
    print(f"\nTwice DeepSpeed's steps, or 85% of the unbroken run's: {verdict}.")
    gaps = [bench.largest_loss_gap(system) for system in ("shardline", "deepspeed")]
    gaps.append(bench.largest_loss_gap(steps=_COMPARED_STEPS))
    print(
        "The losses of Shardline's runs agree to {:.1e}, DeepSpeed's to {:.1e}, and the first "
        "steps of both to {:.1e}.".format(*gaps)
    )
    if not max(gaps) <= _LOSS_TOLERANCE:
        raise SystemExit(f"The losses must agree to {_LOSS_TOLERANCE}.")


if __name__ == "__main__":
    main()
