"""transformers' own Trainer with a DeepSpeed config, on Shardline, against itself under DDP."""

import json
import logging
import os
import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
import transformers.trainer
from accelerate.state import AcceleratorState
from hf_runs import (
    arguments,
    auto_config,
    history,
    load,
    save_tiny_model,
    texts,
    unedited_arguments,
)
from interpreter import run_python
from ranks import Setup, on_ranks
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.trainer_utils import HPSearchBackend

import shardline
from shardline._alias import finder
from shardline._hf import stock

SCRIPT = """
import json, sys, torch, transformers

directory, configs = sys.argv[1], sys.argv[2:]
data = torch.load(f"{directory}/data.pt")
flags = '''--per_device_train_batch_size 2 --gradient_accumulation_steps 2 --max_steps 6
    --learning_rate 1e-2 --adam_epsilon 1e-3 --weight_decay 0.1 --warmup_steps 1 --logging_steps 1
    --save_steps 2 --eval_strategy steps --eval_steps 2 --disable_tqdm true'''.split()
parser = transformers.HfArgumentParser(transformers.TrainingArguments)
for config in configs:
    for run, resume in (("unbroken", None), ("resumed", f"{config}.unbroken/checkpoint-2")):
        (args,) = parser.parse_args_into_dataclasses(
            [*flags, "--deepspeed", config, "--output_dir", f"{config}.{run}"]
        )
        model = transformers.GPT2LMHeadModel.from_pretrained(
            f"{directory}/tiny", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
        )
        trainer = transformers.Trainer(model, args, train_dataset=data[0], eval_dataset=data[1])
        trainer.train(resume)
        trainer.save_model()
        trainer.save_state()
"""
SHORT = {"max_steps": 3, "eval_strategy": "no", "save_strategy": "no"}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model") / "tiny")


def trainer_of(args, model, kind=transformers.Trainer, **extra):
    return kind(model, args, train_dataset=texts(), eval_dataset=texts(7), **extra)


def weights(model):
    return {name: param.detach().clone() for name, param in model.named_parameters()}


@pytest.mark.cpu_only
def test_a_script_under_the_command(tiny, tmp_path):
    @on_ranks(2)
    def _(rank):
        trainer = trainer_of(arguments(tmp_path / "plain", None), load(tiny))
        trainer.train()
        trainer.save_model()
        torch.save(history(trainer), tmp_path / f"history{rank}.pt")

    torch.save([texts(), texts(7)], tiny.parent / "data.pt")
    (tmp_path / "script.py").write_text(SCRIPT)
    configs = [tmp_path / f"stage{stage}.json" for stage in (2, 3)]
    for stage, path in enumerate(configs, 2):
        path.write_text(json.dumps(auto_config(Setup(stage, 2, "copying"))))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    script = map(str, [tmp_path / "script.py", tiny.parent, *configs])
    done = run_python("-m", "shardline", "as-deepspeed", *torchrun, *script, timeout_s=600)
    assert (done.stdout + done.stderr).count("stands in for DeepSpeed") == 1
    expected = torch.load(tmp_path / "history0.pt")
    for run in (f"{path}.{name}" for path in configs for name in ("unbroken", "resumed")):
        state = transformers.TrainerState.load_from_json(f"{run}/trainer_state.json")
        assert history(types.SimpleNamespace(state=state)) == pytest.approx(expected, rel=2e-4)
        torch.testing.assert_close(
            load(run).state_dict(), load(tmp_path / "plain").state_dict(), atol=2e-5, rtol=0
        )


class Watcher(transformers.TrainerCallback):
    def __init__(self):
        self.norms = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.norms.append(float(model.transformer.wte.weight.grad.norm()))


class OwnWays(transformers.Trainer):
    """As the subclasses in fine-tuning libraries are."""

    def __init__(self, *args, **kwargs):
        self.engine = "an inference server"
        super().__init__(*args, **kwargs)

    def create_optimizer(self):
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.5)
        return self.optimizer

    def training_step(self, model, inputs, *_):
        loss = self.compute_loss(model, self._prepare_inputs(inputs)) / 2
        self.accelerator.backward(loss)
        return loss.detach()

    def save_model(self, *args, **kwargs):
        self.saves = getattr(self, "saves", 0) + 1
        super().save_model(*args, **kwargs)


