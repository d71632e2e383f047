"""An Accelerate script with a DeepSpeedPlugin, under the alias, against the same one under DDP."""

import json
import logging
import os

import accelerate
import pytest
import torch
from accelerate.utils import DeepSpeedPlugin
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from parity import randn
from ranks import Setup, as_torchrun, on_ranks
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardline
from shardline._alias import finder

ADAM = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1}
SGD = {"lr": 0.1, "momentum": 0.9}
LIMIT = 0.3
UNSAFE = {"safe_serialization": False}  # Accelerate would drop one name of the tied weight.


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


def script(config, directory, resume=False, dummies=False, sgd=False, **settings):
    """Two epochs of five micro-batches, so that each ends inside an accumulation window."""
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
        kind, options = (torch.optim.SGD, SGD) if sgd else (torch.optim.AdamW, ADAM)
        optimizer = kind(model.parameters(), **options)
        scheduler = slowing(optimizer)
    size = accelerator.num_processes
    model, optimizer, scheduler, training, held_out = accelerator.prepare(
        model, optimizer, scheduler, loader(10 * size), loader(7)
    )
    if resume:
        accelerator.load_state(directory / "state")
    seen = {}
    for epoch in range(int(resume), 2):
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


def result(size, config, directory, **settings):
    directory.mkdir(exist_ok=True)
    on_ranks(size, stress=False)(lambda rank: script(config, directory, **settings))
    return torch.load(directory / "result.pt")


def assert_same(ours, theirs):
    assert ours[0] == pytest.approx({key: theirs[0][key] for key in ours[0]}, rel=1e-5)
    torch.testing.assert_close(ours[1], theirs[1])


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    seen, state = result(2, None, tmp_path_factory.mktemp("ddp"))
    assert max(value for key, value in seen.items() if "norm" in key) > LIMIT
    return seen, state


@pytest.mark.parametrize(
    ("setup", "dummies"),
    [
        (Setup(2, 2, "copying"), False),
        (Setup(2, 2, "shared"), True),
        (Setup(3, 2, "copying"), False),
        (Setup(3, 2, "copying", ("nvme", "nvme")), True),
    ],
    ids=str,
)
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


def test_offload_keeps_an_optimizer_that_is_not_adam(tmp_path):
    config = plugin_config(Setup(2, 2, "copying", ("nvme", "none")))
    ours = result(2, config, tmp_path / "ours", sgd=True)
    assert_same(ours, result(2, None, tmp_path / "ddp", sgd=True))


def test_a_state_from_before_the_plugin_counts_the_ranks():
    @on_ranks(2)
    def _(rank):
        as_torchrun()
        finder.install()
        assert (
            accelerate.PartialState().num_processes,
            accelerate.PartialState().process_index,
        ) == (2, rank)
        accelerator = accelerate.Accelerator(deepspeed_plugin=DeepSpeedPlugin(zero_stage=2))
        rows = accelerator.prepare(DataLoader(range(4)))
        assert (accelerator.distributed_type, [int(row) for row in rows]) == (
            "DEEPSPEED",
            [rank, rank + 2],
        )


@pytest.mark.cpu_only
def test_ranks_are_counted_without_the_variables_of_torchrun():
    """As under srun and mpirun."""

    @on_ranks(2)
    def _(rank):
        assert "LOCAL_RANK" not in os.environ
        finder.install()
        accelerator = accelerate.Accelerator(deepspeed_plugin=DeepSpeedPlugin(zero_stage=2))
        assert accelerator.gather(torch.tensor([accelerator.process_index])).tolist() == [0, 1]
        accelerator.wait_for_everyone()


def test_a_teacher_with_a_plugin_of_its_own(tmp_path):
    @on_ranks(2)
    def _(rank):
        as_torchrun()
        finder.install()
        shardline.utils.logger.addHandler(logging.FileHandler(tmp_path / f"{rank}.log"))
        configs = {
            "student": plugin_config(Setup(2, 2, "copying")),
            "teacher": Setup(3, 2, "copying").config(),
        }
        plugins = {
            name: DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
            for name, config in configs.items()
        }
        accelerator = accelerate.Accelerator(deepspeed_plugins=plugins)
        student, plain, plain_teacher = network(), network(), network(1)
        optimizer, plain_optimizer = (
            torch.optim.SGD(m.parameters(), **SGD) for m in (student, plain)
        )
        student, optimizer, batches = accelerator.prepare(student, optimizer, loader(8))
        accelerator.state.select_deepspeed_plugin("teacher")
        teacher = accelerator.prepare(network(1))
        accelerator.state.select_deepspeed_plugin("student")
        assert [e.config["zero_optimization"]["stage"] for e in (student, teacher)] == [2, 3]
        for inputs, _ in batches:
            with torch.no_grad():
                targets = teacher(inputs)
            accelerator.backward(nn.functional.mse_loss(student(inputs), targets))
            accelerator.clip_grad_norm_(student.parameters(), 5.0)
            both = accelerator.gather(inputs)
            nn.functional.mse_loss(plain(both), plain_teacher(both).detach()).backward()
            nn.utils.clip_grad_norm_(plain.parameters(), LIMIT)
            plain_optimizer.step()
            plain_optimizer.zero_grad()
        accelerator.save_state(tmp_path / "state")
        accelerator.load_state(tmp_path / "state")
        torch.testing.assert_close(
            accelerator.unwrap_model(student).state_dict(), plain.state_dict()
        )
        log = (tmp_path / f"{rank}.log").read_text()
        assert log.count("stands in for DeepSpeed") == (rank == 0)
        assert log.count("the limit 5.0 in accelerator.clip_grad_norm_ has no effect") == (
            rank == 0
        )
        accelerator.free_memory()


@pytest.mark.cpu_only
def test_a_pretrained_model_is_loaded_in_shards_and_saved_whole(tmp_path):
    import peft
    from hf_runs import load, save_tiny_model, texts

    tiny, tokens = save_tiny_model(tmp_path / "tiny"), torch.arange(9)[None]

    @on_ranks(2, stress=False)
    def _(rank):
        as_torchrun()
        finder.install()
        config = plugin_config(Setup(3, 2, "copying"))
        plugin = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=True)
        accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
        for name in ("full", "lora"):
            model = load(tiny)
            assert hasattr(model.lm_head.weight, "ds_id")
            if name == "lora":
                model = peft.get_peft_model(model, peft.LoraConfig(r=3, fan_in_fan_out=True))
            optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
            engine, _, batches = accelerator.prepare(model, optimizer, DataLoader(texts(4)))
            for batch in batches:
                accelerator.backward(engine(**batch).loss)
            accelerator.unwrap_model(engine).save_pretrained(
                tmp_path / name,
                is_main_process=accelerator.is_main_process,
                state_dict=accelerator.get_state_dict(engine),
            )
            with torch.no_grad():
                torch.save(engine(tokens).logits, tmp_path / f"{name}{rank}.pt")
            accelerator.free_memory()

    loaded = {
        "full": load(tmp_path / "full"),
        "lora": peft.PeftModel.from_pretrained(load(tiny), tmp_path / "lora"),
    }
    for name, model in loaded.items():
        logits = torch.load(tmp_path / f"{name}1.pt")
        torch.testing.assert_close(model(tokens).logits, logits)
        assert not torch.allclose(load(tiny)(tokens).logits, logits, atol=1e-4)
