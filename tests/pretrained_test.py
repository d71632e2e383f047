"""The example fine-tunes distilgpt2 as plain PyTorch does. Downloads the model."""

import os
from pydoc_data.topics import topics

import pytest
from installed import Installed, plain_finetune


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    directory = tmp_path_factory.mktemp("user")
    (directory / "text").write_text("\n".join(topics.values()))
    arguments = ["--model", "distilgpt2", "--data", directory / "text", "--steps", 10]
    arguments += ["--batch", 1, "--length", 64]
    hub = {k: v for k, v in os.environ.items() if k.startswith(("HF_", "SSL_", "HOME"))}
    return Installed(directory, **hub), arguments, plain_finetune(2, *arguments)[0]


@pytest.mark.parametrize("stage", range(4))
def test_loss_curve(job, stage):
    installed, arguments, expected = job
    losses = installed.finetune(2, *arguments, "--stage", stage)
    print("largest difference:", max(abs(a - b) for a, b in zip(losses, expected, strict=True)))
    assert losses == pytest.approx(expected, abs=1e-4)
