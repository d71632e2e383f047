"""A Trainer that goes on loses nothing of the optimizer, the schedule or an adapter."""

import contextlib
import shutil
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from hf_runs import WORDS, arguments, auto_config, history, load, save_tiny_model, texts
from ranks import Setup, on_ranks

from shardline import hf

CONFIG = auto_config(Setup(3, 2, "copying"))


def trainer_for(directory, config, make_model, kind=hf.Trainer, callbacks=None, **extra):
    settings = {"max_steps": 4, "warmup_steps": 3, "eval_strategy": "no"} | extra
    args = arguments(directory, config, plain=hf.TrainingArguments, **settings)
    return kind(make_model(), args, train_dataset=texts(), callbacks=callbacks)


def test_runs_with_and_without_the_engine_resume_each_other(tmp_path):
    tiny = save_tiny_model(tmp_path / "tiny", n_layer=1)

    @on_ranks(2)
    def _(rank):
        def start(name, config, **extra):
            return trainer_for(tmp_path / name, config, lambda: load(tiny), **extra)

        plain, ours = start("plain", None), start("ours", CONFIG)
        plain.train()
        ours.train()
        expected = pytest.approx(history(plain), rel=2e-4)
        for config, source in ((None, "ours"), (CONFIG, "plain")):
            trainer = start("resumed", config, save_strategy="no")
            trainer.train(str(tmp_path / source / "checkpoint-2"))
            assert history(trainer) == expected
        assert trainer.engine.global_steps == 4

        # The first release wrote neither of these.
        for name in ("optimizer.pt", "scheduler.pt") if rank == 0 else ():
            (tmp_path / "ours/checkpoint-2" / name).unlink()
        trainer = start("resumed", CONFIG, save_strategy="no")
        trainer.train(str(tmp_path / "ours/checkpoint-2"))
        assert history(trainer) == expected

        for trainer in (plain, ours):
            trainer.args.save_only_model = True
            trainer.train()
        assert history(ours) == pytest.approx(history(plain), rel=2e-4)
        with pytest.raises(ValueError, match=r"no complete checkpoint.*save_only_model"):
            ours.train(True)

    @on_ranks(1)
    def _(rank):
        shutil.rmtree(tmp_path / "plain")

        def resume(config, source, **extra):
            trainer = trainer_for(tmp_path / source, config, lambda: load(tiny), **extra)
            trainer.train(True)

        trainer_for(tmp_path / "plain", None, lambda: load(tiny), max_steps=2).train()
        trainer_for(tmp_path / "engine", CONFIG, lambda: load(tiny), max_steps=2).train()
        with pytest.raises(ValueError, match="remove the section 'optimizer'"):
            resume(CONFIG | {"optimizer": {"type": "AdamW"}}, "plain")
        with pytest.raises(ValueError, match=r"its optimizer was not SGD\. Pass that config"):
            resume(None, "engine", optim="sgd")
        with pytest.raises(Exception, match="this_checkpoint_needs_shardline_hf_Trainer"):
            resume(None, "engine", kind=transformers.Trainer)


def test_every_adapter_comes_back(tmp_path):
    tiny = save_tiny_model(tmp_path / "tiny", n_layer=1)

    def make_model(seed):
        """`reference` never trains, nor do the new rows, so only the seed tells their values."""
        model = load(tiny)
        torch.manual_seed(seed)
        model.resize_token_embeddings(WORDS + 3, mean_resizing=False)
        lora = {"r": 3, "fan_in_fan_out": True, "init_lora_weights": False}
        model = peft.get_peft_model(model, peft.LoraConfig(**lora))
        for name in ("second", "reference"):
            model.add_adapter(name, peft.LoraConfig(**lora))
        model.base_model.set_adapter(["default", "second"])
        return model

    class FreezeSecond(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            for name, param in model.named_parameters():
                if ".second." in name and state.global_step >= 1:
                    param.requires_grad_(False)

    @on_ranks(2)
    def _(rank):
        def run(seed, resume):
            trainer = trainer_for(
                tmp_path, CONFIG, lambda: make_model(seed), callbacks=[FreezeSecond], warmup_steps=0
            )
            trainer.train(resume)
            dist.barrier()
            return {name: param.clone() for name, param in trainer.model.named_parameters()}

        # Stored checkpoints know no adapters, and have the frozen ones only in PEFT's files.
        earlier = mock.patch("shardline._checkpoint.model_state.describe_adapters", return_value={})
        for version in (contextlib.nullcontext(), earlier):
            with version:
                unbroken = run(0, None)
            resumed = run(1, str(tmp_path / "checkpoint-2"))
            torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)
