"""One rank of one system in the training benchmark. Rank 0 leaves its results in a directory."""

import argparse
import json
import os
import shutil
import time
from pathlib import Path

import systems
import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

WARM_UP_STEPS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system")
    parser.add_argument("tokens", type=int)
    parser.add_argument("steps", type=int)
    parser.add_argument("swap", type=Path)
    parser.add_argument("directory", type=Path)
    args = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    config = GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    swap = args.swap / args.directory.name
    step = systems.build(args.system, GPT2LMHeadModel(config), swap)
    generator = torch.Generator().manual_seed(dist.get_rank())
    tokens = torch.randint(config.vocab_size, (1, args.tokens), generator=generator)

    # One batch throughout, so that the loss falls fast and shows any difference in the update.
    # Steps follow each other directly, so work deferred into the next one is counted.
    seconds, losses = [], []
    dist.barrier()
    for _ in range(WARM_UP_STEPS + args.steps):
        start = time.perf_counter()
        losses.append(step(tokens).item())
        dist.barrier()
        seconds.append(time.perf_counter() - start)

    (args.directory / "sample").touch()  # Asks the driver to watch memory.
    step(tokens)
    dist.barrier()
    if dist.get_rank() == 0:
        result = {"seconds": seconds[WARM_UP_STEPS:], "losses": losses}
        (args.directory / "result.json").write_text(json.dumps(result))
        shutil.rmtree(swap, ignore_errors=True)  # DeepSpeed leaves its files.
    dist.barrier()
    os._exit(0)  # The peers take seconds to shut down.


if __name__ == "__main__":
    main()
