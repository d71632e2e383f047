"""What the Python programs that gpu_check starts have in common."""

import dataclasses
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

REHEARSAL = os.environ.get("SHARDLINE_TEST_GPU") == "simulated"
DEVICE = torch.device("cpu") if REHEARSAL else torch.device("cuda", 0)
if REHEARSAL:
    os.environ["DS_ACCELERATOR"] = "cpu"


def report(*values: Any) -> None:
    """Each becomes a line of JSON, which gpu_check reads at once."""
    with Path(os.environ["SHARDLINE_CHECK_RESULT"]).open("a") as file:
        file.writelines(json.dumps(value, default=dataclasses.asdict) + "\n" for value in values)


def seconds_left() -> float:
    """Until the program should have reported. It is ended a little later."""
    return float(os.environ["SHARDLINE_CHECK_DEADLINE"]) - time.monotonic()


def target(least: float) -> float | None:
    return None if REHEARSAL else least


def wall_seconds(work: Callable[[], object]) -> float:
    """With the GPU idle before and after."""
    if not REHEARSAL:
        torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    if not REHEARSAL:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def gpu_seconds(work: Callable[[], object]) -> float:
    """Without the time to launch it, which passes while the GPU is kept busy."""
    if REHEARSAL:
        return wall_seconds(work)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(100_000_000)  # Clock cycles.
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000
