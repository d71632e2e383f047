"""A small run with dropout, batch norm, a scheduler and a loader, in lives that end with a kill."""

import torch
from ranks import Setup
from torch import nn

import shardline

COPYING = Setup(3, 2, "copying")
STEPS = 6


def make_model():
    torch.manual_seed(0)
    layers = [nn.Linear(8, 300), nn.BatchNorm1d(300), nn.Dropout(0.2), nn.Linear(300, 90)]
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(90, 1))


def config_of(setup, every_steps=1, own=None, **extra):
    config = setup.config(**extra)
    config["shardline"] |= {"snapshot": {"every_steps": every_steps}} if every_steps else {}
    config["shardline"] |= own or {}
    return config


def start(setup=COPYING, every_steps=1, own=None, model=None, **extra):
    config = config_of(
        setup,
        every_steps,
        own,
        train_micro_batch_size_per_gpu=3,
        gradient_accumulation_steps=2,
        optimizer={"type": "AdamW", "params": {"lr": 0.01}},
        scheduler={
            "type": "WarmupCosineLR",
            "params": {"total_num_steps": 9, "warmup_num_steps": 2},
        },
        **extra,
    )
    model = model or make_model()
    samples = torch.randn(36, 8, device="cpu")
    return shardline.initialize(model=model, config=config, training_data=samples)[0]


def train(engine, until, after_step=lambda: None):
    """Ends within the next step, as a kill would, but with the last snapshot whole."""
    batches = shardline.utils.RepeatingLoader(engine.training_dataloader)
    while True:
        inputs = next(batches).to(engine.device, next(engine.parameters()).dtype)
        engine.backward((engine(inputs) - inputs[:, :1].sin()).float().square().mean())
        if (before := engine.global_steps) == until:
            return engine.wait_for_checkpoint()
        engine.step()
        if engine.global_steps != before:
            after_step()


def life(began_at, until, path=None, after_step=None, **settings):
    def body(rank):
        engine = start(**settings)
        assert engine.global_steps == began_at
        train(engine, until, lambda: after_step and after_step(engine))
        if path:
            engine.save_16bit_model(path.parent, path.name)

    return body
