"""What was trained comes back, or the load raises."""

import functools
import json
import os
import subprocess
import sys

import pytest
import torch
from parity import ADAMW, SGD
from ranks import Setup, on_ranks
from resuming import Net, assert_same, start, train, weights
from safetensors.torch import load_file

import shardline
from shardline._cli.main import main
from shardline.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

pytestmark = pytest.mark.cpu_only
CONFIG = Setup(3, 2, "copying").config()
LINEAR = torch.optim.lr_scheduler.LinearLR


def test_only_a_directory_without_training_starts_anew(tmp_path):
    @on_ranks(2, stress=False)
    def _(rank):
        engine = start(CONFIG)
        (tmp_path / "empty/logs").mkdir(parents=True, exist_ok=True)
        for name in ("empty", "absent"):
            assert engine.load_checkpoint(tmp_path / name) == (None, None)
        engine.save_checkpoint(tmp_path / "run", "step1000", save_latest=False)
        engine.save_checkpoint(tmp_path / "trainer/checkpoint-5")
        engine.save_16bit_model(tmp_path / "export")
        for directory, tag, cause in (
            ("run", "step100", "no checkpoint 'step100'. Its tags include step1000"),
            ("absent", "step100", "no checkpoint 'step100'"),
            ("run", None, "no file 'latest'.*step1000"),
            ("run/step1000", None, "Pass its parent"),
            ("trainer", None, "checkpoint-5"),
            ("export", None, "pytorch_model.bin"),
        ):
            with pytest.raises(ValueError, match=cause):
                engine.load_checkpoint(tmp_path / directory, tag)


def test_no_optimizer_or_scheduler_restarts_unasked(tmp_path):
    class Stateless:
        def __init__(self, optimizer):
            pass

        def step(self):
            pass

    def unfrozen():
        return Net().requires_grad_()

    @on_ranks(2, stress=False)
    def _(rank):
        shardline.initialize(model=Net(), config=CONFIG)[0].save_checkpoint(tmp_path, "weights")
        train(start(CONFIG), 1).save_checkpoint(tmp_path, "plain")
        train(start(CONFIG, scheduler=LINEAR), 1).save_checkpoint(tmp_path, "scheduled")
        optimizer, scheduler = "load_optimizer_states", "load_lr_scheduler_states"
        for tag, arguments, cause, way_out in (
            ("weights", {}, "no optimizer state", optimizer),
            (
                "plain",
                {"make_model": unfrozen},
                "no optimizer state for 'frozen.weight'",
                optimizer,
            ),
            ("plain", {"scheduler": LINEAR}, "no state for the scheduler LinearLR", scheduler),
            ("plain", {"scheduler": Stateless}, "Stateless has no state_dict", scheduler),
            ("scheduled", {}, "no scheduler is given", scheduler),
        ):
            engine = start(CONFIG, seed=1, **arguments)
            before = weights(engine)
            with pytest.raises(ValueError, match=f"{cause}.*{way_out}=False"):
                engine.load_checkpoint(tmp_path, tag)
            assert_same(weights(engine), before)
            assert engine.load_checkpoint(tmp_path, tag, **{way_out: False})[0]
            assert engine.load_checkpoint(tmp_path, tag, load_module_only=True)[0]

        wrapped = start(CONFIG, make_model=lambda: torch.nn.Sequential(Net()))
        with pytest.raises(ValueError, match=r"no optimizer state for '0\.gain'"):
            wrapped.load_checkpoint(tmp_path, "plain", load_module_strict=False)


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    """Its state has another scheduler, and so the optimizer."""

    def __init__(self, optimizer):
        self.after = LINEAR(optimizer, total_iters=9)
        super().__init__(optimizer)

    def get_lr(self):
        self.after.last_epoch += 1
        return [0.001 * self.after.last_epoch]


def test_a_scheduler_within_a_scheduler_resumes(tmp_path):
    @on_ranks(2)
    def _(rank):
        engine, resumed = (start(CONFIG, seed, scheduler=WarmUp) for seed in (0, 1))
        train(engine, 2)
        engine.save_checkpoint(tmp_path)
        resumed.load_checkpoint(tmp_path)
        for each in (engine, resumed):
            train(each, 1)
        assert resumed.get_lr() == engine.get_lr() == [0.004]
        assert resumed.lr_scheduler.after.optimizer is resumed.basic_optimizer

        # The optimizer that initialize has returned stands for the user's there too.
        model, returned = engine.module, engine.optimizer
        engine.destroy()
        engine = shardline.initialize(model=model, optimizer=returned, config=CONFIG)[0]
        engine.load_checkpoint(tmp_path, load_lr_scheduler_states=False)
        train(engine, 1)
        assert engine.global_steps == 3


