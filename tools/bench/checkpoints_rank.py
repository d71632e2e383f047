"""One rank of the checkpoint benchmark. Rank 0 leaves its results in a directory."""

import collections
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import each_rank
import torch
import torch.distributed as dist
from measure import kib
from systems import CLIP, adamw
from transformers import GPT2Config, GPT2LMHeadModel

import shardline
from shardline._checkpoint.open_checkpoint import OpenCheckpoint
from shardline._cli.main import main as command

SAVES, TOKENS = 3, 128
SHAPES = {"124M": {}, "774M": {"n_embd": 1280, "n_layer": 36, "n_head": 20}}


def _engine(library: Any, size: str, **extra: Any) -> Any:
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(use_cache=False, **SHAPES[size]))
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": 3},
    }
    return library.initialize(model=model, optimizer=adamw(model), config=config | extra)[0]


def _timed(work: Callable[..., Any], *arguments: Any) -> float:
    dist.barrier()
    start = time.perf_counter()
    work(*arguments)
    dist.barrier()
    return time.perf_counter() - start


def saves(system: str, target: Path) -> dict[str, list[float]]:
    """What a save loses in all includes the slowing of the step that follows it."""
    if system == "deepspeed":
        import deepspeed

        engine = _engine(deepspeed, "124M")
    else:
        engine = _engine(shardline, "124M", shardline={"async_save": system.endswith("async")})
    tokens = torch.randint(50257, (1, TOKENS))

    def step() -> None:
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()

    def save() -> None:
        engine.save_checkpoint(target)
        if system == "deepspeed":
            os.sync()

    step()
    os.sync()  # So that DeepSpeed's sync has nothing else to write.
    times = collections.defaultdict(list)
    for _ in range(SAVES):
        plain = _timed(step)
        times["save"].append(_timed(save))
        times["lost"].append(times["save"][-1] + _timed(step) - plain)
    for file in target.glob("*/*"):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    times["load"].append(_timed(engine.load_checkpoint, target))
    return times


def export(target: Path) -> dict[str, int]:
    largest = max(
        4 * math.prod(array.shape) for array in OpenCheckpoint.open(target).weights.values()
    )
    Path("/proc/self/clear_refs").write_text("5")
    idle = kib("/proc/self/status")["VmRSS"]
    for dtype in ("fp32", "bf16"):
        if command(["checkpoint", "export", str(target), str(target / dtype), "--dtype", dtype]):
            raise RuntimeError("the export has failed")
    return {"peak": 1024 * (kib("/proc/self/status")["VmHWM"] - idle), "largest": largest}


def main() -> None:
    args = each_rank.start(task=str, target=Path)
    result: dict[str, Any] = {}
    if args.task == "export":
        result = export(args.target)
    elif args.task.startswith("make-"):
        _engine(shardline, args.task.removeprefix("make-")).save_checkpoint(args.target)
    else:
        result = saves(args.task, args.target)
    each_rank.finish(args.directory, result)


if __name__ == "__main__":
    main()
