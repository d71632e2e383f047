"""Installs the wheel in a fresh virtual environment, and runs the example from there."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import torch

WHEEL = next(Path("torch_ext").glob("*.whl")).absolute()
EXAMPLE = Path("examples/finetune.py").absolute()


class Installed:
    """The environment borrows torch and transformers. Its PATH has no compiler."""

    def __init__(self, directory, **variables):
        self.directory = directory
        self.variables = {"PATH": str(directory / "venv/bin"), "HOME": str(directory), **variables}
        venv = ["-m", "venv", "--system-site-packages", "--without-pip", directory / "venv"]
        subprocess.run([sys.executable, *venv], check=True, timeout=120)
        self.python("-m", "pip", "install", "--no-index", "--no-deps", WHEEL)
        shutil.copy(EXAMPLE, directory)

    def python(self, *arguments):
        command = [self.directory / "venv/bin/python", *map(str, arguments)]
        result = subprocess.run(
            command,
            cwd=self.directory,
            env=self.variables,
            capture_output=True,
            text=True,
            timeout=900,
            check=False,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def finetune(self, ranks, *arguments, script=("finetune.py",)):
        """Returns the loss of each step. `script` may have torchrun's options before it."""
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        log = self.directory / "losses"
        self.python(*torchrun, f"--nproc-per-node={ranks}", *script, *arguments, "--losses", log)
        return list(map(float, log.read_text().split()))


def plain_finetune(ranks, *arguments):
    """The example's model and batches in one process of plain PyTorch. Returns losses and model."""
    spec = importlib.util.spec_from_file_location("finetune", EXAMPLE)
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    args = example.parse_arguments(list(map(str, arguments)))
    model, rows = example.load(args)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0.01)
    losses = []
    for step in range(args.steps):
        losses.append(0.0)
        for rank in range(ranks):
            batch = example.batch_of(rows, step * ranks + rank, args.batch)
            loss = model(batch, labels=batch, use_cache=False).loss / ranks
            loss.backward()
            losses[-1] += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return losses, model
