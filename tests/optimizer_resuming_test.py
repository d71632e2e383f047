"""All of an optimizer's state comes back after a save or a new engine, or it is missed."""

import fractions
import functools
import itertools
from pathlib import Path

import pytest
import torch
from optimizer_kinds import (
    NADAM,
    Averaging,
    History,
    Hoarder,
    Lagging,
    Swapping,
    UnfusedAdafactor,
    Viewing,
    assert_same_state,
    pair_of,
    small,
)
from parity import ADAMW, SGD, Pair, mlp, regression
from ranks import Setup, on_ranks
from torch import nn, optim

import shardline
from shardline._checkpoint.open_checkpoint import OpenCheckpoint
from shardline._optim.classes import Classes, name_of
from shardline._optim.object_graph import Decoder, Graph, belongs_on, check_names
from shardline.utils import (
    safe_get_full_fp32_param,
)


def restart(pair, config):
    pair.engine.destroy()
    pair.engine, pair.optimizer, *_ = shardline.initialize(
        model=pair.model, optimizer=pair.engine.basic_optimizer, config=config
    )


def test_all_state_is_saved(tmp_path):
    def marked(params):
        optimizer = ADAMW(params)
        optimizer.loaded = []
        optimizer.register_state_dict_post_hook(lambda _, saved: saved | {"mark": 5})
        optimizer.register_load_state_dict_pre_hook(lambda o, saved: o.loaded.append(saved["mark"]))
        return optimizer

    kinds = [Hoarder, Lagging, Viewing, Averaging, marked, NADAM, optim.Adafactor, UnfusedAdafactor]

    def config(stage, ranks, needs=None):
        config = Setup(stage, ranks, "copying").config(gradient_accumulation_steps=6 // ranks)
        return config | {"shardline": config["shardline"] | (needs or {})}

    def train(engine):
        for number in range(engine.global_samples, engine.global_samples + 12):
            if number % engine.world_size == engine.global_rank:
                engine.backward(regression(engine, 2 * number))
                engine.step()
        return [safe_get_full_fp32_param(param).cpu() for param in engine.parameters()]

    @on_ranks(3, stress=False)
    def _(rank):
        for number, make in enumerate(kinds):
            pair = Pair(config(3, 3), small, make)
            pair.train(steps=2)
            pair.optimizer.state["mine"] = [number]
            pair.optimizer.state[pair.model[0].bias]["note"] = "kept"
            pair.optimizer.epoch = 4
            pair.engine.save_checkpoint(tmp_path / str(number))
            torch.save(train(pair.engine), tmp_path / f"{number}-{rank}.pt")

    @on_ranks(2, stress=False)
    def _(rank):
        for number, make in enumerate(kinds):
            needs = {"optimizer_needs": "elements"} if make is Averaging else None
            model = small()
            engine, optimizer, *_ = shardline.initialize(
                model=model, optimizer=make(list(model.parameters())), config=config(1, 2, needs)
            )
            engine.load_checkpoint(tmp_path / str(number))
            assert (optimizer.state["mine"], optimizer.epoch) == ([number], 4)
            assert optimizer.state[model[0].bias]["note"] == "kept"
            assert make is not marked or optimizer.loaded == [5]
            torch.testing.assert_close(train(engine), torch.load(tmp_path / f"{number}-0.pt"))
        optimizer.state["mine"] = print
        with pytest.raises(ValueError, match=r"cannot save the optimizer's state, .*function"):
            engine.save_checkpoint(tmp_path / "bad")


@pytest.mark.cpu_only
def test_a_stored_checkpoint_with_state_in_pieces_resumes(monkeypatch):
    @on_ranks(2, stress=False)
    def _(rank):
        pair = Pair(Setup(3, 2, "copying").config(), lambda: mlp(13, 7, 3), NADAM)
        for pair.steps in range(2):  # As the run that saved it did.
            pair.reference_backward(regression)
            pair.reference.step()
        counts, read = [], OpenCheckpoint.read

        def counting(checkpoint, key, *arguments, **keywords):
            values = read(checkpoint, key, *arguments, **keywords)
            counts.append(values.numel() * key.endswith("/exp_avg/0.weight"))
            return values

        monkeypatch.setattr(OpenCheckpoint, "read", counting)
        pair.engine.load_checkpoint(Path(__file__).with_name("checkpoints") / "version1-nadam")
        assert 0 < sum(counts) < 13 * 7  # A rank reads only its own elements.
        assert_same_state(pair)
        pair.train(steps=1)


def test_parameters_that_are_frozen_idle_scalar_or_added(tmp_path):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.tensor(1.5))
            self.frozen = nn.Linear(13, 13).requires_grad_(False)
            self.idle, self.last = nn.Linear(9, 9), small()

        def forward(self, inputs):
            return self.gain * self.last(self.frozen(inputs))

    def without_the_last(make, params):
        return make(params[:-1])

    @on_ranks(3, stress=False)
    def _(rank):
        for make in (ADAMW, NADAM, optim.Adafactor):
            config = Setup(3, 3, "copying").config()
            pair, params = pair_of(config, functools.partial(without_the_last, make), Odd)
            pair.optimizer.add_param_group({"params": params[-1][0]})
            pair.reference.optimizer.add_param_group({"params": params[-1][1]})
            pair.train(steps=1)
            pair.engine.save_checkpoint(tmp_path)
            pair.engine.backward(regression(pair.engine, 0))
            pair.engine.step()
            pair.engine.load_checkpoint(tmp_path)
            assert_same_state(pair)

            saved = pair.optimizer.state_dict()  # Its tensors outlive the engine.
            restart(pair, config)
            pair.optimizer.load_state_dict(saved)
            pair.train(steps=1)
            assert_same_state(pair)


