"""The log line of `steps_per_print`, and the monitors."""

import csv
import functools
import logging.handlers
import os
import re
import resource
import subprocess
import sys
import threading
import time
from unittest import mock

import gpus
import pytest
import torch
import torch.distributed as dist
from monitor_stand_ins import Comet, Wandb
from parity import SGD, Pair, mlp, regression
from ranks import Setup, on_ranks, setups
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import shardline
from shardline import _native
from shardline.monitor.config import DeepSpeedMonitorConfig, get_monitor_config
from shardline.monitor.monitor import MonitorMaster

ON = {"enabled": True}
LOSS = "Train/Samples/train_loss"
one_setup = setups(stages=[3], ranks=[2], paths=["copying"], tiers=False)


def files(directory):
    section = {"enabled": True, "output_path": str(directory), "job_name": "job"}
    return {"csv_monitor": section, "tensorboard": section}


def csv_series(directory, tag):
    with open(directory / "job" / f"{tag.replace('/', '_')}.csv") as file:
        header, *rows = csv.reader(file)
    assert header == ["step", tag.rpartition("/")[2]]
    return [(int(step), float(value)) for step, value in rows]


def board_series(directory, tag):
    events = EventAccumulator(str(directory / "job")).Reload().Scalars(tag)
    return [(event.step, event.value) for event in events]


def listen():
    """Returns a function that gives the messages so far which hold a text."""
    handler = logging.handlers.BufferingHandler(1000)
    shardline.utils.logger.addHandler(handler)
    return lambda text: [r.getMessage() for r in handler.buffer if text in r.getMessage()]


def start(config):
    return shardline.initialize(model=mlp(), optimizer=SGD, config=config)[0]


def train(engine, steps=1):
    for _ in range(steps):
        engine.backward(regression(engine, dist.get_rank()))
        engine.step()


@one_setup
def test_every_monitor_and_the_log_give_the_figures_of_plain_pytorch(setup, tmp_path):
    @on_ranks(setup.ranks)
    def _(rank):
        said, wandb, comet = listen(), Wandb(), Comet()
        extra = {"wandb": ON, "comet": ON | {"samples_log_interval": 1}, **files(tmp_path)}
        extra |= {"steps_per_print": 2, "wall_clock_breakdown": True}
        pair = Pair(setup.config(gradient_accumulation_steps=2, **extra))
        engine, losses, norms = pair.engine, [], []
        ballast = 128 << 20  # Only rank 1 has it, and only for a moment.
        began = time.perf_counter()
        for step in range(2):
            if rank == step == 1:
                torch.ones(ballast, dtype=torch.uint8)
            seeds = [pair.seed(r, micro_step) for r in range(2) for micro_step in range(2)]
            losses.append(sum(regression(pair.reference.model, s).item() for s in seeds) / 4)
            pair.reference_backward(regression)
            engine.backward(100 * regression(engine, 7))
            engine.zero_grad()  # So that loss does not count.
            for micro_step in range(2):
                engine.backward(regression(engine, pair.seed(rank, micro_step))).detach().zero_()
                engine.step()
            norms.append(pair.reference.step())
            pair.steps += 1
        seconds = time.perf_counter() - began
        engine.destroy()
        if rank == 1:
            assert (said("step"), wandb.run, comet.running) == ([], None, None)
            return

        readers = [wandb.run.series, comet.running.series]
        readers += [lambda tag: csv_series(tmp_path, tag), lambda tag: board_series(tmp_path, tag)]
        for read in readers:

            def values(name, read=read):
                samples, numbers = zip(*read(f"Train/Samples/{name}"), strict=True)
                assert samples == (4, 8)
                return list(numbers)

            assert values("train_loss") == pytest.approx(losses, rel=1e-5)
            assert values("grad_norm") == pytest.approx(norms, rel=1e-5)
            assert values("lr") == pytest.approx([0.1, 0.1])
            assert min(values("elapsed_time_ms_backward")) > 0
            passes = [values(f"elapsed_time_ms_{phase}") for phase in ("forward", "backward")]
            counted = sum(4 / rate for rate in values("samples_per_second"))
            assert sum(map(sum, passes)) / 1000 < counted < seconds
            before, after = values("peak_memory_gib")
            if gpus.CUDA or not gpus.MODE:
                assert after - before == pytest.approx(ballast / 2**30, rel=0.5)

        (line,) = said("skipped=")
        pattern = r"step=2, skipped=0, lr=\[0.1\], loss=(.*), grad_norm=(.*), "
        pattern += r"samples_per_second=(.*), peak_memory=[\d.]+ .iB"
        loss, norm, rate = map(float, re.fullmatch(pattern, line).groups())
        assert (loss, norm) == pytest.approx((losses[1], norms[1]), rel=2e-5)
        assert sum(map(sum, passes)) / 1000 < 8 / rate < seconds
        assert len(said("took: forward")) == 2


