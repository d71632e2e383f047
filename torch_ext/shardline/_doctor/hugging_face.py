"""The scenarios with transformers' Trainer, from a saved model to a saved model."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from shardline import hf
from shardline._doctor.model import LENGTH, MICRO_BATCHES, ROWS, WIDTH, WORDS, texts
from shardline._doctor.reference import CLIP, EPSILON, RATE, STEPS, History, Reference
from shardline._doctor.training import Setting, finish, own_device, sharding


def _save_llama(directory: Path) -> None:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=LENGTH,
        initializer_range=0.1,
        use_cache=False,
    )
    # Otherwise only rank 0 would write, and the directory is this rank's own.
    config.save_pretrained(directory)
    weights = transformers.LlamaForCausalLM(config).state_dict()
    files = importlib.import_module("safetensors.torch")
    files.save_file(weights, directory / "model.safetensors", {"format": "pt"})


def _load(directory: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(directory)


def _compare(
    directory: Path, build: Callable[[Path], Any], reload: Callable[[Path], Any], **options: Any
) -> str:
    pretrained, trained = directory / "pretrained", directory / "trained"
    _save_llama(pretrained)
    reference = Reference(build(pretrained), own_device())
    automatic = ("train_micro_batch_size_per_gpu", "train_batch_size", "gradient_clipping")
    arguments = hf.TrainingArguments(
        str(trained),
        deepspeed=sharding(3) | dict.fromkeys(automatic, "auto"),
        per_device_train_batch_size=ROWS,
        gradient_accumulation_steps=MICRO_BATCHES,
        max_steps=STEPS,
        learning_rate=RATE,
        adam_epsilon=EPSILON,
        max_grad_norm=CLIP,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    # No token predicts the first, and releases of transformers differ in whether they count it.
    first = torch.arange(LENGTH) == 0
    rows = [{"input_ids": row, "labels": row.masked_fill(first, -100)} for row in texts()]
    run: Any = hf.Trainer(build(pretrained), arguments, train_dataset=rows)
    run.train()
    run.save_model()
    logs = [log for log in run.state.log_history if "loss" in log]
    history = History([log["loss"] for log in logs], [log["grad_norm"] for log in logs])
    weights = finish(run.engine)
    if dist.get_rank() == 0:
        reference.judge(history, reload(trained).state_dict())
    return reference.judge(history, weights)


def trainer(setting: Setting) -> str:
    return _compare(setting.own_directory / "trainer", _load, _load)


def lora(setting: Setting) -> str:
    peft = importlib.import_module("peft")

    def build(directory: Path) -> Any:
        model = _load(directory)
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM"))

    def reload(directory: Path) -> Any:
        base = _load(directory.with_name("pretrained"))
        return peft.PeftModel.from_pretrained(base, directory, torch_device="cpu")

    return _compare(setting.own_directory / "lora", build, reload, gradient_checkpointing=True)
