"""Jobs under `shardline run` that lose, replace and gain hosts, and resume from checkpoints."""

import json
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from backend_network import address
from host_cluster import QUICK, Cluster, this_host
from ranks import Setup, on_ranks

import shardline

pytestmark = pytest.mark.cpu_only

STEPS, MICRO, BATCH, SAMPLES = 9, 2, 12, 36


class Run:
    """Trains for three epochs with a checkpoint in each step, and notes each step's samples."""

    def __init__(self, directory):
        self.directory = directory
        self.let_reach(STEPS)

    def let_reach(self, step):
        """The ranks then wait there."""
        (self.directory / "limit.new").write_text(str(step))
        (self.directory / "limit.new").rename(self.directory / "limit")

    def notes(self):
        lines = (self.directory / "notes").read_text() if self.exists("notes") else ""
        return [json.loads(line) for line in lines.split("\n")[:-1]]

    def exists(self, name):
        return (self.directory / name).exists()

    def is_at(self, step, hosts):
        """Whether ranks on just these hosts have saved or loaded that step, and wait."""
        return self.exists(f"at {step} on {list(hosts)}")

    def train(self):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 40), torch.nn.Tanh(), torch.nn.Linear(40, 1))
        samples = list(enumerate(torch.randn(SAMPLES, 4)))
        config = Setup(3, 0, "copying").config(
            train_batch_size=BATCH,
            train_micro_batch_size_per_gpu=MICRO,
            optimizer={"type": "AdamW", "params": {"lr": 0.01}},
            shardline={"reproducible": True, "timeout_s": 100},
        )
        engine, _, loader, _ = shardline.initialize(
            model=model, config=config, training_data=samples
        )
        engine.load_checkpoint(self.directory / "run")
        batches, hosts = shardline.utils.RepeatingLoader(loader), self._gather(this_host())
        while (step := engine.global_steps) < STEPS:
            if dist.get_rank() == 0:
                (self.directory / f"at {step} on {hosts}").touch()
            while int((self.directory / "limit").read_text()) <= step:
                time.sleep(0.01)
            seen = []
            while engine.global_steps == step:
                numbers, inputs = next(batches)
                engine.backward((engine(inputs) - inputs[:, :1].sin()).square().mean())
                engine.step()
                seen += numbers.tolist()
            seen = sorted(number for part in self._gather(seen) for number in part)
            if dist.get_rank() == 0:
                with open(self.directory / "notes", "a") as notes:
                    print(json.dumps([step, seen]), file=notes)
            engine.save_checkpoint(self.directory / "run", tag="newest")
        engine.save_16bit_model(self.directory, "weights.bin")

    def _gather(self, value):
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    def assert_equals(self, unbroken):
        assert dict(self.notes()) == dict(unbroken.notes())
        ours, theirs = (torch.load(run.directory / "weights.bin") for run in (self, unbroken))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("unbroken"))
    on_ranks(1)(lambda rank: run.train())
    steps = [seen for _, seen in run.notes()]
    for first in range(0, STEPS, 3):
        assert sorted(n for seen in steps[first : first + 3] for n in seen) == list(range(SAMPLES))
    return run


def reach(cluster, run, step, hosts):
    run.let_reach(step)
    cluster.wait_until(lambda: run.is_at(step, hosts) or any(cluster.exit_codes().values()))
    assert run.is_at(step, hosts)


def finish(cluster, run, unbroken):
    run.let_reach(STEPS)
    cluster.finish()
    run.assert_equals(unbroken)


def test_hosts_are_replaced_and_agents_count_their_restarts_differently(tmp_path, unbroken):
    run, flags = Run(tmp_path), "--num_nodes=2 --max_restarts=2"
    run.let_reach(0)
    with Cluster(tmp_path, 4) as cluster:
        for host in (0, 1):
            cluster.run(host, flags, run.train)
        reach(cluster, run, 1, [0, 1])
        assert cluster.kill_rank(1)
        reach(cluster, run, 2, [0, 1])
        cluster.kill(0)  # Rank 0's.
        cluster.run(2, flags, run.train)
        reach(cluster, run, 4, [2, 1])
        cluster.run(3, flags, run.train)
        cluster.wait_until(lambda: "waits as a spare" in cluster.log(3))
        cluster.kill(1, silently=True)
        reach(cluster, run, 6, [2, 3])
        cluster.run(0, flags, run.train)
        cluster.wait_until(lambda: "waits as a spare" in cluster.log(0))
        finish(cluster, run, unbroken)
        cluster.run(0, flags, run.train)
        assert cluster.wait()[0] == 1 and "Give a new job another --rdzv_id" in cluster.log(0)


