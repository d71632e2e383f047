"""`optimizer.state`, `state_dict` and an optimizer's own methods are true."""

import collections
import copy
import functools

import pytest
import torch
from optimizer_kinds import (
    MOMENTUM,
    NADAM,
    Averaging,
    Swapping,
    UnfusedAdafactor,
    Unsteady,
    assert_same_state,
    pair_of,
    small,
    through_a_file,
)
from parity import ADAMW, Pair, randn, regression
from ranks import Setup, on_ranks
from torch import optim

import shardline
from shardline.utils import (
    safe_get_full_optimizer_state,
    safe_set_full_optimizer_state,
)

# One for each place where state rests, with the key of a tensor in it.
KINDS = [
    (ADAMW, "exp_avg"),
    (MOMENTUM, "momentum_buffer"),
    (NADAM, "exp_avg"),
    (optim.Adafactor, "row_var"),
    (UnfusedAdafactor, "row_var"),
    (Averaging, "fast"),
]
BF16 = {"bf16": {"enabled": True}}


@pytest.mark.parametrize(
    "setup",
    [Setup(3, 3, "copying"), Setup(3, 2, "shared", ("nvme", "nvme")), Setup(0, 2, "gloo")],
    ids=str,
)
def test_state_is_read_and_changed_as_in_pytorch(setup):
    def edit(pair, change):
        change(pair.optimizer, list(pair.model.parameters()))
        change(pair.reference.optimizer, pair.reference.masters)
        pair.train(steps=1)
        assert_same_state(pair)

    def run(make, key):
        pair, params = pair_of(setup.config(), make, small)
        assert pair.optimizer.state is pair.engine.basic_optimizer.state
        assert not pair.optimizer.state
        held = pair.optimizer.state[params[0][0]], pair.reference.optimizer.state[params[0][1]]
        pair.train(steps=1)
        assert list(map(id, pair.optimizer.state)) == [id(param) for param, _ in params]
        tensors = [entry[key] for entry in held]
        steps = [entry.get("step", 0) for entry in held]
        del held
        pair.train(steps=1)
        torch.testing.assert_close(tensors[0].clone(), tensors[1])
        assert steps[0] == steps[1]

        def assign(optimizer, params):
            entry = optimizer.state[params[0]]
            entry[key] = randn(5, *entry[key].shape).abs() / 100
            entry["note"] = 7
            optimizer.state[params[2]][key] = optimizer.state[params[2]][key] / 2
            if "step" in entry:
                entry["step"] = torch.tensor(9.0, device="cpu")
                optimizer.state[params[1]]["step"].zero_()

        edit(pair, lambda optimizer, params: optimizer.state[params[0]][key].mul_(0.5))
        edit(pair, assign)
        torch.testing.assert_close(tensors[0].clone(), tensors[1])  # It has its last values.
        edit(pair, lambda optimizer, params: optimizer.state.pop(params[1]))
        edit(pair, lambda optimizer, params: optimizer.state.clear())
        edit(pair, lambda optimizer, _: setattr(optimizer, "state", collections.defaultdict(dict)))
        edit(pair, lambda o, _: o.__setstate__({"state": collections.defaultdict(dict)}))

        ours, plain = pair.optimizer, pair.reference.optimizer
        saved = through_a_file(ours.state_dict()), copy.deepcopy(plain.state_dict())
        pair.train(steps=1)
        plain.load_state_dict(saved[0]), ours.load_state_dict(saved[1])
        assert ours.param_groups is pair.engine.basic_optimizer.param_groups
        pair.train(steps=1)
        assert_same_state(pair)

        value = safe_get_full_optimizer_state(params[0][0], key)
        safe_set_full_optimizer_state(params[0][0], 2 * value, key)
        assert torch.equal(ours.state[params[0][0]][key].clone(), 2 * value)

    @on_ranks(setup.ranks, stress=False)
    def _(rank):
        for make, key in KINDS if setup.path == "copying" else KINDS[:1]:
            run(make, key)


def test_a_step_that_does_not_look_pays_nothing(monkeypatch):
    @on_ranks(2, stress=False)
    def _(rank):
        pair, calls = Pair(Setup(2, 2, "copying").config(), small, ADAMW), []
        pair.train(steps=1)
        assert pair.optimizer.state[pair.model[0].weight]["step"] == 1
        pair.train(steps=1)
        for name in ("read_steps", "read_state", "write_state", "write_steps"):
            monkeypatch.setattr(shardline._native.Engine, name, lambda *_: calls.append(1))
        pair.engine.backward(regression(pair.engine, 0))
        pair.engine.step()
        assert not calls