def test_a_parameter_that_has_trained_is_never_excluded(tmp_path):
    def with_rare():
        model = Net()
        model.rare = torch.nn.Parameter(torch.tensor(0.0))
        return model

    def frozen_late(model):
        model.last.requires_grad_(False)
        model.rare.requires_grad_(False)
        return model

    def half_frozen():
        return frozen_late(with_rare())

    @on_ranks(2, stress=False)
    def _(rank):
        for optimizer in (SGD, ADAMW):
            first = start(CONFIG, optimizer=optimizer, make_model=with_rare)
            # Only rank 0 has a gradient for `rare`, and they freeze before their update.
            first.backward(first(rank) + (first.module.rare if rank == 0 else 0))
            frozen_late(first.module)
            first.step()
            expected = weights(first)
            first.save_checkpoint(tmp_path, "one", exclude_frozen_parameters=True)
            engine = start(CONFIG, optimizer=optimizer, make_model=half_frozen)
            engine.load_checkpoint(tmp_path)
            engine.destroy()  # Its successor must know too.
            engine = start(CONFIG, optimizer=optimizer, make_model=lambda e=engine: e.module)
            engine.save_checkpoint(tmp_path, "two", exclude_frozen_parameters=True)
            engine.save_16bit_model(tmp_path, exclude_frozen_parameters=True)
            engine = start(CONFIG, optimizer=optimizer, make_model=half_frozen)
            engine.load_checkpoint(tmp_path)
            assert_same(weights(engine), expected)
            kept = {name: value for name, value in expected.items() if "frozen" not in name}
            assert_same(dict(torch.load(tmp_path / "pytorch_model.bin")), kept)
            assert_same(dict(get_fp32_state_dict_from_zero_checkpoint(tmp_path, "two", True)), kept)

        engine = shardline.initialize(model=Net(), optimizer=SGD, config=CONFIG)[0]
        engine.save_checkpoint(tmp_path, "early", exclude_frozen_parameters=True)
        engine.module.frozen.requires_grad_()
        engine.optimizer.param_groups[0]["params"] = list(engine.module.parameters())
        with pytest.raises(ValueError, match=r"lacks 'frozen\.weight'.*has trained since"):
            train(engine, 1).load_checkpoint(tmp_path)


def test_a_tilde_is_the_home_directory_and_a_url_is_refused(tmp_path, monkeypatch, capfd):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path))

    @on_ranks(2, stress=False)
    def _(rank):
        engine = start(CONFIG)
        engine.save_checkpoint("~/run")
        assert engine.load_checkpoint("~/run")[0] == str(tmp_path / "run/global_step0")
        engine.save_16bit_model("~/live", "model.safetensors")
        shardline.zero.load_safetensors(engine.module, "~/live")
        with engine.record_timeline(f"~/{rank}.json"):
            pass
        shardline.dump_trace("~/trace.json", engine)
        for call in (
            engine.save_checkpoint,
            engine.load_checkpoint,
            engine.save_16bit_model,
            engine.save_on_signal,
            get_fp32_state_dict_from_zero_checkpoint,
            functools.partial(shardline.zero.load_safetensors, engine.module),
        ):
            with pytest.raises(ValueError, match="is a URL"):
                call("s3://bucket/run")

    assert main(["checkpoint", "export", "~/run", "~/tool"]) == 0
    assert main(["checkpoint", "verify", "~/run"]) == 0
    assert main(["checkpoint", "export", "~/run", "s3://bucket/model"]) == 2
    assert "is a URL" in capfd.readouterr().err
    assert_same(*(load_file(tmp_path / name / "model.safetensors") for name in ("live", "tool")))
    assert not list((tmp_path / "work").iterdir())


def test_an_export_leaves_nothing_of_another_model_to_be_loaded(tmp_path):
    from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

    def gpt2(width):
        return GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=width, n_layer=1, n_head=2))

    @on_ranks(1, stress=False)
    def _(rank):
        config = Setup(3, 1, "copying").config()
        engine = start(config, make_model=gpt2, width=6)
        for size in ("1GB", "1KB"):
            old = gpt2(8)
            old.generation_config.max_length = 3
            old.save_pretrained(tmp_path / size, max_shard_size=size)
            (tmp_path / size / "adapter_config.json").write_text("{}")
            engine.save_16bit_model(tmp_path / size)
            model = AutoModelForCausalLM.from_pretrained(tmp_path / size)
            assert_same(dict(model.state_dict()), weights(engine))
            assert model.generation_config.max_length != 3
            assert not list((tmp_path / size).glob("*.safetensors*"))

        for name in ("model.safetensors", "pytorch_model.bin"):  # Both have these very weights.
            engine.save_16bit_model(tmp_path, name)
        assert (tmp_path / "model.safetensors").exists()
        other = start(config)
        other.save_16bit_model(tmp_path)
        assert not (tmp_path / "config.json").exists()
        (tmp_path / "config.json").write_text(json.dumps({"the script's": "own"}))
        other.save_16bit_model(tmp_path)
        assert (tmp_path / "config.json").exists()


LOST_SAVE = """
import multiprocessing, resource, signal, sys, torch, shardline

def save(limit):
    global engine
    config = {"train_batch_size": 1, "shardline": {"async_save": True}}
    engine = shardline.initialize(model=torch.nn.Linear(300, 300), config=config)[0]
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    engine.save_checkpoint(sys.argv[1], limit)

for limit in (65536, 1 << 30):
    worker = multiprocessing.get_context("fork").Process(target=save, args=(limit,))
    worker.start()
    worker.join()
    print(worker.exitcode, flush=True)
save(65536)
print("the end")
"""


def test_a_save_that_fails_at_the_end_fails_the_program(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", LOST_SAVE, tmp_path],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        check=False,
        timeout=120,
    )
    lines = [line for line in done.stdout.splitlines() if "Gloo" not in line]
    assert (done.returncode, lines) == (1, ["1", "0", "the end"]), done.stderr
    assert done.stderr.count("the save in the background has failed") == 2
    assert (tmp_path / "latest").read_text() == str(1 << 30)