@pytest.mark.parametrize("stage", [2, 3])
def test_what_goes_wrong_with_deepspeed_goes_as_with_ddp(stage, tiny, tmp_path):
    # It names neither the clipping nor the accumulation, and Accelerate would offload Adam for SGD.
    config = Setup(stage, 2, "copying", ("cpu", "none")).config(train_batch_size="auto")
    del config["gradient_clipping"], config["train_micro_batch_size_per_gpu"]

    @on_ranks(2)
    def _(rank):
        def run(config):
            directory, seen = tmp_path / str(bool(config)), []
            args = unedited_arguments(directory, config, max_grad_norm=0.3, **SHORT)
            model = load(tiny)
            given = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5), None
            trainer = trainer_of(args, model, optimizers=given, callbacks=[watcher := Watcher()])
            trainer.save_model(directory / "untrained")
            # Accelerate would not wrap a model in DDP once it has evaluated it.
            evaluator = trainer if config else trainer_of(args, load(tiny))
            seen.append(evaluator.evaluate()["eval_loss"])
            trainer.train()
            seen += [list(history(trainer).values()), watcher.norms, weights(model)]

            args.save_strategy, args.save_steps, args.optim = "steps", 3, "adamw_torch"
            own = trainer_of(args, load(tiny), OwnWays)  # From the same arguments.
            own.train()
            assert (type(own).__name__, own.engine, own.saves) == (
                "OwnWays",
                "an inference server",
                1,
            )
            seen.append(weights(own.model))

            twice = trainer_of(args, load(tiny))
            for _ in range(2):
                twice.train()
            dist.barrier()
            return trainer, [*seen, weights(twice.model), weights(load(directory / "untrained"))]

        expected = run(None)[1]
        trainer, result = run(config)
        torch.testing.assert_close(result, expected, rtol=2e-4, atol=2e-5)
        assert isinstance(trainer.deepspeed, shardline.DeepSpeedEngine)
        assert trainer.deepspeed is trainer.model_wrapped is trainer.engine
        assert AcceleratorState().deepspeed_plugin.zero_stage == stage
        assert is_deepspeed_zero3_enabled() == (stage == 3)


def test_a_launch_by_accelerate_and_a_search(tiny, tmp_path):
    @on_ranks(2)
    def _(rank):
        def run(config, rate, launched=False):
            settings = SHORT | {"learning_rate": rate}
            if launched:  # As `accelerate launch --use_deepspeed --zero_stage 3` does.
                finder.install()
                os.environ.update(ACCELERATE_USE_DEEPSPEED="true")
                os.environ.update(ACCELERATE_DEEPSPEED_ZERO_STAGE="3")
            args = unedited_arguments(tmp_path, config, **settings)
            trainer = trainer_of(args, None, model_init=lambda: load(tiny))
            trainer.train()
            return trainer

        expected = pytest.approx(history(run(None, 0.03)), rel=2e-4)
        trainer = run(None, 0.03, launched=True)
        assert history(trainer) == expected
        assert trainer.engine.zero_optimization_stage() == 3

        trainer = run(auto_config(Setup(3, 2, "copying")), 0.01)
        trainer.hp_search_backend = HPSearchBackend.OPTUNA
        trainer.hp_space = lambda trial: trial.params
        with mock.patch("transformers.integrations.hp_params"):  # It would need Optuna.
            trainer.train(trial=types.SimpleNamespace(params={"learning_rate": 0.03}, number=0))
        assert history(trainer) == expected


def test_weights_stay_in_fp32_under_autocast(tiny, tmp_path):
    expected = weights(load(tiny))

    @on_ranks(1)
    def _(rank):
        config = auto_config(Setup(3, 1, "copying"), torch_autocast={"enabled": "auto"})
        args = unedited_arguments(tmp_path, config, bf16=True, use_cpu=True, **SHORT)
        trainer = trainer_of(args, load(tiny))
        for model in (trainer.model, load(tiny)):  # TRL loads its reference model only now.
            torch.testing.assert_close(weights(model), expected, atol=0, rtol=0)
        assert trainer.predict(texts(2)).metrics["test_loss"] > 0
        assert trainer.engine(torch.tensor([[1]])).logits.dtype == torch.bfloat16