def test_a_job_shrinks_and_grows_with_the_same_batches(tmp_path, unbroken):
    run, flags = Run(tmp_path), "--num_nodes=1:3"
    run.let_reach(0)
    with Cluster(tmp_path, 3) as cluster:
        for host in range(3):
            cluster.run(host, flags, run.train)
            reach(cluster, run, 0, range(host + 1))
        reach(cluster, run, 2, [0, 1, 2])
        cluster.kill(2)
        reach(cluster, run, 3, [0, 1])  # The end of an epoch.
        os.kill(cluster.launcher(0).pid, signal.SIGTERM)
        assert cluster.launcher(0).wait() == 128 + signal.SIGTERM
        cluster.kill(0)
        reach(cluster, run, 5, [1])
        cluster.run(2, flags, run.train)
        reach(cluster, run, 5, [1, 2])
        finish(cluster, run, unbroken)


@pytest.mark.parametrize("form", ["endpoint", "static"])
def test_the_host_that_serves_the_rendezvous_is_replaced(tmp_path, unbroken, form):
    run = Run(tmp_path)
    run.let_reach(0)

    def start(host):
        where = {
            "endpoint": f"--rdzv_endpoint={address(0)}",
            "static": f"--master_addr={address(0)} --node_rank={host} --max_restarts=3",
        }[form]
        cluster.run(host, f"--num_nodes=2 {where} --rdzv_conf={QUICK}", run.train, meet=False)

    with Cluster(tmp_path, 2, rendezvous=False) as cluster:
        start(1)
        start(0)
        for step, victim in [(2, 0), (4, 1)]:
            reach(cluster, run, step, [0, 1])
            cluster.kill(victim, silently=form == "static" and victim == 0)
            cluster.plug(victim)
            start(victim)
        finish(cluster, run, unbroken)


def test_training_goes_on_while_the_rendezvous_is_away(tmp_path, unbroken):
    run = Run(tmp_path)
    run.let_reach(0)
    with Cluster(tmp_path, 2) as cluster:
        for host in (0, 1):
            cluster.run(host, "--num_nodes=2", run.train)
        reach(cluster, run, 1, [0, 1])
        cluster.kill(cluster.outside)
        cluster.wait_until(lambda: "waiting for the rendezvous" in cluster.log(0))
        reach(cluster, run, 4, [0, 1])
        cluster.serve()
        finish(cluster, run, unbroken)


def test_hosts_that_are_cut_off_from_the_rendezvous_stop_until_it_is_back(tmp_path, unbroken):
    run = Run(tmp_path)
    run.let_reach(0)
    with Cluster(tmp_path, 1) as cluster:
        cluster.run(0, "--num_nodes=1", run.train)
        reach(cluster, run, 2, [0])
        cluster.plug(cluster.outside, connected=False)
        cluster.wait_until(lambda: not cluster.ranks(0))
        assert "cannot reach the rendezvous" in cluster.log(0)
        cluster.plug(cluster.outside)
        finish(cluster, run, unbroken)


def test_another_job_without_a_name_leaves_a_running_one_alone(tmp_path):
    def train():
        signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))
        with open(tmp_path / "starts", "a") as file:
            file.write("+")
        time.sleep(600)

    with Cluster(tmp_path, 2) as cluster:
        launcher = cluster.run(0, "--num_nodes=1:2", train)
        cluster.wait_until((tmp_path / "starts").exists)
        assert cluster.run(1, "--num_nodes=1:2", time.time).wait() == 2
        assert "each job its own --rdzv_id" in cluster.log(1)
        os.kill(launcher.pid, signal.SIGUSR1)  # It is passed on.
        assert launcher.wait() == 0
    assert (tmp_path / "starts").read_text() == "+"


def test_the_ranks_of_one_host_meet_in_a_new_store_after_a_restart(tmp_path):
    def train():
        count = os.environ["TORCHELASTIC_RESTART_COUNT"]
        time.sleep(0.3 * (os.environ["RANK"] == count))  # The other would find a stale address.
        dist.init_process_group("gloo")
        dist.barrier()
        assert count == "2"

    with Cluster(tmp_path, 1, rendezvous=False) as cluster:
        cluster.run(0, "--num_gpus=2 --max_restarts=2", train, meet=False)
        cluster.finish()
        assert "connectFullMesh" not in cluster.log(0)


