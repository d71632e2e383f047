"""What `initialize` accepts and refuses, in one plain process with no launcher."""

import argparse
import inspect
import json

import pytest
import torch
import torch.distributed as dist
from parity import SGD, mlp, regression
from torch import nn

import shardline

BASE = {"train_batch_size": 4}


@pytest.fixture(autouse=True)
def no_process_group():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def test_config_file_from_the_command_line(tmp_path):
    path = tmp_path / "config.json"
    config = {
        "train_batch_size": 8,
        "train_micro_batch_size_per_gpu": 4,
        "optimizer": {"type": "sgd", "params": {"lr": 0.5}},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 5e8},
    }
    path.write_text(json.dumps(config), "utf-16")
    parser = shardline.add_config_arguments(argparse.ArgumentParser())
    args = parser.parse_args(["--deepspeed", "--deepspeed_config", str(path)])
    model = mlp()
    model.nickname = "tiny"
    engine, optimizer, loader, scheduler = shardline.initialize(args, model)

    assert (loader, scheduler, engine.optimizer, engine.module) == (None, None, optimizer, model)
    assert (engine.world_size, engine.global_rank, engine.nickname) == (1, 0, "tiny")
    assert (engine.gradient_accumulation_steps(), engine.gradient_clipping()) == (2, 1.0)
    losses = []
    for _ in range(6):
        losses.append(engine.backward(regression(engine, 0)).item())
        engine.step()
    assert losses[0] == losses[1] > losses[-1]
    assert (engine.global_steps, engine.global_samples, engine.get_lr()) == (3, 24, [0.5])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "needs 'train_batch_size' or"),
        (BASE | {"gradient_accumulation_steps": 3}, "gradient_accumulation_steps = 3"),
        (BASE | {"train_micro_batch_size_per_gpu": 8}, "train_micro_batch_size_per_gpu = 8"),
        ({"train_batch_size": True}, "'train_batch_size' must be a whole number"),
        (BASE | {"gradient_clipping": float("nan")}, "'gradient_clipping' must be a number"),
        (BASE | {"zero_optimization": {"stage": 4}}, "'zero_optimization.stage' must be"),
        (BASE | {"zero_optimization": 3}, "'zero_optimization' must be an object"),
        (BASE | {"zero_optimization": {"reduce_bucket_size": -1}}, "reduce_bucket_size' must"),
        (BASE | {"zero_optimization": {"stge": 1}}, "did you mean 'zero_optimization.stage'"),
        (BASE | {"zero_optimization.stage": 1}, "as a nested object"),
        (BASE | {"stage": 1}, "did you mean 'zero_optimization.stage'"),
        (BASE | {"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "cannot both"),
        (BASE | {"zero_optimization": {"cpu_offload": 2}}, "cpu_offload' must be true"),
        (BASE | {"zero_optimization": {"offload_param": {"device": "ssd"}}}, "one of none, cpu"),
        (
            BASE | {"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}},
            "offload_param.nvme_path' is missing",
        ),
        (BASE | {"aio": {"queue_depth": 0}}, "'aio.queue_depth' must be"),
        (BASE | {"shardline": {"memory_budget": {"host": "20G"}}}, 'such as "20GiB"'),
        (BASE | {"shardline": {"memory_budget": "20GiB"}}, "must be an object"),
        (BASE | {"optimizer": {"type": "Lamb"}}, "'optimizer.type' must be one of"),
        (BASE | {"optimizer": {"params": {"lr": 1}}}, "'optimizer.type' is missing"),
        (BASE | {"optimizer": {"type": "SGD", "params": {"eps": 1}}}, "'optimizer.params.eps'"),
        (BASE | {"shardline": {"timeout_s": 0}}, "'shardline.timeout_s' must be a number above"),
        (BASE | {"shardline": {"transport": "gloo", "share_memory": True}}, "needs the shm"),
        ("missing.json", "cannot read the config 'missing.json'"),
        (None, "exactly one config"),
    ],
)
def test_bad_config(config, message):
    with pytest.raises(ValueError, match=message):
        shardline.initialize(model=mlp(), config=config)


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"a": 1, "a": 2}', "'a' appears twice"), ("{\n,", "line 2"), ("[]", "must be an object")],
)
def test_bad_config_file(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        shardline.initialize(model=mlp(), config=tmp_path / "config.json")


def test_keys_without_effect_are_reported(caplog, monkeypatch):
    monkeypatch.setattr(shardline.utils.logger, "propagate", True)
    zero = {"overlap_comm": True, "stage3_prefetch_bucket_size": 1}
    off = {"offload_optimizer": {"device": "none"}}
    config = BASE | {"zero_optimization": zero | off, "optimizer": {"type": "Adam"}}
    shardline.initialize(model=mlp(), optimizer=SGD, config=config)
    assert {record.args[0] for record in caplog.records if "no effect" in record.msg} == {
        *(f"zero_optimization.{key}" for key in zero),
        "optimizer",
    }


def test_stage_3_refuses_a_model_with_a_live_graph():
    model = mlp()
    config = BASE | {"zero_optimization": {"stage": 3}}
    loss = regression(model, 0)
    with pytest.raises(ValueError, match=r"cannot shard parameter '2\.weight'"):
        shardline.initialize(model=model, config=config)
    loss.backward()
    assert shardline.initialize(model=model, config=config)[0].module is model


def test_step_without_gradients_says_so(caplog, monkeypatch):
    monkeypatch.setattr(shardline.utils.logger, "propagate", True)
    engine = shardline.initialize(model=mlp(), optimizer=SGD, config=BASE)[0]
    caplog.clear()
    engine.backward(0 * regression(engine, 0))
    engine.step()
    assert not caplog.text
    engine.step()
    assert "there were no gradients" in caplog.text


def overlapping():
    model = mlp(4, 4, 4)
    model[2].weight = nn.Parameter(model[0].weight.data.t())
    return model


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": None}, "`model` must be a torch.nn.Module"),
        ({"model": nn.Linear(2, 2, device="meta")}, "'weight' is on meta"),
        ({"model": nn.LazyLinear(2)}, "'weight' is lazy"),
        ({"model": overlapping()}, "'0.weight' and '2.weight' share memory"),
        ({"optimizer": torch.optim.SparseAdam}, "SparseAdam needs sparse gradients"),
        ({"optimizer": SGD(mlp().parameters())}, "not a parameter of the model"),
        ({"lr_scheduler": object()}, "needs an optimizer"),
        ({"training_data": iter([1])}, "must have a length"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        shardline.initialize(**{"model": mlp(), "config": BASE, **arguments})


def test_tasks_of_another_launcher_do_not_run_as_lone_ranks(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    with pytest.raises(ValueError, match="4 tasks, but OMPI_COMM_WORLD_RANK is not set"):
        shardline.init_distributed()


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (
            shardline.initialize,
            "args model optimizer model_parameters training_data lr_scheduler distributed_port mpu "
            "dist_init_required collate_fn config mesh_param config_params mesh",
        ),
        (
            shardline.init_distributed,
            "dist_backend auto_mpi_discovery distributed_port verbose timeout init_method "
            "dist_init_required config rank world_size",
        ),
        (shardline.DeepSpeedEngine.backward, "self loss retain_graph scale_wrt_gas"),
        (shardline.zero.GatheredParameters, "params modifier_rank fwd_module enabled"),
        (shardline.utils.safe_set_full_optimizer_state, "param value optim_state_key"),
    ],
)
def test_arguments_have_deepspeeds_names_and_order(function, names):
    assert list(inspect.signature(function).parameters) == names.split()
