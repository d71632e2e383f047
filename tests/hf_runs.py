"""Runs of a Trainer, ours or transformers' own."""

import os

import torch
import torch.distributed as dist
import transformers
from parity import randint

from shardline import hf
from shardline._alias import finder

WORDS = 101


def save_tiny_model(path, **sizes):
    torch.manual_seed(0)
    sizes = {"n_positions": 32, "n_embd": 18, "n_layer": 2, "n_head": 3} | sizes
    config = transformers.GPT2Config(vocab_size=WORDS, bos_token_id=0, eos_token_id=0, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(path)
    return path


def load(path):
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return transformers.GPT2LMHeadModel.from_pretrained(path, **no_dropout)


def texts(count=20):
    """They have unequal numbers of labels. Two ranks get five micro-batches each."""
    rows = [{"input_ids": randint(i, WORDS, 9)} for i in range(count)]
    return [
        row | {"labels": row["input_ids"].masked_fill(torch.arange(9) < i % 5, -100)}
        for i, row in enumerate(rows)
    ]


def auto_config(setup, **extra):
    automatic = ("train_micro_batch_size_per_gpu", "train_batch_size", "gradient_clipping")
    return setup.config(**dict.fromkeys(automatic, "auto"), bf16={"enabled": "auto"}, **extra)


def arguments(
    directory, config, kind=hf.TrainingArguments, plain=transformers.TrainingArguments, **extra
):
    if config is None:  # shardline.hf sets these itself.
        rank = str(dist.get_rank())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(dist.get_world_size()))
        os.environ.update(MASTER_ADDR="127.0.0.1")
        kind, extra = plain, extra | {"use_cpu": True}
    settings = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 6,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,
        "weight_decay": 0.1,
        "warmup_steps": 1,
        "logging_steps": 1,
        "save_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return kind(str(directory), deepspeed=config, **settings | extra)


def unedited_arguments(directory, config, **extra):
    """transformers' own, as under `shardline as-deepspeed`."""
    if config is not None:
        finder.install()
    return arguments(directory, config, transformers.TrainingArguments, **extra)


def make_trainer(args, model, **extra):
    kind = hf.Trainer if args.deepspeed else transformers.Trainer
    return kind(model, args, train_dataset=texts(), eval_dataset=texts(7), **extra)


def history(trainer):
    keys = ("loss", "grad_norm", "learning_rate", "eval_loss")
    logs = trainer.state.log_history
    return {(log["step"], key): log[key] for log in logs for key in keys if key in log}