def test_ranks_do_not_wait_in_start_up_for_a_host_that_is_lost(tmp_path):
    def train():
        (tmp_path / f"started {this_host()}").touch()
        if this_host() == 1:
            time.sleep(600)
        shardline.init_distributed()
        (tmp_path / f"met {this_host()}").write_text(os.environ["_SHARDLINE_RENDEZVOUS"])

    with Cluster(tmp_path, 3) as cluster:
        flags = "--num_nodes=2 --rdzv_id=mine"
        for host in (0, 1):
            cluster.run(host, flags, train)
        cluster.wait_until((tmp_path / "started 1").exists)
        cluster.kill(1)
        cluster.run(2, flags, train)
        cluster.finish()
        for host in (0, 2):
            assert (tmp_path / f"met {host}").read_text() == f"{cluster.endpoint} mine"


def test_a_host_that_has_finished_runs_again_with_one_that_fails_later(tmp_path):
    def train():
        shardline.init_distributed()
        dist.barrier()
        if this_host() == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            while not (tmp_path / "fail").exists():
                time.sleep(0.01)
            raise RuntimeError("too late for the others to notice")
        with open(tmp_path / f"ends {this_host()}", "a") as file:
            file.write(os.environ["RANK"])

    with Cluster(tmp_path, 2) as cluster:
        for host in (0, 1):
            cluster.run(host, f"--num_nodes=2 --num_gpus={2 - host}", train)
        cluster.wait_until(lambda: (tmp_path / "ends 0").exists() and not cluster.ranks(0))
        (tmp_path / "fail").touch()
        cluster.finish()
    assert sorted((tmp_path / "ends 0").read_text()) == list("0011")
    assert (tmp_path / "ends 1").read_text() == "2"


def test_a_job_fails_on_all_hosts_and_can_then_start_again(tmp_path):
    def train():
        if not (tmp_path / "fixed").exists():
            time.sleep(600 * this_host())
            raise RuntimeError("a bug")

    with Cluster(tmp_path, 2) as cluster:
        for host in (0, 1):
            cluster.run(host, "--num_nodes=2 --max_restarts=1", train)
        assert cluster.wait() == {0: 1, 1: 1}
        assert cluster.log(0).count("RuntimeError: a bug") == 2
        assert f"the ranks of {address(0)} failed, with no restart left" in cluster.log(1)
        (tmp_path / "fixed").touch()
        for host in (0, 1):
            cluster.run(host, "--num_nodes=2", train)
        cluster.finish()


def test_waits_end_with_their_cause(tmp_path):
    with Cluster(tmp_path, 4) as cluster:
        short = "--rdzv_conf=join_timeout=3"
        cluster.run(0, f"--num_nodes=2 --rdzv_id=alone {short}", time.time)
        cluster.run(1, f"--num_nodes=2 --rdzv_endpoint={address(0)}:1234 {short}", time.time)
        cluster.run(2, "--num_nodes=2", time.time)
        cluster.run(3, "--num_nodes=3", time.time)
        cluster.wait_until(lambda: 2 in cluster.exit_codes().values())
        for host in (2, 3):
            cluster.kill(host)
        assert cluster.wait() == {0: 1, 1: 1}
        assert "(join_timeout in --rdzv_conf): it needs 2 hosts, and has only" in cluster.log(0)
        assert f"the rendezvous at {address(0)}:1234 does not answer" in cluster.log(1)
        assert "has another --num_nodes" in cluster.log(2) + cluster.log(3)


@pytest.mark.parametrize("restarts", [0, 1])
def test_hosts_with_numbers_of_their_own_keep_them(tmp_path, restarts):
    def train():
        shardline.init_distributed()
        dist.barrier()
        (tmp_path / f"host {this_host()} has rank {dist.get_rank()}").touch()

    with Cluster(tmp_path, 2, rendezvous=False) as cluster:
        flags = f"--num_nodes=2 --master_addr={address(1)} --max_restarts={restarts}"
        for host in (0, 1):
            cluster.run(host, f"{flags} --node_rank={1 - host}", train, meet=False)
        cluster.finish()
    assert all((tmp_path / f"host {host} has rank {1 - host}").exists() for host in (0, 1))


@pytest.mark.parametrize("meet", [False, True])
def test_nothing_outlives_the_real_command_when_it_is_killed(tmp_path, meet):
    script = tmp_path / "train.sh"
    script.write_text(f'#!/bin/sh\nsleep 600 &\ntouch "{tmp_path}/rank $RANK"\nsleep 600\n')
    script.chmod(0o755)
    with Cluster(tmp_path, 1) as cluster:
        launcher = cluster.run(0, "--num_gpus=2 --no_python", script, meet=meet)
        cluster.wait_until(lambda: len(list(tmp_path.glob("rank *"))) == 2)
        assert len(cluster.ranks(0)) == 2
        os.killpg(launcher.pid, signal.SIGKILL)
        assert cluster.wait() == {0: -signal.SIGKILL}
