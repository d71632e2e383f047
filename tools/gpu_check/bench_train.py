"""A bf16 step of a 1B Llama on one rank, at each stage, against FSDP2."""

import functools
import gc
import statistics
from collections.abc import Callable

import child
import torch
import torch.distributed as dist
from llama import Llama, Shape
from rows import Row, figure
from trainers import Run, Step, compare_losses, fsdp2, measure, ours

import shardline

SHAPE = Shape(512, 32, 64, 2, 4, 2) if child.REHEARSAL else Shape()
ROUNDS = 1 if child.REHEARSAL else 3
WARM_UP_STEPS, STEPS = 3, 5


def _rows(runs: dict[str, list[Run]]) -> list[Row]:
    seconds = {name: statistics.median(run.seconds for run in all_) for name, all_ in runs.items()}
    rival = min(seconds[name] for name in runs if name.startswith("FSDP2"))
    rows = []
    for name, all_ in runs.items():
        low, high = (1000 * pick(run.seconds for run in all_) for pick in (min, max))
        gib = max(run.gib for run in all_)
        detail = f"{1000 * seconds[name]:.1f} ms, rounds {low:.1f}-{high:.1f}, {gib:.1f} GiB"
        least = None if name.startswith("FSDP2") or "forced" in name else child.target(1.0)
        rows.append(
            figure(
                f"train: speed of {name} over the faster FSDP2's",
                rival / seconds[name],
                least,
                detail,
            )
        )
    return [*rows, compare_losses("train: losses", [run for all_ in runs.values() for run in all_])]


def main() -> None:
    shardline.init_distributed(verbose=False)
    systems: dict[str, Callable[[Llama], Step]] = {
        "FSDP2": fsdp2,
        "FSDP2 without resharding": functools.partial(fsdp2, reshard=False),
    }
    for forced in (False, True):
        for stage in range(4):
            systems[f"stage {stage}" + " (forced)" * forced] = functools.partial(
                ours, stage, forced=forced
            )
    runs: dict[str, list[Run]] = {name: [] for name in systems}
    for _ in range(ROUNDS):
        for name, build in systems.items():
            runs[name].append(measure(build, SHAPE, WARM_UP_STEPS, STEPS))
            print(name, runs[name][-1], flush=True)
            gc.collect()
            torch.cuda.empty_cache()
    child.report(_rows(runs))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