@one_setup
def test_a_step_that_reports_nothing_reads_no_loss_and_exchanges_nothing(setup):
    class Reads(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in ("item", "__float__", "tolist", "cpu")
            return function(*args, **(kwargs or {}))

    @on_ranks(setup.ranks)
    def _(rank):
        said, engine = listen(), start(setup.config(steps_per_print=3))
        costs, exchanges = [], mock.Mock(wraps=_native.Engine.exchange)
        _native.Engine.exchange = functools.partialmethod(exchanges)
        for step in range(1, 7):
            loss = regression(engine, rank)
            exchanges.reset_mock()
            with Reads() as reads:
                # The engine never sees the loss of a backward pass that is not its own.
                loss.backward() if step == 6 else engine.backward(loss)
                engine.step()
            costs.append((exchanges.call_count, reads.count))
        assert costs == [(0, 0), (0, 0), (1, 1), (0, 0), (0, 0), (1, 0)]
        assert ["loss=" in line for line in said("grad_norm=")] == [True, False] * (rank == 0)


@pytest.mark.cpu_only
def test_wandb_and_comet_take_their_keys_and_share_a_run():
    base = Setup(2, 1, "copying").config()

    @on_ranks(1)
    def _(rank):
        said, wandb, comet = listen(), Wandb(), Comet()
        keys = {"project": "p", "workspace": "w", "api_key": "s3cret", "experiment_key": "k"}
        keys |= {"mode": "create", "online": False}
        own = {"experiment_name": "n", "samples_log_interval": "2"}
        sections = {"wandb": ON | {"team": "t", "group": "g"}, "comet": ON | keys | own}
        engine = start(base | sections)
        assert wandb.run.arguments == {"project": "deepspeed", "entity": "t", "group": "g"}
        assert (comet.running.arguments, comet.running.name) == (keys, "n")
        assert engine.monitor.comet_monitor.experiment is comet.running
        assert said("comet.api_key=***") and not said("s3cret") and not said("no effect")
        train(engine, 5)
        assert [samples for samples, _ in wandb.run.series(LOSS)] == [1, 2, 3, 4, 5]
        assert [samples for samples, _ in comet.running.series(LOSS)] == [1, 3, 5]

        # The script has its own run, and logs by its own count or, as the Trainer does, by none.
        for every, counts in ((1, True), (3, True), (1, False), (3, False)):
            run, experiment = wandb.init(), comet.start()
            engine = start(base | {"train_micro_batch_size_per_gpu": 8, "wandb": ON, "comet": ON})
            for step in range(7):
                train(engine)
                if step % every == 0:
                    wandb.log({"own": step}, step=step if counts else None)
                    experiment.log_metric("own", step, step=step)
            assert (wandb.run, comet.running, run.dropped) == (run, experiment, [])
            assert [r["own"] for r in run.rows.values() if "own" in r] == [*range(0, 7, every)]
            assert [samples for samples, _ in run.series(LOSS)] == [*range(8, 64, 8)]
            engine.monitor.write_events([("Eval/loss", torch.tensor(2.0), 56)])
            assert run.series("Eval/loss") == experiment.series("Eval/loss") == [(56, 2)]
            assert experiment.curr_step == 6

        wandb.run = None  # The script has finished its run, and starts another.
        train(engine, 2)
        assert len(said("there is no wandb run")) == 1
        run = wandb.init()
        train(engine)
        assert [samples for samples, _ in run.series(LOSS)] == [80]


@pytest.mark.cpu_only
def test_a_missing_package_is_an_error_on_every_rank():
    @on_ranks(2)
    def _(rank):
        packages = {"wandb": "wandb", "comet": "comet_ml", "tensorboard": "tensorboard"}
        for section, package in packages.items():
            sys.modules[package] = None
            with pytest.raises(ValueError, match=f"'{section}.enabled' .*pip install {package}"):
                start(Setup(2, 2, "copying").config(**{section: ON}))


@pytest.mark.cpu_only
def test_training_outlasts_monitors_that_fail_or_hang(tmp_path):
    (tmp_path / "job").mkdir()
    os.mkfifo(tmp_path / "job/Train_Samples_lr.csv")  # Opening it blocks, as on a lost file server.

    @on_ranks(2)
    def _(rank):
        said, wandb, comet = listen(), Wandb(), Comet()
        reachable, init = threading.Event(), wandb.init
        wandb.init = lambda **arguments: reachable.wait() and init(**arguments)
        comet.start = lambda api_key, **_: sys.exit(1) if api_key is None else int(api_key)
        sections = {"wandb": ON, "comet": ON | {"api_key": "s3cret"}, **files(tmp_path)}
        engine = start(Setup(2, 2, "copying").config(timeout_s=10, **sections))
        train(engine, 3)
        reachable.set()
        engine.destroy()
        if rank == 0:
            assert [samples for samples, _ in wandb.run.series(LOSS)] == [2, 4, 6]
            assert [samples for samples, _ in board_series(tmp_path, LOSS)] == [2, 4, 6]
            assert said("'csv_monitor' has not taken its last values")
            assert len(said("'comet' has failed")) == 1 and not said("s3cret")
            MonitorMaster(DeepSpeedMonitorConfig(comet=ON)).close()
            assert said("SystemExit")


@pytest.mark.cpu_only
def test_training_outlasts_a_full_disk(tmp_path):
    @on_ranks(3)
    def _(rank):
        said, engine = listen(), start(Setup(2, 3, "gloo").config(**files(tmp_path)))
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        # The limit cuts a record of each file in two.
        for limits in (usual, (20, usual[1]), (40, usual[1]), (170, usual[1]), usual):
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            train(engine)
        engine.destroy()
        assert len(said("File too large")) == (
            len(os.listdir(tmp_path / "job")) if rank == 0 else 0
        )

    samples = [3, 6, 9, 12, 15]
    assert csv_series(tmp_path, "Train/Samples/lr") == [(count, 0.1) for count in samples]
    assert [step for step, _ in board_series(tmp_path, LOSS)] == samples


@pytest.mark.cpu_only
def test_a_monitor_of_the_scripts_own(tmp_path):
    config = get_monitor_config({"train_batch_size": 2, "wandb": {"group": "g"}, **files(tmp_path)})
    assert (config.enabled, config.wandb.group, config.comet.samples_log_interval) == (
        True,
        "g",
        100,
    )
    assert not DeepSpeedMonitorConfig().enabled
    with pytest.raises(ValueError, match=r"did you mean 'wandb\.project'"):
        DeepSpeedMonitorConfig(wandb={"projekt": "p"})
    monitor = MonitorMaster(config)
    assert (monitor.wandb_monitor, monitor.csv_monitor.job_name) == (None, "job")
    monitor.write_events([("Eval/loss", torch.tensor(0.5), 3), ("=1+1", 2, 3)])
    with pytest.raises(ValueError, match="could not convert"):
        monitor.write_events([("Eval/loss", "low", 4)])
    monitor.close()
    assert csv_series(tmp_path, "Eval/loss") == board_series(tmp_path, "Eval/loss") == [(3, 0.5)]
    assert (tmp_path / "job/=1+1.csv").read_text().splitlines() == ["step,'=1+1", "3,2.0"]


@pytest.mark.cpu_only
def test_a_slow_monitor_gets_its_last_values_before_its_run_ends():
    script = """
import atexit, time
from monitor_stand_ins import Comet, Experiment, Run, Wandb
from shardline.monitor.config import DeepSpeedMonitorConfig
from shardline.monitor.monitor import MonitorMaster

wandb, comet = Wandb(), Comet()
wandb.init()
Experiment.log_metric = lambda own, *_, step: time.sleep(1.2) or own.metrics.append(step)
Run.define_metric = lambda run, name, step_metric: time.sleep(1.5)
atexit.register(lambda: print([row["loss"] for row in wandb.run.rows.values()]))
on = {"enabled": True}
monitor = MonitorMaster(DeepSpeedMonitorConfig(wandb=on, comet=on))
for samples in range(2):
    monitor.write_events([("loss", samples, 100 * samples)])
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script]
    output = subprocess.check_output(command, env=environment, text=True, timeout=200)
    assert output.splitlines() == ["ended with 2", "[0.0, 1.0]"]
