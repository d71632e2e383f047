"""Two replicas that outlive each other under torchft, and their lighthouse, on this machine.

python replicas.py --kill-at 20

Each replica is a job of its own. With --kill-at, a rank of the second one dies at that step. The
first trains on, the launcher restarts the second, and that takes the first one's state.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import shardline

REPLICAS, WIDTH = 2, 256


def train(args: argparse.Namespace) -> None:
    replica = int(os.environ["REPLICA_GROUP_ID"])
    model = nn.Sequential(nn.Linear(WIDTH, 1024), nn.Tanh(), nn.Linear(1024, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    shardline.shard(model, optimizer, config={"shardline": {"torchft": {"enabled": True}}})
    shardline.resume(model, scheduler)

    rank, device = dist.get_rank(), next(model.parameters()).device
    is_doomed = (replica, rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 0, "0")
    while (step := shardline.step_count(model)) < args.steps:
        if is_doomed and args.kill_at is not None and step >= args.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        seed = (step * REPLICAS + replica) * dist.get_world_size() + rank  # A batch of its own.
        batch = torch.randn(32, WIDTH, generator=torch.Generator().manual_seed(seed)).to(device)
        loss = nn.functional.mse_loss(model(batch), batch[:, :4].sum(1, keepdim=True))
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        live = shardline.live_replicas(model)
        if rank == 0 and live[:1] == (replica,) and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f} with the replicas {live}", flush=True)
        if len(live) < REPLICAS:  # A model this small would finish before the other has started.
            time.sleep(1)

    total = sum(param.detach().double().sum().item() for param in model.parameters())
    if rank == 0:
        print(f"replica {replica} ends with weights that add up to {total!r}", flush=True)
    dist.destroy_process_group()


def launch(args: argparse.Namespace) -> None:
    os.environ.setdefault("RUST_LOG", "error")
    from torchft.coordination import LighthouseServer

    # On a cluster, run the program torchft_lighthouse on a host that will not fail.
    lighthouse = LighthouseServer("127.0.0.1:0", min_replicas=1, heartbeat_timeout_ms=2000)
    port = lighthouse.address().rpartition(":")[2]
    launcher = [sys.executable, "-m", "shardline", "run", "--no_local_rank", "--max_restarts=1"]
    command = [*launcher, f"--num_gpus={args.ranks}", *sys.argv]
    with contextlib.ExitStack() as stack:
        stack.callback(lighthouse.shutdown)
        jobs = []
        for replica in range(REPLICAS):
            variables = {
                "TORCHFT_LIGHTHOUSE": f"http://127.0.0.1:{port}",
                "REPLICA_GROUP_ID": str(replica),
                "NUM_REPLICA_GROUPS": str(REPLICAS),
            }
            if torch.cuda.is_available():  # Each replica takes GPUs of its own.
                cards = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
                cards = cards if cards[0] else list(map(str, range(torch.cuda.device_count())))
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(cards[replica::REPLICAS])
            jobs.append(stack.enter_context(subprocess.Popen(command, env=os.environ | variables)))
            stack.callback(jobs[-1].terminate)
        codes = [job.wait() for job in jobs]
    sys.exit(any(codes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--ranks", type=int, default=2, help="of each replica")
    parser.add_argument("--kill-at", type=int, help="the step at which the second replica dies")
    (train if "REPLICA_GROUP_ID" in os.environ else launch)(parser.parse_args())
