"""One rank of the large-model benchmark. Rank 0 leaves its results in a directory."""

import argparse
import itertools
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import systems
import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, LlamaConfig

import shardline

RANKS, TOKENS = 2, 128
GPT2_CONFIG = {"shardline": {"memory_budget": {"host": "1400MiB"}}}
LLAMA_TOKENS = 32
LLAMA_CONFIG = {
    # Most updates are then smaller than bf16's rounding step.
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-5, "weight_decay": 0.01}},
    "bf16": {"enabled": True, "bf16_master_weights_and_grads": True},
    "shardline": {"memory_budget": {"host": "2800MiB"}, "optimizer_state": "8bit"},
}


def _gpt2() -> Any:
    torch.manual_seed(0)
    config = GPT2Config(n_embd=1280, n_layer=36, n_head=20, use_cache=False)
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0
    return GPT2LMHeadModel(config)


def _llama(layers: int) -> Any:
    """The defaults of LlamaConfig are Llama 2 7B's sizes."""
    torch.manual_seed(0)
    config = LlamaConfig.from_dict({"num_hidden_layers": layers, "use_cache": False})
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _tokens(words: int, count: int, rank: int) -> torch.Tensor:
    return torch.randint(words, (1, count), generator=torch.Generator().manual_seed(rank))


def _loss(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    loss: torch.Tensor = model(tokens, labels=tokens).loss
    return loss


def plain(steps: int) -> dict[str, Any]:
    """Both ranks' micro-batches in one process."""
    torch.set_num_threads(RANKS)
    model = _gpt2()
    optimizer = systems.adamw(model)
    losses = []
    for _ in range(steps):
        for rank in reversed(range(RANKS)):
            loss = _loss(model, _tokens(model.config.vocab_size, TOKENS, rank))
            torch.autograd.backward(loss / RANKS)
        losses.append(loss.item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), systems.CLIP)
        optimizer.step()
        optimizer.zero_grad()
    return {"losses": losses}


def offloaded(
    build: Callable[[], Any],
    settings: dict[str, Any],
    tokens: int,
    args: argparse.Namespace,
    rank: int,
) -> dict[str, Any]:
    disk = {"device": "nvme", "nvme_path": args.swap}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": systems.CLIP,
        "zero_optimization": {"stage": 3, "offload_optimizer": disk, "offload_param": disk},
        **settings,
    }
    times = [time.perf_counter()]
    with shardline.zero.Init(config_dict_or_path=config):
        model = build()
    optimizer = None if "optimizer" in config else systems.adamw(model)
    engine = shardline.initialize(model=model, optimizer=optimizer, config=config)[0]
    times.append(time.perf_counter())
    (args.directory / "training").touch()
    losses = []
    for _ in range(args.steps):
        loss = _loss(engine, _tokens(model.config.vocab_size, tokens, rank))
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
    parser.add_argument("system", choices=["shardline", "plain", "llama"])
    parser.add_argument("--layers", type=int, help="of the Llama")
    parser.add_argument("steps", type=int)
    parser.add_argument("swap")
    parser.add_argument("directory", type=Path)
    args = parser.parse_args()
    rank = int(os.environ["RANK"])
    (args.directory / "imported").touch()
    if args.system == "shardline":
        result = offloaded(_gpt2, GPT2_CONFIG, TOKENS, args, rank)
    elif args.system == "llama":
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        result = offloaded(lambda: _llama(args.layers), LLAMA_CONFIG, LLAMA_TOKENS, args, rank)
    else:
        result = plain(args.steps) if rank == 0 else {}
    if rank == 0:
        (args.directory / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
