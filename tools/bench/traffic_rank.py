"""One rank that counts the bytes on its network interface, in model sizes for each other rank."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import each_rank
import systems
import torch
import torch.distributed as dist
from small_llama import llama

WARM_UP_STEPS, WIDTH, WORDS, NEW_TOKENS = 4, 512, 4096, 16
# What transformers makes of "auto".
AUTO = {
    "reduce_bucket_size": WIDTH**2,
    "stage3_prefetch_bucket_size": int(0.9 * WIDTH**2),
    "stage3_param_persistence_threshold": 10 * WIDTH,
}
IN_BF16 = {
    "bf16": {},
    "weights": {"zero_quantized_weights": True},
    "gradients": {"zero_quantized_gradients": True},
    "both": systems.QUANTIZED,
}


def sent_bytes() -> int:
    dist.barrier()
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    counts = {name.strip(): rest.split() for name, _, rest in (s.partition(":") for s in lines)}
    return int(counts[os.environ["GLOO_SOCKET_IFNAME"]][8])


def _model() -> Any:
    return llama(layers=8, width=WIDTH, heads=8, words=WORDS)


def _sizes_of(model: Any, work: Callable[[], object], warm_ups: int = WARM_UP_STEPS) -> float:
    size: int = sum(param.nbytes for param in model.parameters()) * (dist.get_world_size() - 1)
    for _ in range(warm_ups):
        work()
    before = sent_bytes()
    work()
    # The ranks send alike, and each sends its share of every model size.
    return (sent_bytes() - before) * dist.get_world_size() / size


def main() -> None:
    args = each_rank.start()
    tokens = torch.randint(WORDS, (1, 32), generator=torch.Generator().manual_seed(dist.get_rank()))
    model = _model()
    step = functools.partial(systems.shardline(model, 3, AUTO), tokens)
    result = {"plain": _sizes_of(model, step)}
    for name, reentrant in (("checkpointed", False), ("reentrant", True)):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        result[name] = _sizes_of(model, step)
    model.eval()
    length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    result["generate"] = _sizes_of(model, lambda: model.generate(tokens, **length), 0)

    for name, options in IN_BF16.items():
        model = _model().bfloat16()
        step = functools.partial(systems.shardline(model, 3, AUTO | options), tokens)
        result[name] = _sizes_of(model, step)
    each_rank.finish(args.directory, result)


if __name__ == "__main__":
    main()
