"""An Accelerate script with a DeepSpeedPlugin, under the alias, against the same one under DDP."""

import json
import os

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerate.utils import DeepSpeedPlugin
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from parity import randn
from ranks import Setup, on_ranks, setups
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shardline._alias import finder

ADAM = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1}
LIMIT = 0.3


def as_torchrun():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(OMP_NUM_THREADS="1")


def network(seed=0):
    torch.manual_seed(seed)
    layers = [nn.Linear(13, 37), nn.Tanh(), nn.Linear(37, 37), nn.Tanh(), nn.Linear(37, 37)]
    layers[4].weight = layers[2].weight
    return nn.Sequential(*layers, nn.Linear(37, 3))


def loader(rows):
    return DataLoader(TensorDataset(randn(1, rows, 13), randn(2, rows, 3)), batch_size=2)


def plugin_config(setup, **extra):
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    return setup.config(**dict.fromkeys(automatic, "auto"), gradient_clipping=LIMIT, **extra)


def slowing(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def script(config, directory, resume=False, dummies=False, **settings):
    """Three epochs of five micro-batches, so that each ends inside an accumulation window."""
    as_torchrun()
    if config:
        finder.install()
        settings["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
    accelerator = accelerate.Accelerator(
        gradient_accumulation_steps=2,
        step_scheduler_with_optimizer=False,
        **{"cpu": not config} | settings,
    )
    assert (accelerator.distributed_type == "DEEPSPEED") == bool(config)
    model = network(seed=int(resume))
    if dummies:
        optimizer = DummyOptim(model.parameters(), ADAM["lr"], ADAM["weight_decay"])
        scheduler = DummyScheduler(optimizer, lr_scheduler_callable=slowing)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
        scheduler = slowing(optimizer)
    size = accelerator.num_processes
    model, optimizer, scheduler, training, held_out = accelerator.prepare(
        model, optimizer, scheduler, loader(10 * size), loader(7)
    )
    if resume:
        accelerator.load_state(directory / "state")
    seen = {}
    for epoch in range(int(resume), 3):
        for index, (inputs, targets) in enumerate(training):
            with accelerator.accumulate(model):
                loss = nn.functional.mse_loss(model(inputs), targets)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(model.parameters(), LIMIT)
                    seen[epoch, index, "norm"] = float(norm)
                optimizer.step()
                optimizer.zero_grad()
                if accelerator.sync_gradients:
                    scheduler.step()
            seen[epoch, index, "loss"] = accelerator.reduce(loss.detach(), "mean").item()
        with torch.no_grad():
            misses = [accelerator.gather_for_metrics(model(x) - y) for x, y in held_out]
        assert len(torch.cat(misses)) == 7
        seen[epoch, "error"] = torch.cat(misses).square().mean().item()
        if epoch == 0:
            accelerator.save_state(directory / "state", **{} if config else UNSAFE)
    accelerator.wait_for_everyone()
    state = accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        assert state["2.weight"].data_ptr() == state["4.weight"].data_ptr()
        torch.save((seen, state), directory / "result.pt")


UNSAFE = {"safe_serialization": False}  # Accelerate would drop one name of the tied weight.


def result(size, config, directory, **settings):
    directory.mkdir(exist_ok=True)
    on_ranks(size)(lambda rank: script(config, directory, **settings))
    return torch.load(directory / "result.pt")


def assert_same(ours, theirs):
    assert ours[0] == pytest.approx({key: theirs[0][key] for key in ours[0]}, rel=1e-5)
    torch.testing.assert_close(ours[1], theirs[1])


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    seen, state = result(2, None, tmp_path_factory.mktemp("ddp"))
    assert max(value for key, value in seen.items() if "norm" in key) > LIMIT
    return seen, state


@setups(stages=[2, 3], ranks=[2], paths=["copying"])
@pytest.mark.parametrize("dummies", [False, True], ids=["own_optimizer", "dummies"])
def test_training_evaluating_and_resuming(setup, dummies, ddp, tmp_path):
    config = plugin_config(setup)
    if dummies:
        params = {"lr": "auto", "weight_decay": "auto", "eps": ADAM["eps"]}
        config["optimizer"] = {"type": "AdamW", "params": params}
        (tmp_path / "config.json").write_text(json.dumps(config))
        config = str(tmp_path / "config.json")
    whole = result(2, config, tmp_path, dummies=dummies)
    assert whole[0].keys() == ddp[0].keys()
    assert_same(whole, ddp)
    assert_same(result(2, config, tmp_path, dummies=dummies, resume=True), ddp)


@pytest.mark.cpu_only
def test_asking_for_the_cpu_keeps_the_plugin(ddp, tmp_path):
    assert_same(result(2, plugin_config(Setup(3, 2, "shared")), tmp_path, cpu=True), ddp)
