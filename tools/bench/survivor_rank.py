"""One rank of a replica under torchft, or the lighthouse. It runs until it is killed.

The first rank of each replica appends a line to its file for every step that counts.
"""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torchft
from torchft.coordination import LighthouseServer

VOCABULARY, TOKENS = 8192, 128
# Takes a batch, and returns the loss, the steps so far, and the replicas whose batches counted.
Step = Callable[[torch.Tensor], tuple[float, int, int]]


def with_shardline(model: Any, timeout_s: float) -> Step:
    from systems import CLIP, adamw

    import shardline

    config = {"shardline": {"transport": "gloo", "torchft": {"timeout_s": timeout_s}}}
    model, optimizer = shardline.shard(model, adamw(model), config=config)

    def step(tokens: torch.Tensor) -> tuple[float, int, int]:
        optimizer.zero_grad()
        (loss := model(tokens, labels=tokens).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        return loss.item(), shardline.step_count(model), len(shardline.live_replicas(model))

    return step


def with_fsdp2(model: Any, timeout_s: float) -> Step:
    """As torchtitan has it: an asynchronous quorum, and an all-reduce after each reduce-scatter."""
    from systems import CLIP, adamw
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torchft.process_group import ManagedProcessGroup

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    units = [*model.model.layers, model]
    for unit in units:
        fully_shard(unit, mesh=mesh)
    inner = adamw(model)
    # Taken once, as torchtitan does, since torchft asks for it in the middle of a forward pass.
    state = dict(zip(("model", "optimizer"), get_state_dict(model, inner), strict=True))

    def load(new: dict[str, Any]) -> None:
        set_state_dict(
            model, inner, model_state_dict=new["model"], optim_state_dict=new["optimizer"]
        )
        state["model"], state["optimizer"] = get_state_dict(model, inner)

    timeout = timedelta(seconds=timeout_s)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timeout=timeout),
        load_state_dict=load,
        state_dict=lambda: state,
        min_replica_size=1,
        timeout=timeout,
        connect_timeout=timeout,
        replica_id=f"fsdp2_{os.environ['REPLICA_GROUP_ID']}",
        hostname="127.0.0.1",
    )
    replicas = ManagedProcessGroup(manager)
    replicas.register("dp_replicate")
    for unit in units:
        unit.set_all_reduce_hook(lambda shard: dist.all_reduce(shard, dist.ReduceOp.AVG, replicas))
    optimizer = torchft.Optimizer(manager, inner)

    def step(tokens: torch.Tensor) -> tuple[float, int, int]:
        optimizer.zero_grad()
        (loss := model(tokens, labels=tokens).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        return loss.item(), manager.current_step(), manager.num_participants()

    return step


def train(system: str, layers: int, timeout_s: float, log: Path) -> None:
    from small_llama import llama

    model = llama(layers, 512, 8, VOCABULARY)
    step = {"shardline": with_shardline, "fsdp2": with_fsdp2}[system](model, timeout_s)
    rank, replica, steps = dist.get_rank(), int(os.environ["REPLICA_GROUP_ID"]), 0
    while True:
        generator = torch.Generator().manual_seed((steps * 2 + replica) * 2 + rank)
        before = steps
        loss, steps, replicas = step(torch.randint(512, (1, TOKENS), generator=generator))
        if rank == 0 and steps > before:
            with log.open("a") as file:
                print(json.dumps([time.monotonic(), steps, replicas, loss]), file=file)


def serve(port: str, heartbeat_s: float) -> None:
    server = LighthouseServer(
        f"127.0.0.1:{port}",
        min_replicas=1,
        join_timeout_ms=10_000,
        quorum_tick_ms=100,
        heartbeat_timeout_ms=int(1000 * heartbeat_s),
    )
    signal.pause()
    server.shutdown()


if __name__ == "__main__":
    if sys.argv[1] == "lighthouse":
        serve(sys.argv[2], float(sys.argv[3]))
    else:
        train(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), Path(sys.argv[4]))
