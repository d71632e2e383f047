"""One rank of the large-model benchmark. Rank 0 leaves its results in a directory."""

import argparse
import itertools
import json
import os
import time
from pathlib import Path
from typing import Any

import systems
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import shardline

RANKS, TOKENS = 2, 128
BUDGET = "1400MiB"


def _model() -> Any:
    torch.manual_seed(0)
    config = GPT2Config(n_embd=1280, n_layer=36, n_head=20, use_cache=False)
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0
    return GPT2LMHeadModel(config)


def _loss(model: Any, rank: int) -> torch.Tensor:
    tokens = torch.randint(50257, (1, TOKENS), generator=torch.Generator().manual_seed(rank))
    loss: torch.Tensor = model(tokens, labels=tokens).loss
    return loss


def plain(steps: int) -> dict[str, Any]:
    """Both ranks' micro-batches in one process."""
    torch.set_num_threads(RANKS)
    model = _model()
    optimizer = systems.adamw(model)
    losses = []
    for _ in range(steps):
        for rank in reversed(range(RANKS)):
            loss = _loss(model, rank)
            torch.autograd.backward(loss / RANKS)
        losses.append(loss.item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), systems.CLIP)
        optimizer.step()
        optimizer.zero_grad()
    return {"losses": losses}


def offloaded(steps: int, swap: str, directory: Path, rank: int) -> dict[str, Any]:
    disk = {"device": "nvme", "nvme_path": swap}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": systems.CLIP,
        "zero_optimization": {"stage": 3, "offload_optimizer": disk, "offload_param": disk},
        "shardline": {"memory_budget": {"host": BUDGET}},
    }
    times = [time.perf_counter()]
    with shardline.zero.Init(config_dict_or_path=config):
        model = _model()
    engine = shardline.initialize(model=model, optimizer=systems.adamw(model), config=config)[0]
    times.append(time.perf_counter())
    (directory / "training").touch()
    losses = []
    for _ in range(steps):
        loss = _loss(engine, rank)
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
        times.append(time.perf_counter())
    engine.destroy()  # It waits for the last update.
    return {
        "parameters": sum(param.numel() for param in model.parameters()),
        "start_up_s": times[1] - times[0],
        "step_s": [end - start for start, end in itertools.pairwise(times[1:])],
        "losses": losses,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=["shardline", "plain"])
    parser.add_argument("steps", type=int)
    parser.add_argument("swap")
    parser.add_argument("directory", type=Path)
    args = parser.parse_args()
    rank = int(os.environ["RANK"])
    (args.directory / "imported").touch()
    if args.system == "shardline":
        result = offloaded(args.steps, args.swap, args.directory, rank)
    else:
        result = plain(args.steps) if rank == 0 else {}
    if rank == 0:
        (args.directory / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
