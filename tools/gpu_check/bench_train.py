"""A bf16 step of a Llama on one rank, at each stage, against FSDP2. Its argument is the size."""

import dataclasses
import functools
import statistics
import sys

import child
import rounds
import torch
from llama import Llama, Shape
from rows import Row, figure
from trainers import TINY, TOKENS, Run, System, compare_losses, fsdp2, ours

LLAMA_3_8B = Shape(128_256, 4096, 14_336, 32, 32, 8, tied=False)
STEPS = (1, 1) if child.REHEARSAL else (3, 5)

PEERS: dict[str, System] = {
    "FSDP2": fsdp2,
    "FSDP2 without resharding": functools.partial(fsdp2, reshard=False),
    "FSDP2 with bf16 sums": functools.partial(fsdp2, reshard=False, sums=torch.bfloat16),
}
OURS: dict[str, System] = {
    f"stage {stage}" + " (forced)" * forced: functools.partial(ours, stage, forced=forced)
    for stage in (3, 2, 1, 0)
    for forced in (False, True)
}


def _gpu_bytes() -> int:
    return 80 * 10**9 if child.REHEARSAL else int(torch.cuda.mem_get_info()[0])


def _needed_bytes(shape: Shape) -> int:
    """An estimate for the system that needs the most, since all must train the same model."""
    with torch.device("meta"):
        parameters = sum(param.numel() for param in Llama(shape).parameters())
    # Masters, moments and gradients in fp32, and in bf16 a shard, a whole weight and its gradient.
    state = (16 + 6) * parameters
    activations = 2 * shape.layers * (4 * shape.hidden + 14 * shape.width)
    logits = (2 + 3 * 4) * shape.vocabulary
    return state + TOKENS * (activations + logits)


def _large_shape() -> Shape:
    worker = rounds.Worker()
    room = 0.85 * worker.call(60, _gpu_bytes)
    worker.close()
    shapes = [dataclasses.replace(LLAMA_3_8B, layers=n) for n in range(1, LLAMA_3_8B.layers + 1)]
    fitting = shapes[0]
    for shape in shapes:
        if _needed_bytes(shape) > room:
            break
        fitting = shape
    return dataclasses.replace(TINY, tied=False) if child.REHEARSAL else fitting


def _rows(title: str, runs: dict[str, list[Run]]) -> list[Row]:
    seconds = {name: statistics.median(run.seconds for run in all_) for name, all_ in runs.items()}
    rivals = [seconds[name] for name in runs if name in PEERS]
    rows = []
    for name, all_ in runs.items():
        low, high = (1000 * pick(run.seconds for run in all_) for pick in (min, max))
        detail = (
            f"{1000 * seconds[name]:.1f} ms, {low:.1f}-{high:.1f} in {len(all_)} round(s), "
            f"{max(run.gib for run in all_):.1f} GiB"
        )
        label = f"{title}: speed of {name} over the fastest FSDP2's"
        least = None if name in PEERS else child.target(1.0)
        if rivals:
            rows.append(figure(label, min(rivals) / seconds[name], least, detail))
        else:
            rows.append(Row(label, "not run", f"FSDP2 gave no figure ({detail})"))
    if rivals:
        rows.append(compare_losses(f"{title}: losses", [r for all_ in runs.values() for r in all_]))
    return rows


def main(size: str) -> None:
    shape = _large_shape() if size == "8b" else TINY if child.REHEARSAL else Shape()
    title = f"train-{size}, {shape.layers} layers"
    child.report(*_rows(title, rounds.measure(title, PEERS | OURS, shape, STEPS)))


if __name__ == "__main__":
    main(sys.argv[1])