def test_a_setting_in_an_attribute_is_the_programs(tmp_path):
    @on_ranks(1, stress=False)
    def _(rank):
        config = Setup(1, 1, "shared").config()
        first = Pair(config, small, Hoarder)
        first.train(steps=2)
        first.engine.save_checkpoint(tmp_path)
        second = Pair(config, small, functools.partial(Hoarder, damping=3.0))
        second.engine.load_checkpoint(tmp_path)
        assert (second.optimizer.damping, second.optimizer.steps) == (3.0, 2)

        for make, restarts in itertools.product((Hoarder, ADAMW), (False, True)):
            pair = Pair(config, small, make)
            pair.optimizer.mine = 1
            pair.engine.save_checkpoint(tmp_path)
            pair.train(steps=1)
            pair.optimizer.later = pair.optimizer.state["later"] = 2
            if restarts:
                restart(pair, config)
            pair.engine.load_checkpoint(tmp_path)
            assert {"mine", "later", "last_noise"} & {*dir(pair.optimizer)} == {"mine"}
            assert not pair.optimizer.state and not getattr(pair.optimizer, "late_dice", None)

        def equipped(params):
            optimizer = Swapping(params)
            optimizer.share = fractions.Fraction(1, 3)
            return optimizer

        pair = Pair(config, small, equipped)
        pair.optimizer.model = pair.model
        pair.engine.save_checkpoint(tmp_path)
        for value in (fractions.Fraction(2, 3), itertools.cycle([1]), (n for n in range(2))):
            pair.optimizer.share = value
            for act in (pair.engine.save_checkpoint, pair.engine.load_checkpoint):
                with pytest.raises(ValueError, match=f"keeps state in a .*{type(value).__name__}"):
                    act(tmp_path)


@pytest.mark.parametrize("ranks", [1, 2])
def test_state_that_destroy_has_freed_is_missed(ranks, tmp_path):
    @on_ranks(ranks, stress=False)
    def _(rank):
        config = Setup(2, ranks, "copying").config()
        for make in (SGD, Averaging):  # One has no state, and the other's is never sharded.
            (pair := Pair(config, small, make)).train(steps=1)
            restart(pair, config)
            pair.train(steps=1)
        for make in (ADAMW, NADAM, optim.Adafactor):
            restart(pair := Pair(config, small, make), config)
            pair.train(steps=1)
            pair.engine.save_checkpoint(tmp_path)
            restart(pair, config)
            pair.engine.load_checkpoint(tmp_path)
            pair.train(steps=1)
            restart(pair, config), restart(pair, config)
            with pytest.raises(RuntimeError, match=r"destroy\(\) has freed the state"):
                pair.train(steps=1)
            pair.optimizer.state.clear(), pair.reference.optimizer.state.clear()
            pair.engine.step()
            pair.reference_step()
            pair.engine.destroy()
            with pytest.raises(RuntimeError, match=r"destroy\(\) has freed the state"):
                pair.engine.basic_optimizer.step()


def test_a_checkpoint_runs_no_code_and_replaces_none(tmp_path, monkeypatch):
    class Guarded(History):
        __class_getitem__ = classmethod(lambda *_: pytest.fail("it has run"))
        level = property(None, lambda *_: pytest.fail("it has run"))

        def method(self):
            pass

    class Mine(optim.SGD):
        pass

    def decode(kind, of=Guarded, **node):
        graph = Graph([0], [{"kind": kind, "class": name_of(of), "items": []} | node], [])
        return Decoder(graph, Classes([optimizer]), torch.device("cpu"), None).decode([0])

    optimizer = Mine(small().parameters())
    assert vars(decode("object", items=[["level", 1]])) == {"level": 1}
    for kind in ("enum", "subclass", "tuple", "dict"):
        with pytest.raises(ValueError, match="Guarded, which is no "):
            decode(kind, name="x")
    for name in ("method", "__class__"):
        with pytest.raises(ValueError, match=f"would replace '{name}'"):
            decode("object", items=[[name, 1]])
    for name in ("step", "_optimizer_step_pre_hooks"):
        with pytest.raises(ValueError, match=f"would replace '{name}'"):
            check_names(optimizer, {"items": [[name, 1]]})
    (tmp_path / "elsewhere.py").write_text("class Stranger: pass")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="Stranger, which is not one of its classes"):
        decode("object", __import__("elsewhere").Stranger)


def test_state_that_was_kept_on_the_cpu_stays_there():
    cpu, gpu, moment = torch.device("cpu"), torch.device("cuda", 0), torch.ones(3, device="cpu")
    assert belongs_on(moment, cpu) and belongs_on(moment.to("meta"), gpu)
    assert not belongs_on(moment, gpu)
    assert not any(belongs_on(tensor, cpu) for tensor in (moment[0], torch.get_rng_state()))
