"""The collectives benchmark: two ranks, against Gloo and DeepSpeed's shared-memory all-reduce.

docs/performance.md has the method. Leave the machine idle while it runs.
"""

import statistics

import launch
import peers
import tables
from slow_link import SlowLink

SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}
# Between hosts the algorithms change with the size.
SIZES_APART = {**SIZES, "64 KiB": 64 << 10, "8 MiB": 8 << 20}
RIVALS = {
    "all-reduce": "Gloo",
    "all-gather": "Gloo",
    "reduce-scatter": "Gloo",
    "direct all-reduce": "DeepSpeed",
}


def table(rounds: list[dict[str, float]], sizes: dict[str, int]) -> str:
    """A round has the median microseconds under "operation/system/bytes"."""

    def times(operation: str, system: str, size: int) -> list[float]:
        return [one[f"{operation}/{system}/{size}"] for one in rounds]

    def cell(values: list[float]) -> str:
        return tables.spread(values, ",.1f" if statistics.median(values) < 100 else ",.0f")

    rows = []
    for operation, rival in RIVALS.items():
        for name, size in sorted(sizes.items(), key=lambda item: item[1]):
            if f"{operation}/{rival}/{size}" not in rounds[0]:
                continue
            own, theirs = times(operation, "Shardline", size), times(operation, rival, size)
            speed = statistics.median(theirs) / statistics.median(own)
            rows.append([operation, name, cell(own), rival, cell(theirs), f"{speed:.1f}"])
    ours = "Shardline, µs (range of rounds)"
    return tables.table(["Operation", "Size", ours, "Rival", "Its µs", "Speed over it"], rows)


def main() -> None:
    parser = peers.make_parser(__doc__)
    parser.add_argument("--rounds", type=peers.positive, default=5)
    parser.add_argument(
        "--apart", action="store_true", help="in two network namespaces, which count as two hosts"
    )
    args = parser.parse_args()

    python = peers.prepare(args.environment, args.wheel)
    sizes, enter = (SIZES_APART, SlowLink().enter) if args.apart else (SIZES, lambda rank: {})
    rounds = [
        launch.run(python, "collectives_rank.py", [*sizes.values()], enter=enter)
        for _ in range(args.rounds)
    ]
    peers.save_json(args.json, rounds)
    print(table(rounds, sizes))


if __name__ == "__main__":
    main()
