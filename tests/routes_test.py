"""One run, written for each route as its users would, against one plain PyTorch process.

Two epochs of two steps have accumulation, clipping, a schedule, weight decay and a tied weight.
Each route saves after the first epoch, and a second run resumes from there with other weights.
"""

import functools
import runpy
import sys

import accelerate
import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.utils import DeepSpeedPlugin
from lightning_runs import trainer_with
from parity import ADAMW, Reference, randint
from plain_loops import loop_config
from ranks import Setup, as_torchrun, on_ranks
from torch import nn
from torch.utils.data import DataLoader

import shardline
from shardline import hf
from shardline._alias import finder
from shardline.lightning import ShardlineStrategy
from shardline.utils import safe_get_full_fp32_param

WINDOW, STEPS_IN_EPOCH, CLIP = 2, 2, 0.5


class Model(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(31, 12)
        self.layers = nn.ModuleList(nn.Linear(12, 12) for _ in range(2))

    def forward(self, labels):
        hidden = self.embed(labels.flatten())
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        logits = nn.functional.linear(hidden, self.embed.weight)
        return {"loss": nn.functional.cross_entropy(logits.float(), labels.flatten())}


def rows(ranks, seed=0):
    """Each is one micro-batch."""
    return [{"labels": randint(seed + i, 31, 5)} for i in range(ranks * WINDOW * STEPS_IN_EPOCH)]


def own(data):
    return data[dist.get_rank() :: dist.get_world_size()]


def held_out():
    return rows(dist.get_world_size(), seed=100)


def slowing(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


@torch.no_grad()
def evaluate(model):
    return torch.stack([model(**row)["loss"] for row in held_out()]).mean().item()


def masters_of(model):
    return [safe_get_full_fp32_param(param) for param in model.parameters()]


def reference(ranks, bf16):
    model = Model(0).to(torch.bfloat16 if bf16 else torch.float32)
    plain = Reference(model, ADAMW, CLIP)
    schedule, norms = slowing(plain.optimizer), []
    for number, row in enumerate(rows(ranks) * 2, 1):
        plain.backward(model(**row)["loss"] / WINDOW, ranks)
        if number % (ranks * WINDOW) == 0:
            norms.append(plain.step())
            schedule.step()
    assert max(norms) > CLIP
    return [master.detach() for master in plain.masters], evaluate(model)


def engine_config(setup, bf16):
    jobs = {"gradient_accumulation_steps": WINDOW, "gradient_clipping": CLIP}
    return setup.config(**jobs, bf16={"enabled": bf16})


def plain_loop(model, setup, bf16, path, resume):
    optimizer = ADAMW(model.parameters())
    schedule = slowing(optimizer)
    config = loop_config(setup, bf16={"enabled": bf16})
    model, optimizer = shardline.shard(model, optimizer, setup.stage, config=config)
    shardline.load_checkpoint(model, path, scheduler=schedule)
    for epoch in range(resume, 2):
        for number, row in enumerate(own(rows(setup.ranks)), 1):
            (model(**row)["loss"] / WINDOW).backward()
            if number % WINDOW == 0:
                nn.utils.clip_grad_norm_(model.parameters(), CLIP)
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
        if epoch == 0:
            shardline.save_checkpoint(model, path, scheduler=schedule)
    return masters_of(model), evaluate(model)


def engine(model, setup, bf16, path, resume, under_alias=False):
    if under_alias:
        finder.install()
    library = __import__("deepspeed" if under_alias else "shardline")
    model = library.initialize(
        model=model, optimizer=ADAMW, lr_scheduler=slowing, config=engine_config(setup, bf16)
    )[0]
    model.load_checkpoint(path)
    for epoch in range(resume, 2):
        for row in own(rows(setup.ranks)):
            model.backward(model(**row)["loss"])
            model.step()
        if epoch == 0:
            model.save_checkpoint(path)
    return masters_of(model), evaluate(model)


def accelerator(model, setup, bf16, path, resume):
    as_torchrun()
    finder.install()
    plugin = DeepSpeedPlugin(hf_ds_config=engine_config(setup, bf16), zero3_init_flag=False)
    driver = accelerate.Accelerator(
        deepspeed_plugin=plugin,
        gradient_accumulation_steps=WINDOW,
        step_scheduler_with_optimizer=False,
    )
    optimizer = ADAMW(model.parameters())
    model, optimizer, schedule, loader = driver.prepare(
        model, optimizer, slowing(optimizer), DataLoader(rows(setup.ranks))
    )
    if resume:
        driver.load_state(path)
    for epoch in range(resume, 2):
        for batch in loader:
            with driver.accumulate(model):
                driver.backward(model(**batch)["loss"])
                if driver.sync_gradients:
                    driver.clip_grad_norm_(model.parameters(), CLIP)
                optimizer.step()
                optimizer.zero_grad()
                if driver.sync_gradients:
                    schedule.step()
        if epoch == 0:
            driver.save_state(path)
    return masters_of(model), evaluate(model)


def trainer(model, setup, bf16, path, resume, classes=hf):
    if classes is transformers:
        as_torchrun()
        finder.install()
    arguments = classes.TrainingArguments(
        str(path),
        deepspeed=engine_config(setup, bf16),
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        gradient_accumulation_steps=WINDOW,
        max_grad_norm=CLIP,
        num_train_epochs=2,
        bf16=bf16,
        use_cpu=True,
        save_strategy="epoch",
        train_sampling_strategy="sequential",
        disable_tqdm=True,
    )
    optimizer = ADAMW(model.parameters())
    driver = classes.Trainer(
        model,
        arguments,
        train_dataset=rows(setup.ranks),
        optimizers=(optimizer, slowing(optimizer)),
    )
    driver.train(str(path / f"checkpoint-{STEPS_IN_EPOCH}") if resume else None)
    return masters_of(model), driver.evaluate(held_out())["eval_loss"]


class Module(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch)

    def validation_step(self, batch):
        self.log("loss", self.model(**batch)["loss"], sync_dist=True)

    def configure_optimizers(self):
        optimizer = ADAMW(self.parameters())
        return [optimizer], [{"scheduler": slowing(optimizer), "interval": "step"}]


def lightning(model, setup, bf16, path, resume):
    driver = trainer_with(
        ShardlineStrategy(setup.stage, loop_config(setup)),
        precision="bf16-true" if bf16 else "32-true",
        accumulate_grad_batches=WINDOW,
        gradient_clip_val=CLIP,
        use_distributed_sampler=False,
        callbacks=[pl.callbacks.ModelCheckpoint(path, "{epoch}", save_top_k=-1)],
    )
    module, checkpoint = Module(model), path / "epoch=0.ckpt" if resume else None
    driver.fit(module, DataLoader(own(rows(setup.ranks))), ckpt_path=checkpoint)
    return masters_of(model), driver.validate(module, DataLoader(own(held_out())), verbose=False)[
        0
    ]["loss"]


ROUTES = {
    "shard": plain_loop,
    "engine": engine,
    "engine as deepspeed": functools.partial(engine, under_alias=True),
    "accelerate": accelerator,
    "shardline.hf": trainer,
    "trainer as deepspeed": functools.partial(trainer, classes=transformers),
    "lightning": lightning,
}
CASES = [
    (Setup(3, 2, "copying"), False),
    (Setup(2, 3, "gloo"), False),
    (Setup(3, 2, "copying", ("nvme", "nvme")), True),
]


@pytest.mark.parametrize(("setup", "bf16"), CASES, ids=str)
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_has_pytorchs_numbers(route, setup, bf16, tmp_path):
    def run(resume, rank):
        found = ROUTES[route](Model(seed=rank + 10 * resume), setup, bf16, tmp_path, resume)
        torch.testing.assert_close(found, reference(setup.ranks, bf16), atol=2e-6, rtol=0)

    for resume in (False, True):
        on_ranks(setup.ranks, stress=False)(functools.partial(run, resume))


def test_the_example_of_a_plain_loop_learns_and_resumes(tmp_path, capfd):
    def run(epochs, rank):
        sys.argv = ["plain_loop.py", f"--epochs={epochs}", f"--output={tmp_path}"]
        runpy.run_path("examples/plain_loop.py", run_name="__main__")
        sys.stdout.flush()

    for epochs in (1, 3):
        on_ranks(2, stress=False)(functools.partial(run, epochs))
    lines = [line.split() for line in capfd.readouterr().out.splitlines() if ": loss" in line]
    assert [line[1] for line in lines] == ["0:", "1:", "2:"]
    assert float(lines[-1][-1]) < float(lines[0][-1]) - 0.5
