"""Counts the bytes that stage 3 sends between two network namespaces.

docs/performance.md has the method. It needs `ip` and user namespaces.
"""

import launch
import peers
import tables
from slow_link import SlowLink

WORK = {
    "plain": "A training step",
    "checkpointed": "With activation checkpointing",
    "reentrant": "The same with `use_reentrant=True`",
    "generate": "`generate`, for 16 tokens",
    "bf16": "A training step in bf16",
    "weights": "The same with `zero_quantized_weights`",
    "gradients": "The same with `zero_quantized_gradients`",
    "both": "The same with both",
}


def main() -> None:
    args = peers.make_parser(__doc__).parse_args()
    python = peers.prepare(args.environment, args.wheel)
    result = launch.run(python, "traffic_rank.py", [], enter=SlowLink().enter)
    peers.save_json(args.json, result)
    rows = [(name, f"{result[key]:.2f}") for key, name in WORK.items()]
    print(tables.table(["Work", "Model sizes"], rows))


if __name__ == "__main__":
    main()
