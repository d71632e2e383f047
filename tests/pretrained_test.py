"""The example and the Trainer fine-tune distilgpt2 as plain PyTorch does. Downloads the model."""

import os
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from hf_runs import arguments, auto_config, history, load, make_trainer
from installed import Installed, plain_finetune
from ranks import Setup, on_ranks


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    directory = tmp_path_factory.mktemp("user")
    (directory / "text").write_text("\n".join(topics.values()))
    flags = ["--model", "distilgpt2", "--data", directory / "text", "--steps", 10]
    flags += ["--batch", 1, "--length", 64]
    hub = {k: v for k, v in os.environ.items() if k.startswith(("HF_", "SSL_", "HOME"))}
    return Installed(directory, **hub), flags, plain_finetune(2, *flags)[0]


@pytest.mark.parametrize("stage", range(4))
def test_loss_curve(job, stage):
    installed, flags, expected = job
    losses = installed.finetune(2, *flags, "--stage", stage)
    print("largest difference:", max(abs(a - b) for a, b in zip(losses, expected, strict=True)))
    assert losses == pytest.approx(expected, abs=1e-4)


def run_trainer(directory, stage, resume=None):
    """Returns what it logged. With no stage it is transformers' own Trainer, under DDP."""

    @on_ranks(2, stress=False, timeout_s=900)
    def _(rank):
        config = stage and auto_config(Setup(stage, 2, "shared"))
        if config:
            config["zero_optimization"] = {"stage": stage}
        settings = {"learning_rate": 1e-4, "max_steps": 4, "eval_strategy": "no"}
        args = arguments(directory, config, **settings)
        trainer = make_trainer(args, load("distilgpt2"))
        trainer.train(resume)
        trainer.save_model()
        torch.save(history(trainer), directory / f"history{rank}.pt")

    return torch.load(directory / "history0.pt")


def test_trainer(tmp_path):
    expected = run_trainer(tmp_path, None)
    weights = load(tmp_path).state_dict()
    for stage in (1, 2, 3):
        with tempfile.TemporaryDirectory() as name:
            for resume in (None, f"{name}/checkpoint-2"):
                logged = run_trainer(Path(name), stage, resume)
                differences = [
                    abs(logged[key] / value - 1) for key, value in expected.items() if value
                ]
                print("largest relative difference:", max(differences))
                assert logged == pytest.approx(expected, rel=2e-4)
            torch.testing.assert_close(load(name).state_dict(), weights, atol=2e-5, rtol=0)
