"""shardline.hf against transformers' own Trainer under DDP."""

import copy
import json
import os
import pickle
import runpy
import sys

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from hf_runs import (
    WORDS,
    arguments,
    auto_config,
    history,
    load,
    make_trainer,
    save_tiny_model,
    texts,
)
from ranks import Setup, on_ranks, setups

import shardline
from shardline import hf
from shardline._deepspeed.engine import session_of

STAGE3 = Setup(3, 2, "copying")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


def plain_run(directory, make_model, **extra):
    @on_ranks(2)
    def _(rank):
        trainer = make_trainer(arguments(directory, None, **extra), make_model())
        trainer.train()
        trainer.save_model()
        torch.save(history(trainer), directory / f"history{rank}.pt")

    return pytest.approx(torch.load(directory / "history0.pt"), rel=2e-4)


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    directory = tmp_path_factory.mktemp("plain")
    return directory, plain_run(directory, lambda: load(tiny))


def assert_alike(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=2e-5, rtol=0)


@setups(stages=[1, 2, 3], ranks=[2], paths=["shared", "gloo"], tiers=False)
def test_training_and_resuming(setup, tiny, plain, tmp_path):
    @on_ranks(2)
    def _(rank):
        for resume in (None, True):
            args = arguments(tmp_path, auto_config(setup), save_total_limit=2)
            trainer = make_trainer(args, load(tiny))
            trainer.train(resume_from_checkpoint=resume)
            assert history(trainer) == plain[1]
            assert trainer.engine.zero_optimization_stage() == setup.stage
            trainer.save_model(tmp_path / "final")
            dist.barrier()
            assert sorted(os.listdir(tmp_path)) == ["checkpoint-4", "checkpoint-6", "final"]
            dist.barrier()
            if rank == 0 and not resume:
                os.remove(tmp_path / "checkpoint-6/trainer_state.json")
            dist.barrier()
        assert trainer.engine.global_steps == 6

    for name in ("final", "checkpoint-6"):
        assert_alike(load(tmp_path / name), load(plain[0]))


def test_lora_with_gradient_checkpointing_and_new_tokens(tiny, tmp_path):
    def make_model():
        model = load(tiny)
        torch.manual_seed(0)
        model.resize_token_embeddings(WORDS + 3)
        lora = peft.LoraConfig(r=3, fan_in_fan_out=True, task_type="CAUSAL_LM")
        return peft.get_peft_model(model, lora)

    def adapted(path):
        model = load(tiny)
        model.resize_token_embeddings(WORDS + 3)
        return peft.PeftModel.from_pretrained(model, path)

    expected = plain_run(tmp_path / "plain", make_model, gradient_checkpointing=True)

    @on_ranks(2)
    def _(rank):
        for resume in (None, str(tmp_path / "checkpoint-2")):
            args = arguments(tmp_path, auto_config(STAGE3), gradient_checkpointing=True)
            model = make_model()
            assert all(hasattr(param, "ds_id") for param in model.parameters())
            trainer = make_trainer(args, model)
            trainer.train(resume)
            assert history(trainer) == expected
        assert not hasattr(torch.nn.Linear(40, 40).weight, "ds_id")

    assert_alike(adapted(tmp_path / "checkpoint-6"), adapted(tmp_path / "plain"))


def test_the_model_is_never_whole_while_it_is_loaded(tmp_path):
    save_tiny_model(tmp_path / "model", n_embd=512, n_head=4, n_layer=24)
    whole = (tmp_path / "model/model.safetensors").stat().st_size
    on_disk = Setup(3, 2, "shared", ("nvme", "nvme"))

    def anonymous():
        with open("/proc/self/status") as file:
            fields = dict(line.split()[:2] for line in file if line.startswith("Rss"))
        return 1024 * (int(fields["RssAnon:"]) + int(fields["RssShmem:"]))

    @on_ranks(2, stress=False)
    def _(rank):
        arguments(tmp_path, auto_config(on_disk))
        samples = [anonymous()]
        watch = torch.nn.modules.module.register_module_parameter_registration_hook
        watch(lambda *_: samples.append(anonymous()))
        model = load(tmp_path / "model")
        model.resize_token_embeddings(WORDS + 3)
        model = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True))
        assert len(samples) > 500
        assert max(samples) - samples[0] < whole / 3


