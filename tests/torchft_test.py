"""Replicas under torchft train as one plain process, and outlive each other."""

import itertools
import os
import random
import signal
import sys
import time

import pytest
import torch
from interpreter import run_python
from ranks import Setup, on_ranks
from replica_jobs import Cluster
from replica_runs import (
    CLIP,
    Engined,
    Looped,
    Model,
    adamw,
    assert_same_bits,
    config_of,
    inputs,
    plain,
    rmsprop,
    weights,
)

import shardline
from shardline._replicas.quorum import Quorum


@pytest.mark.parametrize(
    ("setup", "route", "make", "micros"),
    [
        (Setup(0, 2, "copying"), Looped, adamw, 2),
        (Setup(1, 2, "copying"), Engined, rmsprop, 2),
        (Setup(2, 2, "copying", ("nvme", "none")), Engined, adamw, 1),
        (Setup(3, 2, "copying"), Looped, rmsprop, 1),
        (Setup(3, 2, "gloo"), Engined, adamw, 2),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_two_replicas_train_as_one_process_on_all_their_batches(setup, route, make, micros):
    def body(replica, rank):
        run = route(setup, replica, rank, make, micros, min_replicas=2)
        return [run.step() for _ in range(4)], run.state(), shardline.live_replicas(run.model)

    with Cluster(together=2) as cluster:
        (norms, state, live), other = cluster.run(body)
    expected, expected_norms = plain([(0, 1)] * 4, make, micros)
    assert min(expected_norms) > CLIP
    assert norms == pytest.approx(expected_norms, rel=1e-4)
    torch.testing.assert_close(state[0], expected, rtol=1e-4, atol=1e-6)
    assert_same_bits(state, other[1])
    assert live == other[2] == (0, 1)


@pytest.mark.parametrize(("route", "key"), [(Looped, "scaled"), (Engined, "fp16")])
def test_an_overflow_in_one_replica_skips_the_step_in_all(route, key):
    def body(replica, rank):
        run = route(Setup(2, 1, "copying"), replica, rank, **{key: True})
        run.step()
        before = run.state()
        run.step(factor=float("inf") if replica else 1.0)
        skipped = run.state()
        torch.testing.assert_close(skipped[0], before[0], rtol=0, atol=0)
        run.step()
        return run.state()

    with Cluster(together=2) as cluster:
        assert_same_bits(*cluster.run(body, size=1))


def at_transfer(number, act):
    """Calls `act(quorum)` after so many more transfers of this rank."""
    own, counter = Quorum._run, itertools.count(1)

    def run(quorum, launch):
        done = own(quorum, launch)
        if next(counter) == number:
            act(quorum)
        return done

    Quorum._run = run


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def train_until(run, lives):
    """Returns the replicas of each step, once those end with `lives`."""
    seen = []
    while seen[-len(lives) :] != lives:
        run.step()
        seen.append(shardline.live_replicas(run.model))
        time.sleep(0.05 * (len(seen[-1]) == 1))
    return seen


BOTH = [(0, 1)] * 2


def await_start(path):
    """The first replica must be training, or the second would lead."""
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("seed", "route", "options"),
    [
        (0, Looped, {"scaled": True}),
        (1, Engined, {"fp16": True, "micros": 2}),
        (2, Looped, {"make": rmsprop}),
    ],
)
def test_the_survivor_goes_on_and_a_killed_replica_rejoins_with_its_bits(
    seed, route, options, tmp_path
):
    """The first seed kills between two steps, and the others among the transfers of one."""
    generator, setup = random.Random(seed), Setup(3 - seed % 2, 2, "copying")
    victim, killed_rank, transfer = seed % 2, generator.randrange(2), generator.randint(1, 4)
    alone = (1 - victim,)

    def survivor(replica, rank):
        run = route(setup, replica, rank, **options)
        (tmp_path / "started").touch()
        lives = train_until(run, BOTH) + train_until(run, [alone, *BOTH])
        return lives, run.state()

    def doomed(replica, rank):
        run = route(setup, replica, rank, **options)
        train_until(run, BOTH)
        if rank == killed_rank:
            at_transfer(transfer, die) if seed else die()
        try:
            run.step()
        finally:
            time.sleep(60)

    def restarted(replica, rank):
        run = route(setup, replica, rank, **options)
        first, draw = shardline.step_count(run.model), torch.rand(1)
        Model(seed=replica)
        assert draw == torch.rand(1), "it has taken the other's random numbers"
        train_until(run, BOTH)
        return first, run.state()

    with Cluster() as cluster:
        job = cluster.start(1 - victim, survivor)
        await_start(tmp_path / "started")
        cluster.start(victim, doomed).await_kill()
        first, rejoined = cluster.start(victim, restarted).result()
        lives, state = job.result()
    assert_same_bits(state, rejoined)
    assert first == len(lives) - 2
    assert state[1][0] == len(lives), "a step was dropped"
    if seed == 0:
        assert victim == 0
        torch.testing.assert_close(state[0], plain(lives, seed=1)[0], rtol=1e-3, atol=1e-5)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("number", "timeout_s"), [(signal.SIGKILL, 20), (signal.SIGSTOP, 3)], ids=["killed", "frozen"]
)
def test_two_of_three_keep_the_same_bits_after_a_loss_between_buckets(number, timeout_s):
    """A frozen replica closes no socket, as when its host has lost power."""

    def body(replica, rank):
        run = Looped(Setup(2, 1, "copying"), replica, rank, timeout_s=timeout_s)
        train_until(run, [(0, 1, 2)] * 2)
        if replica == 1:  # After the roll, the flags and the first bucket.
            at_transfer(3, lambda _: os.kill(os.getpid(), number))
        return train_until(run, [(0, 2)] * 2), run.state()

    with Cluster(together=2) as cluster:
        jobs = [cluster.start(replica, body, size=1, replicas=3) for replica in range(3)]
        (lives, state), (_, other) = jobs[0].result(), jobs[2].result()
    assert lives == [(0, 2)] * 2
    assert_same_bits(state, other)


