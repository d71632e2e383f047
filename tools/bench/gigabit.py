"""Trains GPT-2 124M at stage 3 over a link of 1 Gb/s, quantised, against tuned DeepSpeed and FSDP2.

docs/performance.md has the method. It needs `ip`, `tc` and user namespaces.
"""

import peers
import report
from measure import Setup, compare
from slow_link import SlowLink

BYTES_PER_SECOND, TOKENS = 1e9 / 8, 128
SYSTEMS = [
    *("deepspeed-tuned-3", "deepspeed-tuned-sums16-3", "deepspeed-tuned-bf16-3"),
    *("fsdp2-tuned-3", "fsdp2-tuned-sums16-3", "fsdp2-tuned-bf16-3"),
    *("shardline-3", "shardline-tuned-3", "shardline-quantized-3", "shardline-tuned-quantized-3"),
]


def main() -> None:
    parser = peers.make_parser(__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS, metavar="SYSTEM")
    parser.add_argument("--rounds", type=peers.positive, default=3)
    parser.add_argument("--steps", type=peers.positive, default=2, help="timed steps in each round")
    args = parser.parse_args()

    python = peers.prepare(args.environment, args.wheel)
    link = SlowLink()
    link.limit(BYTES_PER_SECOND)
    setup = Setup(python, TOKENS, args.steps, None, peers.default_swap(), link.enter)
    runs = compare(args.systems, setup, rounds=1)
    # Only the fastest peer and the fastest of Shardline's set-ups go on to the other rounds.
    ours = [system for system in runs if system.startswith("shardline")]
    sides = [system for system in runs if system not in ours], ours
    fastest = [min(side, key=report.seconds(runs).__getitem__) for side in sides if side]
    for system, more in compare(fastest, setup, args.rounds, first=2).items():
        runs[system] += more
    peers.save_json(args.json, runs)

    print(report.table(runs))
    report.check_losses(runs)


if __name__ == "__main__":
    main()