def test_the_best_model_comes_back_without_the_engines_checkpoint(tiny, tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    best |= {"greater_is_better": True, "save_only_model": True, "save_total_limit": 1}

    @on_ranks(2)
    def _(rank):
        config = auto_config(Setup(3, 2, "copying"))
        trainer = trainer_of(unedited_arguments(tmp_path, config, max_steps=4, **best), load(tiny))
        trainer.train()
        logs = history(trainer)
        assert logs[4, "eval_loss"] < trainer.evaluate()["eval_loss"] == logs[2, "eval_loss"]


def test_a_subclass_that_prepares_for_itself_gets_accelerates_steps(tiny, tmp_path):
    class OwnLoop(transformers.Trainer):
        def train(self):
            optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
            prepared = self.accelerator.prepare(self.model, optimizer, self.get_train_dataloader())
            model, optimizer, batches = prepared
            for batch in batches:
                self.accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
            self.save_model()

    @on_ranks(2)
    def _(rank):
        for config in (None, auto_config(Setup(3, 2, "copying"))):
            settings = {"gradient_accumulation_steps": 1, "max_grad_norm": 0}
            args = unedited_arguments(tmp_path / str(bool(config)), config, **settings)
            trainer_of(args, load(tiny), OwnLoop).train()

    ours, theirs = (load(tmp_path / name).state_dict() for name in ("True", "False"))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)


def test_the_config_of_the_plugin_counts(tiny, tmp_path, caplog):
    automatic = dict.fromkeys(("warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
    config = auto_config(
        Setup(3, 1, "copying"),
        optimizer={"type": "AdamW", "params": {"lr": "auto"}},
        scheduler={"type": "WarmupDecayLR", "params": automatic},
        steps_per_print=7,
    )
    config["zero_optimization"]["reduce_bucket_size"] = "auto"
    defaults = {"adam_epsilon": 1e-8}

    @on_ranks(1)
    def _(rank):
        logging.getLogger("shardline").addHandler(caplog.handler)
        args = unedited_arguments(tmp_path, config, lr_scheduler_type="cosine", **SHORT | defaults)
        trainer = trainer_of(args, load(tiny))
        assert "but lr_scheduler_type is cosine" in caplog.text
        shared = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
        shared["optimizer"]["type"] = "SGD"
        trainer.evaluate()
        trainer.train()
        assert type(trainer.lr_scheduler).__name__ == "WarmupDecayLR"
        assert isinstance(trainer.deepspeed.basic_optimizer, torch.optim.SGD)
        assert trainer.deepspeed.steps_per_print() == 7
        assert shared["scheduler"]["params"]["total_num_steps"] == 3


def test_a_missing_method_is_named(tiny, tmp_path, caplog):
    @on_ranks(1)
    def _(rank):
        logging.getLogger("shardline").addHandler(caplog.handler)
        del transformers.Trainer._push_from_checkpoint
        del sys.modules["shardline.hf"]
        with pytest.raises(ImportError, match=r"no Trainer\._push_from_checkpoint.*tested with"):
            __import__("shardline.hf")
        config = auto_config(Setup(3, 1, "copying"), gradient_accumulation_steps="auto")
        args = unedited_arguments(tmp_path, config, **SHORT)
        assert "no Trainer._push_from_checkpoint" in caplog.text
        trainer = trainer_of(args, load(tiny))
        assert type(trainer) is transformers.Trainer
        assert trainer.train().global_step == trainer.deepspeed.global_steps == 3


def test_the_checked_methods_are_those_that_are_overridden():
    ours = {name for base in shardline.hf.TrainerMixin.__mro__[:-1] for name in vars(base)}
    private = {name for name in ours & set(vars(transformers.Trainer)) if name[:2] != "__"}
    listed = {*stock.OVERRIDDEN, *stock.OVERRIDDEN_IF_PRESENT}
    assert {name for name in private if name[0] == "_"} == listed
