"""`"reproducible": true`: the same bits from the same micro-batches, however they are spread."""

import pytest
import torch
from parity import ADAMW, Pair
from ranks import Setup, on_ranks
from resuming import BF16, assert_same, everything, start, train
from transformers import GPT2Config, GPT2LMHeadModel

MICRO_BATCHES = 12
FP16 = {"fp16": {"enabled": True, "loss_scale_window": 2, "hysteresis": 1}}


def config_of(setup, precision, **own):
    window = MICRO_BATCHES // setup.ranks
    config = setup.config(gradient_accumulation_steps=window, gradient_clipping=0.1, **precision)
    config["shardline"] |= {"reproducible": True, **own}
    return config


def result(setup, config, directory, steps, resume=False, **model):
    @on_ranks(setup.ranks)
    def _(rank):
        engine = start(config, seed=int(resume), **model)
        if resume:
            engine.load_checkpoint(directory)
        state = everything(train(engine, steps))
        state.pop("calls", None)  # It counts a rank's forward passes.
        engine.save_checkpoint(directory, save_latest=not resume)
        if rank == 0:
            torch.save(state | {"norm": engine.get_global_grad_norm()}, directory / "state.pt")

    return torch.load(directory / "state.pt")


@pytest.mark.parametrize("precision", [{}, BF16, FP16], ids=["fp32", "bf16", "fp16"])
def test_a_restart_at_another_size_stage_and_tier_changes_no_bit(precision, tmp_path):
    def run(setup, steps, resume=False):
        return result(setup, config_of(setup, precision), tmp_path, steps, resume, width=101)

    unbroken = run(Setup(3, 4, "shared"), 6)
    assert unbroken["skipped_steps"] < 5
    run(Setup(3, 4, "shared"), 3)
    for setup in (
        Setup(3, 2, "copying"),
        Setup(1, 2, "shared"),
        Setup(1, 1, "shared"),
        Setup(0, 3, "gloo"),
        Setup(2, 3, "shared", ("nvme", "none")),
        Setup(3, 2, "gloo", ("nvme", "nvme")),
    ):
        assert_same(run(setup, 3, resume=True), unbroken)


class Language(torch.nn.Module):
    """Its embedding is tied to its head."""

    def __init__(self):
        super().__init__()
        config = GPT2Config(vocab_size=211, n_positions=16, n_embd=32, n_layer=1, n_head=2)
        self.model = GPT2LMHeadModel(config).eval()

    def forward(self, seed):
        tokens = torch.randint(211, (1, 16), generator=torch.Generator().manual_seed(seed))
        return self.model(tokens, labels=tokens, use_cache=False).loss


def test_a_transformer_with_and_without_a_plan(tmp_path):
    def run(setup, **own):
        return result(setup, config_of(setup, {}, **own), tmp_path, 4, make_model=Language)

    alone = run(Setup(0, 1, "shared"))
    assert_same(run(Setup(3, 3, "shared")), alone)
    assert_same(run(Setup(3, 2, "gloo"), memory_budget={"host": "1GiB"}), alone)


def test_without_it_the_world_size_shows(tmp_path):
    first, second = (
        result(setup, config_of(setup, {}, reproducible=False), tmp_path, 2)
        for setup in (Setup(3, 1, "shared"), Setup(3, 3, "shared"))
    )
    assert not torch.equal(first["exp_avg/first.weight"], second["exp_avg/first.weight"])


@pytest.mark.parametrize("stage", range(4))
def test_it_gives_plain_pytorchs_numbers(stage):
    setup = Setup(stage, 2, "copying" if stage % 2 else "shared")

    @on_ranks(setup.ranks)
    def _(rank):
        Pair(config_of(setup, {}), make_optimizer=ADAMW).train()
