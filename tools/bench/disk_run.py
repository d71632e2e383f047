"""One handle in the disk benchmark. It writes a new file, overwrites it and reads it."""

import argparse
import importlib
import json
import time
from pathlib import Path

import torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["shardline", "deepspeed"])
    parser.add_argument("kind", choices=["pinned", "unpinned", "threads"])
    parser.add_argument("path")
    for name in ("size", "block", "depth"):
        parser.add_argument(name, type=int)
    parser.add_argument("directory", type=Path)
    args = parser.parse_args()

    module = importlib.import_module(f"{args.library}.ops.op_builder").AsyncIOBuilder().load()
    extra = {"backend": "threads"} if args.kind == "threads" else {}
    handle = module.aio_handle(args.block, args.depth, False, True, 1, **extra)
    example = torch.empty(0, dtype=torch.int64)
    count = args.size // example.itemsize
    pinned = args.kind != "unpinned"
    data = handle.new_cpu_locked_tensor(count, example) if pinned else example.new_empty(count)
    total = data.random_().sum()

    speeds = []
    for move in (handle.sync_pwrite, handle.sync_pwrite, handle.sync_pread):
        if move == handle.sync_pread:
            data.zero_()
        start = time.perf_counter()
        move(data, args.path, 0)
        speeds.append(args.size / (time.perf_counter() - start) / 2**30)
    if data.sum() != total:
        raise SystemExit("the bytes that were read are not those that were written")
    (args.directory / "result.json").write_text(json.dumps(speeds))


if __name__ == "__main__":
    main()