def test_a_replica_that_misses_a_commit_takes_the_state_of_the_one_that_made_it():
    def body(replica, rank):
        run = Looped(Setup(3, 2, "copying"), replica, rank, scaled=True)
        run.step()
        if (replica, rank) == (1, 0):
            own = Quorum.commit

            def commit(quorum):
                Quorum.commit = own
                quorum._manager.report_error(RuntimeError("the last bytes were lost"))
                return own(quorum)

            Quorum.commit = commit
        lives = []
        while shardline.step_count(run.model) < 6:
            run.step()
            lives.append(shardline.live_replicas(run.model))
        return run.state(), lives

    with Cluster(together=2) as cluster:
        (state, lives), (other, other_lives) = cluster.run(body)
    assert_same_bits(state, other)
    assert lives == [(0, 1), (0,), (0, 1), (0, 1), (0, 1)]
    assert other_lives == [(), (0, 1), (0, 1), (0, 1)]


def test_a_replica_whose_weights_were_written_takes_the_leaders():
    def body(replica, rank):
        run = Looped(Setup(3, 2, "copying"), replica, rank)
        run.step()
        for param in run.model.parameters() if replica == 1 else ():
            param.data.add_(1e-5)
        while shardline.step_count(run.model) < 5:
            run.step()
        return run.state()

    with Cluster(together=2) as cluster:
        assert_same_bits(*cluster.run(body))


def test_replicas_share_out_the_data_and_go_on_from_the_checkpoint_of_one(tmp_path):
    def body(replica, rank):
        model = Model()
        config = config_of(Setup(2, 1, "copying"))
        engine, _, loader, _ = shardline.initialize(
            model=model, optimizer=adamw(model), training_data=range(8), config=config
        )
        samples = []
        for sample in loader:
            samples.append(int(sample))
            engine.backward(engine(*inputs(int(sample), replica, rank)))
            engine.step()
            if engine.global_steps == 2 and shardline.live_replicas(engine)[0] == replica:
                engine.save_checkpoint(tmp_path)
        engine.load_checkpoint(tmp_path)
        assert shardline.live_replicas(engine) == ()
        engine.backward(engine(*inputs(0, replica, rank)))
        engine.step()
        return samples, (weights(model), engine.global_steps)

    with Cluster(together=2) as cluster:
        (samples, state), (other_samples, other) = cluster.run(body, size=1)
    assert sorted(samples + other_samples) == list(range(8))
    assert_same_bits(state, other)
    assert state[1] == 3


@pytest.mark.cpu_only
def test_a_newcomer_that_does_not_fit_gets_an_error_and_the_other_goes_on(tmp_path):
    setup = Setup(3, 1, "copying")

    def survivor(replica, rank):
        run = Looped(setup, replica, rank, timeout_s=2)
        for _ in range(2):
            run.step()
        (tmp_path / "started").touch()
        while not (tmp_path / "over").exists():
            run.step()
            time.sleep(0.02)
        return shardline.live_replicas(run.model)

    def misfits(replica, rank):
        with pytest.raises(ValueError, match="1 differs from replica 0 in the optimizer"):
            Looped(setup, replica, rank, rmsprop)
        os.environ["REPLICA_GROUP_ID"] = "0"
        with pytest.raises(ValueError, match="another job is replica 0 already"):
            Looped(setup, replica, rank)
        os.environ["REPLICA_GROUP_ID"] = "1"
        run = Looped(setup, replica, rank)
        run.optimizer.param_groups[0]["lr"] = 1.0
        with pytest.raises(ValueError, match="other learning rates than replica 0"):
            run.step()

    with Cluster() as cluster:
        job = cluster.start(0, survivor, size=1)
        await_start(tmp_path / "started")
        cluster.start(1, misfits, size=1).result()
        (tmp_path / "over").touch()
        assert job.result() == (0,)