def test_the_configs_optimizer_scheduler_and_precision(tiny, tmp_path):
    automatic = dict.fromkeys(("warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
    config = auto_config(
        STAGE3,
        optimizer={"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps"), "auto")},
        scheduler={"type": "WarmupDecayLR", "params": automatic | {"warmup_type": "linear"}},
    )
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = f"""--output_dir {tmp_path} --deepspeed {tmp_path}/config.json --bf16 --max_steps 4
        --learning_rate 0.01 --warmup_steps 2 --adam_beta1 0.5 --logging_steps 1 --save_steps 1
        --eval_strategy steps --eval_steps 1 --load_best_model_at_end --save_total_limit 2
        --greater_is_better true --metric_for_best_model loss --disable_tqdm true"""

    @on_ranks(2)
    def _(rank):
        parser = transformers.HfArgumentParser(hf.TrainingArguments)
        (args,) = parser.parse_args_into_dataclasses(flags.split())
        trainer = make_trainer(args, load(tiny))
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        logs = history(trainer)
        assert [logs[step, "learning_rate"] for step in (1, 2, 3, 4)] == [0, 0, 0.005, 0.01]
        assert trainer.engine.get_mom() == [(0.5, 0.999)]
        assert trainer.model.dtype == torch.bfloat16
        assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-1")
        assert logs[4, "eval_loss"] < trainer.evaluate()["eval_loss"] == before

    assert sorted(os.listdir(tmp_path)) == ["checkpoint-1", "checkpoint-4", "config.json"]


def test_a_failed_save_leaves_the_older_checkpoint(tiny, tmp_path):
    class Failing(hf.Trainer):
        def _save_rng_state(self, output_dir):
            if (self.state.global_step, self.args.process_index) == (4, 1):
                raise OSError("the disk is full")
            super()._save_rng_state(output_dir)

    @on_ranks(2)
    def _(rank):
        args = arguments(tmp_path, auto_config(Setup(1, 2, "shared")), save_total_limit=1)
        trainer = make_trainer(args, load(tiny))
        with pytest.raises(ValueError, match="no complete checkpoint"):
            trainer.train(True)
        trainer.__class__ = Failing
        with pytest.raises((OSError, RuntimeError), match="the disk is full"):
            trainer.train()
        assert transformers.trainer_utils.get_last_checkpoint(tmp_path).endswith("checkpoint-2")
        trainer.__class__ = hf.Trainer
        trainer.train(True)
        assert os.listdir(tmp_path) == ["checkpoint-6"]


def test_generation_of_unequal_lengths(tiny, tmp_path):
    @on_ranks(2)
    def _(rank):
        plain = load(tiny)
        trainer = make_trainer(arguments(tmp_path, auto_config(STAGE3)), load(tiny))
        trainer.evaluate()
        prompt = {"inputs": torch.tensor([[1, 2 + rank]]), "max_new_tokens": 2 + 5 * rank}
        expected = plain.generate(**prompt)
        assert torch.equal(trainer.model.generate(**prompt), expected)
        duplicate = copy.deepcopy(trainer.model)
        with shardline.zero.GatheredParameters(trainer.model.parameters()):
            for model in (trainer.model, duplicate) if rank == 0 else ():
                assert torch.equal(model.generate(**prompt), expected)


def test_a_sequence_to_sequence_model_predicts_by_generating(tmp_path):
    def t5():
        torch.manual_seed(0)
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config).eval()

    @on_ranks(2)
    def _(rank):
        rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in texts(4)]
        inputs = torch.stack([row["input_ids"] for row in rows])
        expected = t5().generate(inputs, max_length=5)
        settings = {"predict_with_generate": True, "eval_strategy": "no", "max_steps": 1}
        args = arguments(tmp_path, auto_config(STAGE3), hf.Seq2SeqTrainingArguments, **settings)
        trainer = hf.Seq2SeqTrainer(t5(), args, train_dataset=rows)
        predictions = trainer.predict(rows, max_length=5).predictions
        # transformers' Seq2SeqTrainer keeps the samples that pad the last batch.
        assert predictions[: len(rows), :5].tolist() == expected.tolist()
        assert trainer.train().global_step == 1


