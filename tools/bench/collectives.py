"""The collectives benchmark: two ranks, against Gloo and DeepSpeed's shared-memory all-reduce.

docs/performance.md has the method. Leave the machine idle while it runs.
"""

import statistics

import launch
import peers
import tables

SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}
RIVALS = {
    "all-reduce": "Gloo",
    "all-gather": "Gloo",
    "reduce-scatter": "Gloo",
    "direct all-reduce": "DeepSpeed",
}


def table(rounds: list[dict[str, float]]) -> str:
    """A round has the median microseconds under "operation/system/bytes"."""

    def times(operation: str, system: str, size: int) -> list[float]:
        return [one[f"{operation}/{system}/{size}"] for one in rounds]

    def cell(values: list[float]) -> str:
        return tables.spread(values, ",.1f" if statistics.median(values) < 100 else ",.0f")

    rows = []
    for operation, rival in RIVALS.items():
        for name, size in SIZES.items():
            own, theirs = times(operation, "Shardline", size), times(operation, rival, size)
            speed = statistics.median(theirs) / statistics.median(own)
            rows.append([operation, name, cell(own), rival, cell(theirs), f"{speed:.1f}"])
    ours = "Shardline, µs (range of rounds)"
    return tables.table(["Operation", "Size", ours, "Rival", "Its µs", "Speed over it"], rows)


def main() -> None:
    parser = peers.make_parser(__doc__)
    parser.add_argument("--rounds", type=peers.positive, default=5)
    args = parser.parse_args()

    python = peers.prepare(args.environment, args.wheel)
    rounds = [
        launch.run(python, "collectives_rank.py", [*SIZES.values()]) for _ in range(args.rounds)
    ]
    peers.save_json(args.json, rounds)
    print(table(rounds))


if __name__ == "__main__":
    main()
