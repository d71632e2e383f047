"""The training benchmark: GPT-2 124M on two ranks, against DeepSpeed, FSDP2 and DDP.

docs/performance.md has the method. Leave the machine idle while it runs.
"""

import peers
import report
from measure import Setup, compare

SYSTEMS = [
    "floor",
    "ddp",
    *("deepspeed-1", "shardline-1", "shardline-copying-1"),
    *("deepspeed-2", "fsdp2-2", "shardline-2", "shardline-copying-2"),
    *("deepspeed-3", "fsdp2-3", "shardline-3", "shardline-copying-3", "shardline-gloo-3"),
    *("shardline-loop-3", "shardline-loop-gloo-3"),
    *("shardline-reproducible-1", "shardline-reproducible-3"),
    *("deepspeed-nvme-3", "shardline-nvme-3", "shardline-nvme-8bit-3", "shardline-nvme-weights-3"),
]


def main() -> None:
    parser = peers.make_parser(__doc__, swap=True)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS, metavar="SYSTEM")
    parser.add_argument("--tokens", type=int, default=128, help="for each rank")
    parser.add_argument("--rounds", type=peers.positive, default=3)
    parser.add_argument("--steps", type=peers.positive, default=3, help="timed steps in each round")
    parser.add_argument(
        "--tcmalloc", type=peers.user_path, help="a library to preload for all systems"
    )
    args = parser.parse_args()
    if not 2 <= args.tokens <= 1024:
        parser.error("--tokens must be from 2 to 1024")
    if args.tcmalloc and not args.tcmalloc.is_file():
        parser.error(f"{args.tcmalloc} does not exist")

    setup = Setup(
        peers.prepare(args.environment, args.wheel),
        args.tokens,
        args.steps,
        args.tcmalloc,
        args.swap,
    )
    runs = compare(args.systems, setup, args.rounds)
    peers.save_json(args.json, runs)

    print(report.table(runs))
    times = report.seconds(runs)
    if {"shardline-nvme-3", "shardline-nvme-8bit-3"} <= times.keys():
        speed = times["shardline-nvme-3"] / times["shardline-nvme-8bit-3"]
        print(f"On disk, 8-bit state is {speed:.2f} times as fast as exact state.")
    report.check_losses(runs)


if __name__ == "__main__":
    main()
