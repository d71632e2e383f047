"""Fine-tunes a Hugging Face language model on a text file.

torchrun --nproc-per-node 2 finetune.py --model distilgpt2 --data book.txt --stage 3

With no arguments it trains a small GPT-2 from scratch on Python's own help text. With
--checkpoints it goes on from the last one, as under torchrun's --max-restarts.
"""

import argparse
import resource
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

import shardline


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", help="a name on the Hugging Face hub, or a directory")
    parser.add_argument("--data", type=Path, help="a UTF-8 text file")
    parser.add_argument("--stage", type=int, choices=range(4), default=3)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch", type=int, default=2, help="sequences for each rank")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, help="default: 5e-5, or 1e-3 from scratch")
    parser.add_argument("--losses", type=Path, help="a file for the loss of each step")
    parser.add_argument("--output", type=Path, help="a directory for the trained model")
    parser.add_argument("--checkpoints", type=Path, help="a directory to save in and resume from")
    parser.add_argument("--save-every", type=int, default=20, help="steps between checkpoints")
    args = parser.parse_args(argv)
    if args.data and not args.data.is_file():
        parser.error(f"--data: there is no file {args.data}")
    if min(args.steps, args.batch, args.save_every, args.length - 1) < 1:
        parser.error(
            "--steps, --batch and --save-every must be at least 1, and --length at least 2"
        )
    if args.lr is None:
        args.lr = 5e-5 if args.model else 1e-3
    return args


def load(args: argparse.Namespace) -> tuple[Any, torch.Tensor]:
    """Returns the model, and the text as shuffled rows of tokens."""
    torch.manual_seed(0)
    text = args.data.read_text("utf-8-sig") if args.data else "\n".join(topics.values())
    if args.model:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"]
    else:
        size = {"vocab_size": 256, "n_positions": args.length, "n_embd": 192, "n_layer": 4}
        model = GPT2LMHeadModel(GPT2Config(**size, n_head=4, bos_token_id=0, eos_token_id=0))
        tokens = list(text.encode())
    if len(tokens) < args.length:
        raise SystemExit(f"the text has {len(tokens)} tokens, fewer than --length {args.length}")
    if args.length > getattr(model.config, "max_position_embeddings", args.length):
        raise SystemExit(f"--length is over the model's {model.config.max_position_embeddings}")
    rows = torch.tensor(tokens).unfold(0, args.length, args.length)
    # Without dropout, the losses are the same on any number of ranks.
    return model.eval(), rows[torch.randperm(len(rows))]


def batch_of(rows: torch.Tensor, number: int, size: int) -> torch.Tensor:
    return rows[torch.arange(number * size, (number + 1) * size) % len(rows)]


def peak_mib(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) >> 20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def main() -> None:
    args = parse_arguments()
    model, rows = load(args)
    config = {
        "train_micro_batch_size_per_gpu": args.batch,
        "optimizer": {"type": "AdamW", "params": {"lr": args.lr, "weight_decay": 0.01}},
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": args.stage},
    }
    engine, _, _, _ = shardline.initialize(model=model, config=config)
    rank, ranks = engine.global_rank, engine.world_size

    losses: list[float] = []
    if args.checkpoints:
        path, state = engine.load_checkpoint(args.checkpoints)
        losses = state["losses"] if state else []
        if path and rank == 0:
            print(f"Resuming after step {engine.global_steps}.")
        engine.save_on_signal(args.checkpoints, lambda: {"losses": losses})

    start, first = time.perf_counter(), engine.global_samples
    steps = range(engine.global_steps, args.steps)
    progress = tqdm(steps, f"stage {args.stage}, {ranks} rank(s)", disable=rank != 0)
    for step in progress:
        number = engine.global_samples // args.batch + rank
        batch = batch_of(rows, number, args.batch).to(engine.device)
        loss = engine(batch, labels=batch, use_cache=False).loss
        engine.backward(loss)
        mean = loss.detach() / ranks
        dist.all_reduce(mean)
        losses.append(mean.item())
        engine.step()
        if args.checkpoints and (step + 1) % args.save_every == 0:
            engine.save_checkpoint(args.checkpoints, "last", {"losses": losses})

        speed = (engine.global_samples - first) * args.length / (time.perf_counter() - start)
        mib = peak_mib(engine.device)
        progress.set_postfix_str(
            f"loss {mean:.3f}, {speed:,.0f} tokens/s, {mib:,} MiB a rank", False
        )

    if rank == 0:
        print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
        if args.losses:
            args.losses.write_text("".join(f"{loss}\n" for loss in losses))
    if args.output:
        with shardline.zero.GatheredParameters(model.parameters()):
            if rank == 0:
                model.save_pretrained(args.output)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
