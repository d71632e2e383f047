"""Kills hosts and ranks of a job with snapshots at seeded moments, in network namespaces."""

import itertools
import json
import os
import random
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from host_cluster import Cluster, this_host
from ranks import Setup, on_ranks
from restarting import assert_same_files

import shardline
from shardline._checkpoint import recovery, snapshots

pytestmark = pytest.mark.cpu_only

_FIRST, _, _LAST = os.environ.get("SHARDLINE_KILL_SEEDS", "0-1").partition("-")
SEEDS = range(int(_FIRST), int(_LAST or _FIRST) + 1)
STEPS, SAVE_STEPS = 40, 3
# With about how many seconds each takes.
MOMENTS = {"start-up": 0.3, "restore": 0.08, "step": 0.1, "snapshot": 0.04, "save": 0.08}


class Run:
    """A rank that reaches the moment of the file `plan` stops itself a little later."""

    def __init__(self, directory, snapshots=True, local=False):
        self.directory, self.snapshots, self.local = directory, snapshots, local
        self.let_reach(STEPS)

    def _put(self, name, value):
        (draft := self.directory / f"{name}.{os.getpid()}").write_text(json.dumps(value))
        draft.rename(self.directory / name)

    def get(self, name):
        try:
            return json.loads((self.directory / name).read_text())
        except FileNotFoundError:
            return None

    def let_reach(self, step):
        self._put("limit", step)

    def plan(self, host, moment, delay_s):
        (self.directory / "victim").unlink(missing_ok=True)
        self._put("plan", [host, moment, delay_s])

    def at(self, moment):
        if (plan := self.get("plan")) and plan[:2] == [this_host(), moment]:
            try:
                (self.directory / "plan").unlink()
            except FileNotFoundError:  # The host's other rank has taken it.
                return
            threading.Timer(plan[2], self._freeze).start()

    def _freeze(self):
        self._put("victim", os.getpid())
        os.kill(os.getpid(), signal.SIGSTOP)

    def _announce(self, owner, name, moment):
        inner = getattr(owner, name)
        setattr(owner, name, lambda *args: (self.at(moment), inner(*args))[1])

    def train(self):
        self.at("start-up")
        self._announce(recovery, "recover", "restore")
        self._announce(snapshots.Snapshots, "_begin", "snapshot")
        torch.manual_seed(0)
        layers = [torch.nn.Linear(4, 500), torch.nn.Tanh(), torch.nn.Linear(500, 500)]
        model = torch.nn.Sequential(*layers, torch.nn.Tanh(), torch.nn.Linear(500, 1))
        own = {"reproducible": True, "timeout_s": 100, "keep_checkpoints": 2}
        config = Setup(3, 0, "copying").config(
            {"reduce_bucket_size": 10**6},
            train_batch_size=24,
            train_micro_batch_size_per_gpu=2,
            optimizer={"type": "AdamW", "params": {"lr": 0.01}},
            scheduler={"type": "WarmupDecayLR", "params": {"total_num_steps": 50}},
            checkpoint={"use_node_local_storage": self.local},
            shardline=own | ({"snapshot": {"every_steps": 1}} if self.snapshots else {}),
        )
        engine, _, loader, _ = shardline.initialize(
            model=model, config=config, training_data=torch.randn(120, 4)
        )
        run = "run" if self.local else self.directory / "run"
        engine.load_checkpoint(run)
        began, batches = engine.global_steps, shardline.utils.RepeatingLoader(loader)
        while (step := engine.global_steps) < STEPS:
            if dist.get_rank() == 0:
                self._put("at", {"began": began, "step": step, "ranks": dist.get_world_size()})
                with open(self.directory / "steps", "a") as steps:
                    print(step, file=steps)
            while self.get("limit") <= step:
                time.sleep(0.01)
            self.at("step")
            while engine.global_steps == step:
                inputs = next(batches)
                engine.backward((engine(inputs) - inputs[:, :1].sin()).square().mean())
                engine.step()
            if engine.global_steps % SAVE_STEPS == 0:
                self.at("save")
                engine.save_checkpoint(run)
        engine.save_16bit_model(self.directory, "weights.bin")

    def most_steps_lost(self):
        steps = list(map(int, (self.directory / "steps").read_text().split()))
        return max(before - after for before, after in itertools.pairwise(steps))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("unbroken"), snapshots=False)
    on_ranks(1, stress=False)(lambda rank: run.train())
    return run.directory / "weights.bin"


