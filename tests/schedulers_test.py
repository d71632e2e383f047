"""The config's schedulers, and schedulers that hold the user's optimizer."""

import pytest
import torch
from parity import SGD, mlp, regression
from ranks import on_ranks

import shardline
from shardline.runtime import lr_schedules


# The rates and first betas of nine updates are those that DeepSpeed 0.19.6 gives.
@pytest.mark.parametrize(
    ("name", "params", "rates", "betas"),
    [
        (
            "WarmupLR",
            {"warmup_num_steps": 4, "warmup_min_lr": 0.1},
            [0.1, 0.1, 0.55, 0.8132, 1.0, 1.0, 1.0, 1.0, 1.0],
            None,
        ),
        (
            "WarmupDecayLR",
            {
                "total_num_steps": 6,
                "warmup_max_lr": 2,
                "warmup_num_steps": 3,
                "warmup_type": "linear",
            },
            [0.0, 0.0, 0.6667, 1.3333, 2.0, 1.3333, 0.6667, 0.0, 0.0],
            None,
        ),
        (
            "WarmupCosineLR",
            {
                "total_num_steps": 7,
                "warmup_num_steps": 3,
                "warmup_min_ratio": 0.2,
                "cos_min_ratio": 0.1,
            },
            [0.0, 0.2, 0.7047, 1.0, 0.8682, 0.55, 0.2318, 0.1, 0.1],
            None,
        ),
        (
            "OneCycle",
            {
                "cycle_min_lr": 0.5,
                "cycle_max_lr": 2,
                "cycle_first_step_size": 2,
                "cycle_second_step_size": 3,
                "decay_step_size": 2,
                "decay_lr_rate": 1,
                "decay_mom_rate": 0.01,
            },
            [0.5, 1.25, 2.0, 1.5, 1.0, 0.5, 0.3333, 0.25, 0.2],
            [0.8, 0.85, 0.8, 0.8333, 0.8667, 0.9, 0.9045, 0.909, 0.9135],
        ),
        (
            "OneCycle",
            {
                "cycle_min_lr": 0.5,
                "cycle_max_lr": 2,
                "cycle_first_step_size": 4,
                "cycle_first_stair_count": 2,
            },
            [0.5, 0.5, 1.25, 1.25, 2.0, 1.25, 1.25, 0.5, 0.5],
            [0.8, 0.9, 0.85, 0.85, 0.8, 0.85, 0.85, 0.9, 0.9],
        ),
        (
            "LRRangeTest",
            {
                "lr_range_test_min_lr": 0.5,
                "lr_range_test_step_size": 3,
                "lr_range_test_staircase": True,
            },
            [0.5, 0.5, 0.5, 1.0, 1.0, 1.0, 1.5, 1.5, 1.5],
            None,
        ),
    ],
)
def test_deepspeeds_schedules_across_a_restart(name, params, rates, betas, tmp_path):
    config = {
        "train_batch_size": 1,
        "optimizer": {"type": "Adam", "params": {"lr": 1}},
        "scheduler": {"type": name.upper(), "params": params},
    }

    @on_ranks(1)
    def _(rank):
        seen = []
        for steps in (4, 5):
            engine, _, _, scheduler = shardline.initialize(model=mlp(), config=config)
            assert type(scheduler) is getattr(lr_schedules, name)
            engine.load_checkpoint(tmp_path)
            for _ in range(steps):
                assert scheduler.get_last_lr() == engine.get_lr()
                seen.append((engine.get_lr()[0], engine.get_mom()[0][0]))
                engine.backward(regression(engine, 0))
                engine.step()
            engine.save_checkpoint(tmp_path)
        assert [rate for rate, _ in seen] == pytest.approx(rates, abs=1e-4)
        assert [beta for _, beta in seen] == pytest.approx(betas or [0.9] * 9, abs=1e-4)


def test_torchs_schedulers(tmp_path):
    def step(engine, **arguments):
        engine.backward(regression(engine, 0))
        engine.step(**arguments)
        return engine.get_lr()[0]

    @on_ranks(1)
    def _(rank):
        base = {"train_batch_size": 1}
        config = base | {"scheduler": {"type": "StepLR", "params": {"step_size": 2, "gamma": 0.5}}}
        engine = shardline.initialize(model=mlp(), optimizer=SGD, config=config)[0]
        assert [step(engine) for _ in range(4)] == [0.1, 0.05, 0.05, 0.025]

        model = mlp()
        optimizer = SGD(model.parameters())
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        engine = shardline.initialize(None, model, optimizer, lr_scheduler=plateau, config=base)[0]
        assert step(engine) == step(engine, lr_kwargs={"metrics": 1.0}) == 0.1
        plateau.step(2.0)
        engine.save_checkpoint(tmp_path)
        assert step(engine, lr_kwargs={"metrics": 2.0}) == 0.025
        engine.load_checkpoint(tmp_path)
        assert engine.get_lr() == [0.05]
