"""Runs the manual's samples, and follows its links. sdk_test.py builds the one in C++."""

import json
import os
import re
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from hf_runs import load, save_tiny_model, texts
from lightning_runs import Net, data
from parity import mlp, randn
from ranks import Setup, on_ranks
from replica_jobs import Cluster

import shardline
from shardline._cli import hardware
from shardline._config.config import Config
from shardline._job import kept_memory

PAGES = sorted([*Path().glob("*.md"), *Path("docs").glob("*.md")])


def samples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def surroundings(page):
    """What a page's samples take for granted. A tiny model stands for each that they name."""
    names = {"torch": torch, "shardline": shardline, "steps": 2, "epoch": 0}
    if page.name in ("checkpoints.md", "training.md"):
        names["model"] = load("distilgpt2")
        config = Setup(3, 2, "shared").config(optimizer={"type": "AdamW"})
        names["engine"] = shardline.initialize(model=names["model"], config=config)[0]
    if page.name == "lightning.md":
        os.environ["LOCAL_RANK"] = str(dist.get_rank())
        names |= {"MyModule": Net, "model": Net(), "loader": data()}
    if page.name == "long-runs.md":
        os.environ.update(kept_memory.create(1), LOCAL_RANK="0")
        model, own = mlp(13, 13), {"snapshot": {"every_steps": 1}}
        names |= {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
        names |= {"config": {"train_micro_batch_size_per_gpu": 1, "shardline": own}, "epochs": 1}
        names |= {"data": randn(0, 4, 13), "scaler": torch.amp.GradScaler("cpu"), "own_loader": []}
    if page.name == "gradients.md":
        config = Setup(3, 2, "copying").config(optimizer={"type": "AdamW"})
        for name in ("engine", "encoder", "decoder"):
            names[name] = shardline.initialize(model=mlp(13, 13), config=config)[0]
        inputs = names["inputs"] = names["targets"] = randn(0, 4, 13)
        names |= {"model": names["engine"].module, "loss": names["engine"](inputs).sum()}
        names["criterion"] = torch.nn.MSELoss()
    return names | {
        "AutoConfig": transformers.AutoConfig,
        "AutoModelForCausalLM": transformers.AutoModelForCausalLM,
        "directory": "distilgpt2",
        "dataset": texts(),
        "trl": types.SimpleNamespace(
            SFTConfig=transformers.TrainingArguments, SFTTrainer=transformers.Trainer
        ),
    }


SMALLER = {"GPT2Config()": "GPT2Config(n_layer=1, n_embd=24)", "max_steps=100": "max_steps=2"}
SMALLER["devices=8"] = "devices=2, max_steps=2"


def run_as_replica(code, directory):
    def body(replica, rank):
        os.chdir(directory)
        exec("\n".join(code), {})

    with Cluster() as cluster:
        cluster.run(body, replicas=1)
    assert (directory / "run/latest").exists()


@pytest.mark.parametrize("page", [p for p in PAGES if samples(p, "python")], ids=str)
def test_python_samples(page, tmp_path, warm_inductor):
    code = samples(page, "python")
    save_tiny_model(tmp_path / "distilgpt2")
    (tmp_path / "ds_config.json").write_text('{"zero_optimization": {"stage": 3}}')
    if page.name == "compile.md":  # A pass goes before the first compile().
        code = [code[0].replace("engine.compile()\n", code[1])]
    if page.name == "long-runs.md":  # The last is another script.
        code.insert(-1, "engine.destroy()")

    if page.name == "torchft.md":
        run_as_replica(code, tmp_path)
        return

    ranks = 1 if page.name in ("aio.md", "backend.md", "compile.md") else 2

    @on_ranks(ranks, stress=False, timeout_s=600)
    def _(rank):
        os.chdir(tmp_path)
        if page.name == "backend.md":
            dist.destroy_process_group()
            os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        names = surroundings(page)
        for sample in code:
            text = sample
            for large, small in SMALLER.items():
                text = text.replace(large, small)
            exec(compile(text, str(page), "exec"), names)


@pytest.mark.parametrize("page", [p for p in PAGES if samples(p, "json")], ids=str)
def test_json_samples(page, tmp_path):
    for sample in samples(page, "json"):
        if sample.startswith("{"):
            (tmp_path / "profile.json").write_text(sample)
            assert hardware.find(str(tmp_path / "profile.json"), 8).flops > 0
        else:
            assert Config(json.loads(f'{{"train_batch_size": 8, {sample}}}'), 2).given


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_within_the_manual():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([\w/.-]*\.md|)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page}: {name}#{anchor}")
    assert len(PAGES) > 10 and broken == []