def reach(cluster, run, step):
    def is_there():
        assert not any(cluster.exit_codes().values())
        return (run.get("at") or {}).get("step") == step

    run.let_reach(step)
    cluster.wait_until(is_there)


def finish(cluster, run, unbroken):
    run.let_reach(STEPS)
    cluster.finish()
    assert_same_files(run.directory / "weights.bin", unbroken)


@pytest.mark.parametrize("seed", SEEDS)
def test_kills_at_any_moment_change_no_bit_and_lose_at_most_one_step(seed, tmp_path, unbroken):
    chance = random.Random(seed)
    run, flags = Run(tmp_path, local=seed % 2 == 1), f"--num_nodes=2 --num_gpus={1 + seed % 2}"

    def kill(host, moment, *, is_host, start=lambda: None):
        run.plan(host, moment, chance.uniform(0, MOMENTS[moment]))
        start()
        cluster.wait_until(lambda: run.get("victim") or any(cluster.exit_codes().values()))
        (tmp_path / "at").unlink(missing_ok=True)
        if is_host:
            cluster.kill(host)
        else:
            os.kill(run.get("victim"), signal.SIGKILL)

    run.let_reach(0)
    with Cluster(tmp_path, 2) as cluster:
        for host in (0, 1):
            cluster.run(host, flags, run.train)
        step = chance.randrange(3)
        reach(cluster, run, step)
        # Rank 0's host is lost in the first of them.
        for turn, moment in enumerate(chance.sample(["step", "snapshot", "save"], 3)):
            host, is_host = (0, True) if turn == 0 else (chance.randrange(2), turn == 1)
            kill(host, moment, is_host=is_host, start=lambda: run.let_reach(step + SAVE_STEPS))
            if is_host:  # Its replacement is lost too.
                again = ["restore", "start-up"][(seed + turn) % 2]
                kill(host, again, is_host=True, start=lambda: cluster.run(host, flags, run.train))  # noqa: B023
                cluster.run(host, flags, run.train)
            reach(cluster, run, step := step + SAVE_STEPS + 2)
        finish(cluster, run, unbroken)
    assert run.most_steps_lost() <= 1


def test_snapshots_follow_a_change_of_hosts_and_the_loss_of_all_falls_back(tmp_path, unbroken):
    run, flags = Run(tmp_path), "--num_nodes=1:3"
    with Cluster(tmp_path, 3) as cluster:
        run.let_reach(0)
        for host in range(3):
            cluster.run(host, flags, run.train)
        cluster.wait_until(lambda: (run.get("at") or {}).get("ranks") == 3)
        reach(cluster, run, 5)
        cluster.kill(0)
        reach(cluster, run, 8)
        assert run.get("at")["ranks"] == 2
        assert run.most_steps_lost() <= 1
        for host in (1, 2):
            cluster.plug(host, connected=False)
        for host in (1, 2):
            cluster.kill(host)
        (tmp_path / "at").unlink()
        cluster.run(0, flags, run.train)  # Only the rendezvous knows of the checkpoint.
        reach(cluster, run, 10)
        assert run.get("at") == {"began": 6, "step": 10, "ranks": 1}
        assert "going on after step 6" in cluster.log(0)
        finish(cluster, run, unbroken)


def test_a_job_that_has_lost_everything_does_not_start_anew(tmp_path):
    run = Run(tmp_path, local=True)
    with Cluster(tmp_path, 2) as cluster:
        run.let_reach(0)
        cluster.run(0, "--num_nodes=1", run.train)
        reach(cluster, run, 4)
        cluster.kill(0)
        cluster.run(1, "--num_nodes=1 --max_restarts=0", run.train)
        assert cluster.wait() == {1: 1}
        assert "but no whole snapshot is left" in cluster.log(1)
    assert run.most_steps_lost() < 0
