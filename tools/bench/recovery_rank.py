"""One rank of the recovery benchmark. It trains until it is killed, and rank 0 logs each step."""

import argparse
import importlib
import json
import time
from pathlib import Path

import systems
import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

TOKENS = 128
BATCHES = 16  # So many that the loss goes on falling, and shows a restore that has lost state.
SHAPES = {"124M": {}, "small": {"n_embd": 192, "n_layer": 2, "n_head": 2, "vocab_size": 5000}}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("system", choices=["shardline", "deepspeed"])
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("every", help="steps between snapshots or checkpoints, 'auto' or 'never'")
    parser.add_argument("directory", type=Path)
    args = parser.parse_args()
    every = int(args.every) if args.every.isdigit() else args.every
    library = importlib.import_module(args.system)
    library.init_distributed("gloo")
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    model = GPT2LMHeadModel(GPT2Config(use_cache=False, **no_dropout, **SHAPES[args.model]))
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": systems.CLIP,
        "zero_optimization": {"stage": 3},
    }
    if args.system == "shardline" and every != "never":
        config["shardline"] = {"snapshot": {"every_steps": every}}
    engine = library.initialize(model=model, optimizer=systems.adamw(model), config=config)[0]
    # Two checkpoints take turns. This file names the one that all ranks have finished.
    newest = args.directory / "newest"
    if newest.exists():
        engine.load_checkpoint(args.directory, newest.read_text())

    def log(kind: str, loss: float = 0) -> None:
        if dist.get_rank() == 0:
            with (args.directory / "events").open("a") as file:
                print(json.dumps([kind, time.monotonic(), engine.global_steps, loss]), file=file)

    generator = torch.Generator().manual_seed(dist.get_rank())
    batches = torch.randint(model.config.vocab_size, (BATCHES, 1, TOKENS), generator=generator)
    step = systems.engine_step(engine)
    log("start")
    while True:
        log("step", step(batches[engine.global_steps % BATCHES]).item())
        if every == "auto" and engine._session.snapshots.is_under_way:
            log("snapshot")
        if args.system == "deepspeed" and engine.global_steps % every == 0:
            tag = str(engine.global_steps // every % 2)
            engine.save_checkpoint(args.directory, tag, save_latest=False)
            dist.barrier()
            if dist.get_rank() == 0:
                newest.with_suffix(".new").write_text(tag)
                newest.with_suffix(".new").rename(newest)
            log("save")


if __name__ == "__main__":
    main()