def test_the_loop_with_accelerates_loaders_learns():
    @on_ranks(2)
    def _(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1")
        sys.argv = ["accelerate_loop.py"]
        errors = runpy.run_path("examples/accelerate_loop.py")["train"]()
        assert errors[-1] < errors[0] / 4


def test_autocast_follows_the_arguments_and_one_rank_saves_whole_weights(tiny, tmp_path):
    @on_ranks(2)
    def _(rank):
        config = auto_config(Setup(2, 2, "shared"), torch_autocast={"enabled": "auto"})
        trainer = make_trainer(arguments(tmp_path, config, bf16=True, max_steps=1), load(tiny))
        trainer.train()
        assert trainer.model.dtype == torch.float32
        with trainer.accelerator.autocast():
            assert trainer.model(torch.tensor([[1]])).logits.dtype == torch.bfloat16
        if rank == 0:
            trainer.save_model(tmp_path / "final")
            assert_alike(load(tmp_path / "final"), trainer.model)
        config["torch_autocast"]["dtype"] = "fp16"
        with pytest.raises(ValueError, match=r"dtype' is torch\.float16, but bf16"):
            arguments(tmp_path, config, bf16=True)


def test_bad_arguments(tmp_path):
    @on_ranks(1)
    def _(rank):
        with pytest.raises(ValueError, match=r"'gradient_clipping' is 0\.0, but max_grad_norm"):
            arguments(tmp_path, STAGE3.config(train_micro_batch_size_per_gpu=2))
        args = arguments(tmp_path, auto_config(STAGE3))
        # The config is never ignored.
        stock = transformers.Trainer(torch.nn.Linear(1, 1), args, eval_dataset=[0])
        assert isinstance(stock, hf.Trainer)
        assert stock.is_deepspeed_enabled
        with pytest.raises(ValueError, match="`auto_find_batch_size` cannot"):
            arguments(tmp_path, auto_config(STAGE3), auto_find_batch_size=True)
        with pytest.raises(ValueError, match="did you mean 'zero_optimization'"):
            arguments(tmp_path, '{"zero_optimisation": {}}')


def test_stored_arguments_open(tmp_path):
    # What an earlier version pickled into training_args.bin, for {"train_batch_size": "auto"}.
    earlier = pickle.loads(
        b"ccopy_reg\n_reconstructor\np0\n(cshardline._hf.config\nTrainerConfig\np1\nc_"
        b"_builtin__\nobject\np2\nNtp3\nRp4\n(dp5\nVvalues\np6\n(dp7\nVtrain_batch_size\np"
        b"8\ncshardline._config_keys\nAuto\np9\nssVhas_trainer\np10\nI01\nsb."
    )

    @on_ranks(1)
    def _(rank):
        args = arguments(tmp_path, {"train_batch_size": "auto"})
        stored = pickle.dumps(args)
        assert b"shardline._" not in stored
        assert pickle.loads(stored)._shardline.values == earlier.values == args._shardline.values


def test_arguments_are_not_lost_on_the_config(tiny, tmp_path):
    sections = {"optimizer": {"type": "AdamW"}, "scheduler": {"type": "WarmupLR"}}
    config = {"zero_optimization": {"stage": 1}} | sections

    @on_ranks(1)
    def _(rank):
        for name, value in (("optim", "adafactor"), ("lr_scheduler_type", "cosine")):
            with pytest.raises(ValueError, match=f"type' is .*, but {name} is {value}"):
                arguments(tmp_path, config, **{name: value})
        for timeout, deadline in ((7200, 7200), (180_000_000, 999_999)):
            settings = {"lr_scheduler_type": "constant_with_warmup", "ddp_timeout": timeout}
            settings |= {"max_steps": 3, "warmup_steps": 2, "save_strategy": "no"}
            trainer = make_trainer(arguments(tmp_path, config, **settings), load(tiny))
            trainer.train()
            assert session_of(trainer.engine).options.timeout_s == deadline
        group = trainer.optimizer.param_groups[0]
        assert [group[key] for key in ("lr", "eps", "weight_decay")] == [1e-2, 1e-3, 0.1]