def test_the_helpers_look_at_one_parameters_state_alone(monkeypatch):
    @on_ranks(2, stress=False)
    def _(rank):
        pair, seen = Pair(Setup(2, 2, "copying").config(), small, ADAMW), set()
        pair.train(steps=1)
        held, weight = pair.optimizer.state_dict()["state"], pair.model[0].weight
        held[0]["exp_avg"] = torch.ones(11, 13)
        real = shardline._native.Engine.read_steps
        monkeypatch.setattr(
            shardline._native.Engine, "read_steps", lambda e, i: seen.add(i) or real(e, i)
        )
        assert safe_get_full_optimizer_state(weight, "exp_avg").eq(1).all()
        safe_set_full_optimizer_state(weight, torch.tensor(7), "step")
        assert held[0]["step"] == 7 and seen == {0}


def test_bad_state_is_refused_and_nothing_is_lost(tmp_path):
    @on_ranks(2, stress=False)
    def _(rank):
        for make in (ADAMW, NADAM):
            pair = Pair(Setup(1, 2, "copying").config(), small, make)
            pair.train(steps=1)
            saved = through_a_file(pair.optimizer.state_dict())
            saved["state"][2]["exp_avg"] = torch.zeros(5)
            with pytest.raises(ValueError, match=r"exp_avg of '2.weight' must .* \[3, 11\]"):
                pair.optimizer.load_state_dict(saved)
            assert_same_state(pair)
            pair.optimizer.state[pair.model[0].weight]["exp_avg"] = torch.full((11, 13), 1.0 * rank)
            with pytest.raises(RuntimeError, match=r"of '0\.weight' was written differently"):
                pair.train(steps=1)

        pair = Pair(Setup(1, 2, "copying").config(), small, ADAMW)
        pair.train(steps=1)
        del pair.optimizer.state[pair.model[0].bias]["exp_avg_sq"]
        with pytest.raises(ValueError, match=r"'0.bias' lacks 'exp_avg_sq'"):
            pair.train(steps=1)

        def step():
            pair.engine.backward(regression(pair.engine, pair.seed(rank)))
            pair.engine.step()

        pair = Pair(Setup(2, 2, "copying").config(), small, Unsteady)
        pair.optimizer.verbose = rank == 0  # It has no effect on the result.
        pair.engine.save_checkpoint(tmp_path)
        del pair.optimizer.verbose
        step(), step()
        speed = pair.optimizer.state[pair.model[0].weight]["momentum_buffer"]
        for tensor in (speed.mul_(2), pair.model[0].weight.detach()):
            torch.distributed.broadcast(first := tensor.clone(), 0)
            assert torch.equal(tensor, first)
        step()
        before = speed.clone()
        speed.data.add_(rank)
        for act in (functools.partial(pair.engine.save_checkpoint, tmp_path), step):
            with pytest.raises(RuntimeError, match=r"buffer of '0.weight' was written differently"):
                act()
        speed.copy_(before)
        pair.engine.step()
        pair.optimizer.gain = 1.0 + rank
        with pytest.raises(RuntimeError, match=r"different results on the ranks"):
            step()


def test_an_optimizer_that_has_stepped_is_taken_over():
    def stepped(make, params):
        optimizer = make(params)
        for param in params:
            param.grad = randn(1, *param.shape)
        optimizer.step()
        optimizer.zero_grad()
        return optimizer

    @on_ranks(3, stress=False)
    def _(rank):
        for make, _ in KINDS:
            pair = Pair(Setup(3, 3, "copying").config(), small, functools.partial(stepped, make))
            pair.reference.write(lambda index, master: None)
            assert_same_state(pair)
            pair.train(steps=1)


@pytest.mark.parametrize("needs", ["model", "elements", "tensors"])
def test_an_optimizers_methods_work_on_the_masters(needs):
    @on_ranks(3, stress=False)
    def _(rank):
        config = Setup(3, 3, "copying").config(**BF16)
        config["shardline"] |= {"optimizer_needs": needs} if needs != "model" else {}
        pair = Pair(config, small, Averaging)
        pair.train(steps=2)
        if rank == 0:  # It uses no values, so it needs no other rank.
            assert pair.optimizer.rate() == (0.2, (11, 13))
        for mode in ("eval", "train"):
            getattr(pair.optimizer, mode)(), getattr(pair.reference.optimizer, mode)()
            pair.reference.write(lambda index, master: None)
            pair.check()
        pair.train(steps=1)

        pair = Pair(config, small, Swapping)
        pair.engine.backward(regression(pair.engine, 0))
        pair.optimizer.zero_grad()
        pair.train(steps=1)
        for _ in range(2):
            pair.optimizer.swap(), pair.reference.optimizer.swap()
            pair.reference.write(lambda index, master: None)
            pair.check()
        pair.train(steps=1)
        assert_same_state(pair)


def test_loading_keeps_fp32_state_for_bf16_weights():
    @on_ranks(2, stress=False)
    def _(rank):
        for make, key in KINDS:
            pair = Pair(Setup(2, 2, "copying").config(**BF16), small, make)
            pair.train(steps=1)
            saved = copy.deepcopy(pair.reference.optimizer.state_dict())
            pair.optimizer.load_state_dict(copy.deepcopy(saved))
            loaded = pair.optimizer.state[pair.model[0].weight][key]
            assert torch.equal(loaded.clone(), saved["state"][0][key])
