"""Ctrl-C at any moment leaves an engine that saves one whole step, or says why it cannot."""

import contextlib
import faulthandler
import functools
import itertools
import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from parity import ADAMW, mlp, randn
from ranks import EVERY_SETUP, Setup, on_ranks
from resuming import assert_same, everything

import shardline
from shardline._job import stop_points
from shardline._util import interrupts

pytestmark = pytest.mark.cpu_only
PACKAGE = os.path.dirname(shardline.__file__)


def start(setup):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.manual_seed(0)
    model = mlp(13, 7, 3)
    optimizer = ADAMW(model.parameters())
    return shardline.initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        training_data=randn(0, 50, 13),
        config=setup.config({"stage3_param_persistence_threshold": 0} if setup.stage == 3 else {}),
    )[0]


def step(engine, plain=False):
    batch = next(engine.training_dataloader)
    if plain:
        engine.module(batch).square().mean().backward()
    else:
        engine.backward(engine(batch).square().mean())
    engine.step()


def state(engine):
    return everything(engine) | {"schedule": engine.lr_scheduler.last_epoch}


def interrupt(*_):
    signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def ctrl_c_at(moment):
    """Moments are the calls and returns of the package's functions, and of those that it calls."""
    moments = itertools.count()

    def profile(frame, event, _):
        if frame.f_code.co_filename.startswith(PACKAGE) and next(moments) == moment:
            sys.setprofile(None)
            interrupt()

    sys.setprofile(profile)
    try:
        yield moments
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("plain", [False, True], ids=["engine", "module"])
def test_a_save_after_ctrl_c_at_any_moment_has_one_whole_step(plain, tmp_path):
    @on_ranks(1, stress=False)
    def _(rank):
        setup = Setup(3, 1, "copying")
        engine, resumed = start(setup), start(setup)
        for _ in range(2):
            step(engine, plain)
        engine.save_checkpoint(tmp_path / "start")
        states = {2: state(engine)}
        with ctrl_c_at(-1) as moments:
            step(engine, plain)
        states[3] = state(engine)
        step(engine, plain)
        states[4] = state(engine)

        count, seen = next(moments), set()
        for moment in range(1, count - 50, count // (400 if EVERY_SETUP else 16)):
            engine.load_checkpoint(tmp_path / "start")
            with pytest.raises(KeyboardInterrupt), ctrl_c_at(moment):
                step(engine, plain)
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            engine.save_checkpoint(tmp_path / "end", tag="last")
            resumed.load_checkpoint(tmp_path / "end")
            seen.add(resumed.global_steps)
            assert_same(state(resumed), states[resumed.global_steps])
            step(resumed, plain)  # With the batch that the interrupted step did not finish.
            assert_same(state(resumed), states[resumed.global_steps])
        assert seen == {2, 3}


def test_ranks_stop_at_the_same_point_and_save(tmp_path):
    @on_ranks(3)
    def _(rank):
        engine = start(Setup(3, 3, "copying"))
        step(engine)
        stop_points._GIVE_UP_S, stop_points._ATTEMPT_S = 100, 100  # The machine may be busy.
        layer = engine.module[rank]
        for steps, hook in [
            (1, lambda: layer.register_forward_pre_hook(interrupt)),
            (
                1,
                lambda: layer.register_forward_hook(
                    lambda *a: a[2].register_hook(interrupt) and None
                ),
            ),
            (2, lambda: engine.basic_optimizer.register_step_post_hook(interrupt)),
        ]:
            with hook(), pytest.raises(KeyboardInterrupt):
                step(engine)
            expected = state(engine)
            engine.save_checkpoint(tmp_path)
            engine.load_checkpoint(tmp_path)
            assert engine.global_steps == engine.lr_scheduler.last_epoch == steps
            assert_same(state(engine), expected)

        # Rank 0 has it between two calls, and each of the others in another call.
        stop_points._ATTEMPT_S, stop_points._MOST_ATTEMPTS = 0.3, 100
        hooks = {
            0: contextlib.nullcontext,
            1: lambda: engine.module.register_forward_pre_hook(lambda *_: once()),
            2: lambda: engine.basic_optimizer.register_step_pre_hook(lambda *_: once()),
        }
        once = functools.cache(interrupt)
        with hooks[rank](), pytest.raises(KeyboardInterrupt):
            if rank == 0:
                interrupt()
            for _ in range(20):
                step(engine)
        engine.save_checkpoint(tmp_path)
        engine.load_checkpoint(tmp_path)
        assert engine.global_steps == engine.lr_scheduler.last_epoch >= 3

        # Only rank 0 has it.
        stop_points._GIVE_UP_S, stop_points._MOST_ATTEMPTS = 0.2, 1
        with pytest.raises(RuntimeError, match="different operations") as caught:
            try:
                if rank == 0:
                    interrupt()
                while True:
                    step(engine)
            except KeyboardInterrupt:
                engine.save_checkpoint(tmp_path, tag="alone")
        assert rank != 0 or "save_on_signal" in caught.value.__notes__[-1]
        assert not (tmp_path / "alone").exists()
        dist.barrier()
        with contextlib.suppress(RuntimeError):
            engine.destroy()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_on_one_rank_after_the_last_step_is_not_lost():
    @on_ranks(2)
    def _(rank):
        stop_points._GIVE_UP_S = 0.5
        step(engine := start(Setup(2, 2, "copying")))
        if rank == 0:
            with pytest.raises(KeyboardInterrupt):
                interrupt()
                time.sleep(1000)
        assert engine.global_steps == 1


def test_a_model_that_hangs_can_be_interrupted(tmp_path):
    @on_ranks(1, stress=False)
    def _(rank):
        engine, main = start(Setup(3, 1, "copying")), threading.get_ident()

        def hang(presses):
            interrupt()
            if presses == 2:
                threading.Timer(0.6, signal.pthread_kill, (main, signal.SIGINT)).start()
            time.sleep(1000)

        for presses, interrupts._PATIENCE_S in [(2, 1000), (1, 0.2)]:
            hook = engine.module[1].register_forward_hook(lambda *_, n=presses: hang(n))
            with hook, pytest.raises(KeyboardInterrupt):
                step(engine)
            engine.save_checkpoint(tmp_path)
        time.sleep(0.3)  # No reminder follows.


def test_a_handler_in_c_stays_in_front_of_pythons(tmp_path):
    @on_ranks(1)
    def _(rank):
        seen = []
        signal.signal(signal.SIGUSR1, lambda *_: seen.append(1))
        with (tmp_path / "stacks").open("w") as file:
            faulthandler.register(signal.SIGUSR1, file, chain=True)
            with interrupts.atomic:
                pass
            signal.raise_signal(signal.SIGUSR1)
        assert seen and "most recent call first" in (tmp_path / "stacks").read_text()


def test_a_handler_that_saves_runs_between_the_engines_calls(tmp_path):
    @on_ranks(1, stress=False)
    def _(rank):
        engine = start(Setup(3, 1, "copying"))
        signal.signal(signal.SIGTERM, lambda *_: engine.save_checkpoint(tmp_path))
        terminate = lambda *_: signal.raise_signal(signal.SIGTERM)  # noqa: E731
        with engine.basic_optimizer.register_step_post_hook(terminate):
            step(engine)
        expected = state(engine)
        engine.load_checkpoint(tmp_path)
        assert_same(state(engine), expected)
