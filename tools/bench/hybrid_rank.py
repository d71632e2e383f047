"""One rank of one system in the benchmark of hybrid sharding. Rank 0 leaves the results."""

import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import each_rank
import torch
import torch.distributed as dist
from planned_rank import PASSES, TOKENS, WARM_UP_STEPS, Pass, engine_config, every_pass
from systems import CLIP, adamw, engine_step, floor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from traffic_rank import sent_bytes
from transformers import GPT2Config, GPT2LMHeadModel

import shardline

RANKS_PER_HOST = 2
_COPYING = {"share_memory": False}
# The sections `zero_optimization` and `shardline`.
OURS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "hybrid": ({}, {"shard_size": "host"}),
    "hybrid-copying": ({}, {"shard_size": "host"} | _COPYING),
    "hybrid-planned": ({}, {"shard_size": "host", "memory_budget": {"host": "4GiB"}} | _COPYING),
    "flat": ({}, {}),
    "hpz": ({"zero_hpz_partition_size": RANKS_PER_HOST}, {}),
}
# Each has the settings of those before it.
FSDP2 = ("fsdp2", "fsdp2-weights", "fsdp2-gradients", "fsdp2-prefetch")


def fsdp2(model: Any, system: str) -> Pass:
    """All variants all-reduce in the window's last pass only."""
    weights, gradients, prefetch = (FSDP2.index(system) >= level for level in (1, 2, 3))
    shape = (dist.get_world_size() // RANKS_PER_HOST, RANKS_PER_HOST)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    blocks = list(model.transformer.h)
    for block in blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=not weights)
    fully_shard(model, mesh=mesh)
    if prefetch:
        model._set_unshard_async_op(True)  # The CPU has no streams, so a gather would block.
        for module, following in itertools.pairwise([model, *blocks]):
            module.set_modules_to_forward_prefetch([following])
    optimizer = adamw(model)

    def run(tokens: torch.Tensor, last: bool) -> torch.Tensor:
        model.set_requires_gradient_sync(last or not gradients)
        model.set_requires_all_reduce(last)
        model.set_reshard_after_backward(last or not weights)
        loss: torch.Tensor = model(tokens, labels=tokens).loss
        torch.autograd.backward(loss / PASSES)
        if last:
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
        return loss

    return run


def build(model: Any, system: str) -> Pass:
    if system in FSDP2:
        return fsdp2(model, system)
    if system == "floor":
        return every_pass(floor(model))
    zero, settings = OURS[system]
    config = engine_config(zero_optimization={"stage": 3} | zero, shardline=settings)
    engine = shardline.initialize(model=model, optimizer=adamw(model), config=config)[0]
    return every_pass(engine_step(engine))


def _seconds(work: Callable[[], object], runs: int = 5) -> float:
    """The mean, after one run that warms up, while all ranks do the same."""
    work()
    dist.barrier()
    start = time.perf_counter()
    for _ in range(runs):
        work()
    dist.barrier()
    return (time.perf_counter() - start) / runs


def _link(group: Any) -> tuple[float, float]:
    """The rate at which a rank receives in an all-gather, and the latency of one."""

    def gather(count: int) -> float:
        own, whole = torch.ones(count), torch.ones(count * group.size())
        return _seconds(lambda: dist.all_gather_into_tensor(whole, own, group))

    count = 1 << 22
    return 4 * count * (group.size() - 1) / gather(count), gather(16)


def measure_machine() -> dict[str, Any]:
    """The keys of a hardware profile for the memory and both links."""
    source, target = torch.ones(2, 1 << 24)
    memory_rate = 2 * source.nbytes / _seconds(lambda: target.copy_(source))
    ranks = torch.arange(dist.get_world_size()).view(-1, RANKS_PER_HOST)
    within, between = (
        _link(dist.new_subgroups_by_enumeration(groups.tolist(), backend="shardline")[0])
        for groups in (ranks, ranks.T)
    )
    return {
        "ranks_per_host": RANKS_PER_HOST,
        "memory_rate": memory_rate,
        "host_memory_rate": memory_rate,
        "link_rate": within[0],
        "link_latency_seconds": within[1],
        "network_rate": RANKS_PER_HOST * between[0],  # A host's ranks have shared it.
        "network_latency_seconds": between[1],
    }


def _sent_by_hosts() -> int:
    """Collective. What all hosts' interfaces have sent so far."""
    sent = sent_bytes()
    total = torch.tensor(sent if dist.get_rank() % RANKS_PER_HOST == 0 else 0)
    dist.all_reduce(total)
    return int(total)


def main() -> None:
    args = each_rank.start(system=str, model=Path, steps=int)
    if args.system == "machine":
        each_rank.finish(args.directory, measure_machine())
    torch.manual_seed(0)
    config = GPT2Config.from_json_file(args.model)
    model = GPT2LMHeadModel(config)
    parameters = sum(param.numel() for param in model.parameters())
    run = build(model, args.system)
    generator = torch.Generator().manual_seed(dist.get_rank())
    batches = torch.randint(config.vocab_size, (PASSES, 1, TOKENS), generator=generator)

    seconds, losses, sent, sample = [], [], 0, args.directory / "sample"
    for step in range(WARM_UP_STEPS + args.steps):
        if dist.get_rank() == 0:  # The driver watches memory in the last step that warms up.
            sample.touch() if step == WARM_UP_STEPS - 1 else sample.unlink(missing_ok=True)
        if step == WARM_UP_STEPS:
            sent = _sent_by_hosts()
        dist.barrier()
        start = time.perf_counter()
        losses.append([run(b, i == PASSES - 1).item() for i, b in enumerate(batches)][-1])
        dist.barrier()
        seconds.append(time.perf_counter() - start)
    result = {"seconds": seconds[WARM_UP_STEPS:], "losses": losses, "parameters": parameters}
    each_rank.finish(args.directory, result | {"bytes": (_sent_by_hosts() - sent) / args.steps})


if __name__ == "__main__":
    main()
