"""One rank of a long run with saves and evaluations. Rank 0 leaves samples of what it holds."""

import os
import statistics
import time
from typing import Any

import each_rank
import measure
import systems
import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

import shardline

STEPS, SAMPLE_EVERY, SAVE_EVERY, EVALUATE_EVERY, FLOOR_EVERY = 2000, 200, 50, 20, 4
VOCABULARY = 512


def _model() -> Any:
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 32}
    return GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, use_cache=False, **sizes))


def _sample(step: int, times: list[tuple[float, float]]) -> dict[str, float]:
    """The largest of any rank. `times` has the seconds of steps, each with the floor's."""
    usage = measure.kib("/proc/self/status")
    own = {
        "step": step,
        "mib": (usage["RssAnon"] + usage["RssShmem"]) / 1024,
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "ms": 1000 * statistics.median(ours for ours, _ in times),
        "over_floor": statistics.median(ours / floor for ours, floor in times),
    }
    largest = torch.tensor(list(own.values()))
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return dict(zip(own, largest.tolist(), strict=True))


def main() -> None:
    args = each_rank.start()
    torch.manual_seed(dist.get_rank())
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 1000},
    }
    engine = shardline.initialize(model=_model(), config=config)[0]
    floor = systems.floor(_model())

    samples, times = [], []
    for step in range(1, STEPS + 1):
        tokens = torch.randint(VOCABULARY, (1, 32))
        start = time.perf_counter()
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()
        end = time.perf_counter()
        if step % FLOOR_EVERY == 0:  # It shows how fast the machine is just now.
            floor(tokens)
            times.append((end - start, time.perf_counter() - end))
            dist.barrier()
        if step % EVALUATE_EVERY == 0:
            with torch.no_grad():
                engine.eval()(tokens, labels=tokens)
            engine.train()
        if step % SAVE_EVERY == 0:
            engine.save_checkpoint(args.directory / "checkpoints")
        if step % SAMPLE_EVERY == 0:
            samples.append(_sample(step, times))
            times = []

    each_rank.finish(args.directory, samples)


if __name__ == "__main__":
    main()
