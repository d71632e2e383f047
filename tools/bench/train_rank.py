"""One rank of one system in the training benchmark. Rank 0 leaves its results in a directory."""

import shutil
import time
from pathlib import Path

import each_rank
import systems
import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

WARM_UP_STEPS = 2


def main() -> None:
    args = each_rank.start(system=str, tokens=int, steps=int, swap=Path)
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
        shutil.rmtree(swap, ignore_errors=True)  # DeepSpeed leaves its files.
    each_rank.finish(args.directory, {"seconds": seconds[WARM_UP_STEPS:], "losses": losses})


if __name__ == "__main__":
    main()