@pytest.mark.cpu_only
def test_a_failed_transfer_is_tried_again_but_not_for_ever():
    def body(replica, rank):
        run = Looped(Setup(2, 1, "copying"), replica, rank, timeout_s=600)
        own, failures = Quorum.sum, [replica]

        def broken():
            raise RuntimeError("the link is down")

        def total(quorum, values):
            failures[0] -= 1
            return quorum._run(broken) if failures[0] >= 0 else own(quorum, values)

        Quorum.sum = total
        run.step()
        state, failures[0] = run.state(), 100
        with pytest.raises(RuntimeError, match="failed 10 times in a row: the link is down"):
            run.step()
        return state

    with Cluster(together=2) as cluster:
        state, other = cluster.run(body, size=1)
    assert_same_bits(state, other)
    torch.testing.assert_close(state[0], plain([(0, 1)], size=1)[0], rtol=1e-4, atol=1e-6)


@pytest.mark.cpu_only
def test_a_newcomer_whose_leader_dies_does_not_start_the_run_again(tmp_path):
    def body(replica, rank):
        if replica:
            with pytest.raises(RuntimeError, match="but every replica that had it has gone"):
                Looped(Setup(3, 1, "copying"), replica, rank)
            return
        run, Quorum.send = Looped(Setup(3, 1, "copying"), replica, rank), die
        while True:
            run.step()
            (tmp_path / "started").touch()

    with Cluster() as cluster:
        cluster.start(0, body, size=1)
        await_start(tmp_path / "started")
        cluster.start(1, body, size=1).result()


@pytest.mark.cpu_only
def test_waits_for_replicas_and_for_the_lighthouse_end():
    def start(deadline_s, **torchft):
        model = Model()
        config = config_of(Setup(3, 1, "copying"), torchft, timeout_s=deadline_s)
        return shardline.initialize(model=model, optimizer=adamw(model), config=config)

    def too_few(replica, rank):
        with pytest.raises(RuntimeError, match=r"only 1 of the 2 that .*min_replicas' asks for"):
            start(1, min_replicas=2)
        engine = start(60)[0]
        with pytest.raises(ValueError, match="a lighthouse serves one model"):
            start(60)
        engine.destroy()

    def no_lighthouse(replica, rank):
        with pytest.raises(RuntimeError, match="cannot reach torchft's lighthouse at http://127"):
            start(60, timeout_s=0.5)

    with Cluster() as cluster:
        cluster.start(0, too_few, size=1).result()
        cluster.lighthouse.kill()
        cluster.start(0, no_lighthouse, size=1).result()


@pytest.mark.cpu_only
def test_bad_input_is_refused_before_anything_connects():
    with Cluster() as cluster:
        good = {"lighthouse": cluster.address, "replica": 0, "replicas": 2}

        def refused(match, torchft=good, make=adamw, call=shardline.shard, **own):
            model = Model()
            with pytest.raises(ValueError, match=match):
                call(model, make(model), config={"shardline": {"torchft": torchft, **own}})

        @on_ranks(1)
        def _(rank):
            refused("'shardline.torchft.lighthouse' is missing, and TORCHFT_LIGHTHOUSE", {})
            refused("lighthouse' must be an address such as", good | {"lighthouse": "no port"})
            refused("replica' is 2, but with 2 replica", good | {"replica": 2})
            refused("min_replicas' is 3, but with 2 replica", good | {"min_replicas": 3})
            os.environ["REPLICA_GROUP_ID"] = "first"
            refused("REPLICA_GROUP_ID must be a whole number", good | {"replica": None})
            refused("cannot be combined with .*reproducible", reproducible=True)
            refused("cannot be combined with .*snapshot", snapshot={"every_steps": 1})
            refused("has no optimizer", make=lambda model: None)
            refused("'rare' requires one and is not in", make=lambda model: adamw(model.layers))
            for module, name in ("shardline._hf.start", "Trainer"), ("lightning.x", "Lightning"):
                scope = {"__name__": module, "shard": shardline.shard}
                call = eval("lambda *args, **kwargs: shard(*args, **kwargs)", scope)
                refused(f"cannot be used with .*{name}", call=call)
            sys.modules["torchft"] = None
            refused(r"needs the package torchft.*pip install 'shardline\[torchft\]'")

            model = Model()
            shardline.shard(model, adamw(model), config={"shardline": {"torchft": False}})
            with pytest.raises(ValueError, match=r"needs config key 'shardline\.torchft'"):
                shardline.live_replicas(model)
            with pytest.raises(ValueError, match="this Model is neither"):
                shardline.step_count(Model())


@pytest.mark.cpu_only
def test_the_example_restarts_its_killed_replica():
    done = run_python(
        "examples/replicas.py", "--ranks=1", "--steps=150", "--kill-at=20", timeout_s=200
    )
    assert "replica 0 goes on from step" in done.stderr.partition("among the replicas [0, 1]")[2]
    totals = [line.split()[-1] for line in done.stdout.splitlines() if "add up to" in line]
    assert len(totals) == 2 and totals[0] == totals[1]
