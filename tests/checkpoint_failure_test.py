"""Checkpoints that cannot be saved or loaded, and signals. The C++ tests cut the power."""

import functools
import os
import re
import resource
import shutil
import signal

import pytest
import torch
import torch.distributed as dist
from parity import SGD
from ranks import Setup, on_ranks
from resuming import Net, assert_same, everything, start, train, weights

import shardline

SETUP = Setup(3, 2, "shared")


def config_with(**own):
    config = SETUP.config()
    config["shardline"] |= own
    return config


def limit_files(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("tag", ["first", "second"])
def test_a_rank_killed_during_the_second_save(victim, tag, tmp_path):
    @on_ranks(2, may_die=[victim])
    def _(rank):
        engine = train(start(config_with(async_save=True), width=2000), 1)
        engine.save_checkpoint(tmp_path, "first")
        train(engine, 1).save_checkpoint(tmp_path, tag)
        if rank == victim:  # Its file is there, and far from written.
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match=f"rank {victim}"):
            engine.wait_for_checkpoint()

    @on_ranks(1)
    def _(rank):
        engine = start(SETUP.config(), width=2000)
        assert engine.load_checkpoint(tmp_path)[0] == str(tmp_path / "first")
        assert engine.global_steps == 1


def test_damage_is_named_on_all_ranks_and_changes_nothing(tmp_path):
    def flip(path):
        data = bytearray(path.read_bytes())
        data[len(data) * 2 // 3] ^= 4
        path.write_bytes(data)

    def truncate(path):
        os.truncate(path, path.stat().st_size // 2)

    @on_ranks(2)
    def _(rank):
        engine = train(start(SETUP.config()), 1)
        engine.save_checkpoint(tmp_path / "good", "tag")
        before, random = everything(train(engine, 1)), torch.get_rng_state()
        for file in sorted((tmp_path / "good/tag").iterdir()):
            for damage in (flip, truncate, os.remove):
                bad = tmp_path / f"{damage.__name__}-{file.name}"
                if rank == 0:
                    damage(shutil.copytree(tmp_path / "good", bad) / "tag" / file.name)
                dist.barrier()
                with pytest.raises(RuntimeError, match=re.escape(str(bad / "tag" / file.name))):
                    engine.load_checkpoint(bad)
                assert_same(everything(engine), before)
        assert_same(torch.get_rng_state(), random)
        train(engine, 1)


def test_another_models_names_and_shapes_are_listed(tmp_path):
    def other(last):
        model = Net()
        del model.frozen.bias
        model.frozen.bias = None
        model.last, model.extra = last, torch.nn.Parameter(torch.ones(5))
        return model

    @on_ranks(2)
    def _(rank):
        saved = train(start(SETUP.config()), 1)
        saved.save_checkpoint(tmp_path)
        engine = start(SETUP.config(), seed=1, make_model=lambda: other(torch.nn.Linear(37, 4)))
        before = weights(engine)
        with pytest.raises(ValueError, match="another model") as error:
            engine.load_checkpoint(tmp_path)
        assert {line.strip() for line in str(error.value).splitlines()[1:]} == {
            "last.weight is [3, 37] there and [4, 37] here",
            "last.bias is [3] there and [4] here",
            "extra [5] is only in the model",
            "frozen.bias [37] is only in the checkpoint",
        }
        assert_same(weights(engine), before)

        engine = start(SETUP.config(), seed=1, make_model=lambda: other(torch.nn.Linear(37, 3)))
        engine.load_checkpoint(tmp_path, load_module_strict=False)
        assert_same(weights(engine)["last.weight"], weights(saved)["last.weight"])


def test_another_optimizer_or_scheduler_names_the_way_out(tmp_path):
    schedulers = torch.optim.lr_scheduler

    @on_ranks(2)
    def _(rank):
        constant = train(start(SETUP.config(), scheduler=schedulers.ConstantLR), 1)
        constant.save_checkpoint(tmp_path)
        for arguments, way_out in (
            ({"optimizer": SGD}, "load_optimizer_states"),
            ({"scheduler": schedulers.LinearLR}, "load_lr_scheduler_states"),
        ):
            engine = start(SETUP.config(), seed=1, **arguments)
            with pytest.raises(ValueError, match=f"{way_out}=False"):
                engine.load_checkpoint(tmp_path)
            engine.load_checkpoint(tmp_path, **{way_out: False})
            assert_same(weights(engine), weights(constant))


def test_bad_arguments_on_one_rank_raise_on_all_and_write_nothing(tmp_path):
    @on_ranks(2)
    def _(rank):
        engine = train(start(SETUP.config()), 1)
        for tag in ("../out", "/tmp", "a/b", "..", ".", "", "latest", "a\n", "x" * 300):
            for call in (engine.save_checkpoint, engine.load_checkpoint):
                with pytest.raises(ValueError, match="cannot be a tag"):
                    call(tmp_path / "run", tag)
        save = functools.partial(engine.save_checkpoint, tmp_path / "run")
        with pytest.raises(ValueError, match="the tag is '1', but '0' on rank 0"):
            save(rank)
        with pytest.raises(ValueError, match=r"client_state\['hook'\].*would run code"):
            save(client_state={"hook": [print, None][rank]})
        with pytest.raises(ValueError, match="save_dir"):
            engine.save_checkpoint([tmp_path, None][rank])
        gathered = shardline.zero.GatheredParameters(engine.module.parameters())
        with gathered, pytest.raises(RuntimeError, match="GatheredParameters"):
            save()
        train(engine, 1)

    assert not list(tmp_path.iterdir())


def test_a_directory_that_not_all_ranks_see_is_refused(tmp_path):
    @on_ranks(2)
    def _(rank):
        engine = start(SETUP.config())
        with pytest.raises(RuntimeError, match=r"on rank 1: .* all ranks share"):
            engine.save_checkpoint(tmp_path / str(rank))

    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("in_background", [False, True])
def test_a_failed_save_is_reported_and_training_goes_on(in_background, tmp_path):
    @on_ranks(2)
    def _(rank):
        engine = train(start(config_with(async_save=in_background), width=200), 1)
        if rank == 1:
            limit_files(65536)
        with pytest.raises(RuntimeError, match=r"on rank 1: .*00001\.safetensors.*too large"):
            engine.save_checkpoint(tmp_path)
            assert in_background
            train(engine, 1)
        limit_files(resource.RLIM_INFINITY)
        assert engine.load_checkpoint(tmp_path) == (None, None)
        train(engine, 1).save_checkpoint(tmp_path)
        engine.destroy()

    # The step that reports a failure is done all the same.
    assert (tmp_path / "latest").read_text() == f"global_step{2 + in_background}"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=lambda n: n.name)
def test_a_signal_on_one_rank_saves_on_all(number, tmp_path):
    @on_ranks(2)
    def _(rank):
        config = SETUP.config(gradient_accumulation_steps=2)
        engine = start(config)
        engine.save_on_signal(tmp_path, lambda: {"position": engine.global_samples})
        train(engine, 2)
        if rank == 1:
            os.kill(os.getpid(), number)
        with pytest.raises(SystemExit) as stop:
            train(engine, 5)
        assert stop.value.code == 128 + number
        resumed = start(config, seed=1)
        assert resumed.load_checkpoint(tmp_path)[1] == {"position": 12}
        assert_same(everything(resumed), everything(engine))
