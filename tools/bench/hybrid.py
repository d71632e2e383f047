"""Hybrid sharding against FSDP2's: two hosts of two ranks, a slow link, four accumulation steps.

docs/performance.md has the method. It needs `ip`, `tc` and user namespaces. Leave the machine idle.
"""

import argparse
import dataclasses
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import launch
import peers
import report
import tables
from measure import MemoryWatch
from slow_link import ADDRESSES, SlowLink, rate_for
from target import Target

RANKS, PASSES, TOKENS = 4, 4, 128
GPT2 = {"model_type": "gpt2", "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
FSDP2 = ["fsdp2", "fsdp2-weights", "fsdp2-gradients", "fsdp2-prefetch"]
HYBRID = ["hybrid", "hybrid-copying"]
SYSTEMS = ["floor", *HYBRID, "hybrid-planned", "flat", "hpz", *FSDP2]
DEFAULT_SYSTEMS = [*HYBRID, "fsdp2-gradients", "fsdp2-prefetch"]
# The flags with which `shardline plan` describes these systems.
PREDICTED = {"hybrid": ["--shard-size=2"], "flat": [], "hpz": ["--hpz-partition-size=2"]}

Runs = dict[str, list[dict[str, Any]]]


@dataclasses.dataclass(frozen=True)
class Bench:
    python: Path
    link: SlowLink
    model: Path
    steps: int

    def launch(self, system: str, ranks: int = RANKS, **options: Any) -> Any:
        per_host = ranks // len(ADDRESSES)

        def enter(rank: int) -> dict[str, str]:
            local = {"LOCAL_RANK": str(rank % per_host), "LOCAL_SIZE": str(per_host)}
            return self.link.enter(rank // per_host) | local

        arguments: list[object] = [system, self.model, self.steps]
        return launch.run(
            self.python, "hybrid_rank.py", arguments, ranks=ranks, enter=enter, **options
        )

    def measure(self, system: str, ranks: int = RANKS) -> dict[str, Any]:
        watch = MemoryWatch(sampling_s=0.2, idle_s=0.2)
        run: dict[str, Any] = self.launch(system, ranks, pause=watch)
        run |= {"seconds": statistics.median(run["seconds"]), "mib": watch.peak_mib}
        print(f"{system}: {run}", file=sys.stderr)
        return run

    def profile(self, floor: dict[str, Any]) -> dict[str, Any]:
        """The arithmetic's rate is that of the floor, as in `shardline bench train`."""
        flops = PASSES * TOKENS * 6 * floor["parameters"] / floor["seconds"]
        return {"base": "cpu", "fp32_flops": flops, **self.launch("machine")}

    def predict(self, system: str, profile: Path) -> dict[str, Any]:
        """The systems have no budget, and so keep and defer nothing."""
        flags = [
            *(f"--world-size={RANKS}", f"--sequence-length={TOKENS}", f"--hardware={profile}"),
            *(f"--accumulation-steps={PASSES}", "--stage=3", "--disabled-passes=keep,defer"),
        ]
        command = ["-I", "-m", "shardline", "plan", str(self.model), "--json", *flags]
        text = subprocess.check_output([self.python, *command, *PREDICTED[system]], timeout=600)
        result: dict[str, Any] = json.loads(text)
        return result


def _median(runs: Runs, system: str, key: str = "seconds") -> float:
    return float(statistics.median(run[key] for run in runs[system]))


def least_bytes(parameters: int) -> int:
    """In fp32, each host must learn the other's share of every element's update."""
    return len(ADDRESSES) * 4 * parameters


def best_peer(runs: Runs) -> str | None:
    return min((s for s in FSDP2 if s in runs), key=lambda s: _median(runs, s), default=None)


def targets(runs: Runs, least: int) -> list[Target]:
    found, peer = [], best_peer(runs)
    for system in (s for s in HYBRID if s in runs):
        if peer is not None:
            speed = _median(runs, peer) / _median(runs, system)
            found.append(Target(f"`{system}`: speed over `{peer}`", speed, "at least", 1.5))
        most = max(run["bytes"] for run in runs[system]) / least
        found.append(Target(f"`{system}`: bytes over the least", most, "at most", 1.05))
    return found


def _measured(runs: Runs, least: int) -> str:
    header = ["System", "Step, s (range of rounds)", "Rounds"]
    rows = [
        [
            system,
            tables.spread([run["seconds"] for run in done]),
            len(done),
            f"{_median(runs, system, 'bytes') / least:.3f}",
            f"{max(run['mib'] for run in done):,.0f}",
        ]
        for system, done in runs.items()
    ]
    return tables.table([*header, "Bytes between hosts over the least", "MiB"], rows)


def _predicted(runs: Runs, predictions: dict[str, dict[str, Any]]) -> str:
    header = ["System", "Predicted step, s", "Measured", "Predicted MB between hosts", "Measured"]
    rows = [
        [
            system,
            f"{prediction['step_seconds']:.2f}",
            f"{_median(runs, system):.2f}",
            f"{prediction['bytes_between_hosts'] / 1e6:,.1f}",
            f"{_median(runs, system, 'bytes') / 1e6:,.1f}",
        ]
        for system, prediction in predictions.items()
    ]
    return tables.table(header, rows)


def _arguments() -> argparse.Namespace:
    parser = peers.make_parser(__doc__)
    add = parser.add_argument
    add(
        "--systems",
        nargs="+",
        choices=SYSTEMS,
        default=DEFAULT_SYSTEMS,
        help="with floor, the planner's predictions follow for hybrid, flat and hpz",
    )
    add(
        "--rounds",
        type=peers.positive,
        default=3,
        help="of the targets' systems: hybrid, hybrid-copying and the first round's fastest FSDP2",
    )
    add("--steps", type=peers.positive, default=1, help="timed steps in each round")
    add("--rate", type=peers.positive, help="of the link in MB/s; default: as in `planned`")
    add("--model", type=peers.user_path, help="the config.json of another GPT-2")
    return parser.parse_args()


def compare(args: argparse.Namespace, python: Path, directory: Path) -> None:
    model, profile = directory / "config.json", directory / "profile.json"
    given = json.loads(args.model.read_bytes()) if args.model else {}
    model.write_text(json.dumps(given | GPT2 | {"use_cache": False}))
    bench = Bench(python, SlowLink(), model, args.steps)
    if args.rate:
        rate = 1e6 * args.rate
    else:
        pair = bench.measure("floor", ranks=len(ADDRESSES))
        rate = rate_for(pair["parameters"], PASSES, pair["seconds"])
    bench.link.limit(rate)

    runs: Runs = {system: [] for system in args.systems}
    for number in range(args.rounds):
        again = [*HYBRID, best_peer(runs)] if number else args.systems
        for system in (s for s in runs if s in again):
            runs[system].append(bench.measure(system))
            peers.save_json(args.json, runs)

    least = least_bytes(runs[args.systems[0]][0]["parameters"])
    print(f"The link has {rate / 1e6:.0f} MB/s, and the least traffic is {least / 1e6:,.1f} MB.\n")
    print(_measured(runs, least), end="\n\n")
    rows = [target.cells() for target in targets(runs, least)]
    print(tables.table(["Measure", "Target", "Measured", "Verdict"], rows), end="\n\n", flush=True)
    floors = runs.pop("floor", [])  # It makes no update, and so has other losses.
    if floors and (predicted := [system for system in PREDICTED if system in runs]):
        profile.write_text(json.dumps(bench.profile(floors[0])))
        predictions = {system: bench.predict(system, profile) for system in predicted}
        print(f"The profile is {profile.read_text()}\n\n{_predicted(runs, predictions)}\n")
    report.check_curves([run["losses"] for done in runs.values() for run in done])


def main() -> None:
    args = _arguments()
    python = peers.prepare(args.environment, args.wheel)
    with tempfile.TemporaryDirectory() as directory:
        compare(args, python, Path(directory))


if __name__ == "__main__":
    main()
