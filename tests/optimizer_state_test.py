"""`optimizer.state`, `state_dict`, and an optimizer's own methods, hooks and wrappers are true."""

import collections
import copy
import fractions
import functools
import io
import itertools
import random
from pathlib import Path

import pytest
import torch
from optimizer_kinds import (
    Averaging,
    CouldDivide,
    Curvature,
    Dividing,
    Flattening,
    History,
    Hoarder,
    Lagging,
    Noisy,
    Sharpness,
    Stepless,
    Swapping,
    Unsteady,
    Viewing,
    pair_of,
)
from parity import ADAMW, SGD, Pair, mlp, randn, regression
from ranks import Setup, on_ranks
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook

import shardline
from shardline._optim.classes import Classes, name_of
from shardline._optim.object_graph import Decoder, Graph, belongs_on, check_names
from shardline.utils import (
    safe_get_full_fp32_param,
    safe_get_full_optimizer_state,
    safe_set_full_optimizer_state,
)

MOMENTUM = functools.partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.3)
NADAM = functools.partial(optim.NAdam, eps=1e-3)
# One for each place where state rests, with the key of a tensor in it.
KINDS = [
    (ADAMW, "exp_avg"),
    (MOMENTUM, "momentum_buffer"),
    (NADAM, "exp_avg"),
    (optim.Adafactor, "row_var"),
    (Averaging, "fast"),
]
BF16 = {"bf16": {"enabled": True}}


def small():
    return mlp(13, 11, 3)


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def restart(pair, config):
    pair.engine.destroy()
    pair.engine, pair.optimizer, *_ = shardline.initialize(
        model=pair.model, optimizer=pair.engine.basic_optimizer, config=config
    )


def assert_same_state(pair):
    ours, plain = pair.optimizer.state_dict(), pair.reference.optimizer.state_dict()
    torch.testing.assert_close(
        through_a_file(ours)["state"], plain["state"], atol=1e-6, rtol=1e-4, check_device=False
    )
    assert ours["param_groups"] == plain["param_groups"]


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


def test_all_state_is_saved(tmp_path):
    def marked(params):
        optimizer = ADAMW(params)
        optimizer.loaded = []
        optimizer.register_state_dict_post_hook(lambda _, saved: saved | {"mark": 5})
        optimizer.register_load_state_dict_pre_hook(lambda o, saved: o.loaded.append(saved["mark"]))
        return optimizer

    kinds = [Hoarder, Lagging, Viewing, Averaging, marked, NADAM, optim.Adafactor]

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
def test_a_stored_checkpoint_with_state_in_pieces_resumes():
    @on_ranks(2, stress=False)
    def _(rank):
        pair = Pair(Setup(3, 2, "copying").config(), lambda: mlp(13, 7, 3), NADAM)
        for pair.steps in range(2):  # As the run that saved it did.
            pair.reference_backward(regression)
            pair.reference.step()
        pair.engine.load_checkpoint(Path(__file__).with_name("checkpoints") / "version1-nadam")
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


@pytest.mark.parametrize("make", [ADAMW, NADAM, Averaging], ids=["fused", "elements", "model"])
def test_hooks_and_wrappers_see_the_real_parameters(make):
    def customise(optimizer, params, log):
        def enlarge(*_):
            params[0].grad.mul_(3)

        def wrapper(*args, **kwargs):
            if len(log) != 1:  # It leaves out the second step.
                inner(*args, **kwargs)
            log.append(params[0].detach().clone())
            params[1].data.clamp_(-0.1, 0.1)

        inner, optimizer.step = optimizer.step, wrapper
        optimizer.register_step_pre_hook(enlarge)

    @on_ranks(2, stress=False)
    def _(rank):
        for returned in (False, True):
            config = Setup(3, 2, "copying").config(gradient_clipping=0.1)
            pair, logs, seen = Pair(config, small, make), ([], []), []
            ours = pair.optimizer if returned else pair.engine.basic_optimizer
            optim.lr_scheduler.StepLR(ours, 1)
            customise(ours, list(pair.model.parameters()), logs[0])
            customise(pair.reference.optimizer, pair.reference.masters, logs[1])
            pair.reference.optimizer.param_groups[0]["initial_lr"] = ours.param_groups[0]["lr"]
            with register_optimizer_step_post_hook(lambda o, *_, seen=seen: seen.append(o)):
                for _ in range(3):
                    pair.reference_backward(regression)
                    pair.engine.backward(regression(pair.engine, pair.seed(rank)))
                    pair.engine.step()
                    norm = pair.reference.step()
                    assert pair.engine.get_global_grad_norm() == pytest.approx(norm)
                    pair.check()
            torch.testing.assert_close(*logs)
            assert seen == [pair.engine.basic_optimizer, pair.reference.optimizer] * 2
            assert_same_state(pair)


def test_a_step_that_is_patched_on_the_class_runs():
    class Patched(optim.SGD):
        pass

    def patch():
        @functools.wraps(inner := Patched.step)
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.grad.mul_(0.5)
            inner(self)

        Patched.step = step

    @on_ranks(2, stress=False)
    def _(rank):
        for _ in range(2):  # The second time, it is patched before initialize too.
            pair = Pair(Setup(2, 2, "copying").config(), small, functools.partial(Patched, lr=0.1))
            patch()
            pair.reference_backward(regression)
            pair.engine.backward(regression(pair.engine, pair.seed(rank)))
            pair.engine.step()
            pair.reference.step()
            pair.check()


def test_all_ranks_step_with_rank_0s_random_numbers():
    @on_ranks(3, stress=False)
    def _(rank):
        pair = Pair(Setup(1, 3, "copying").config(), small, Noisy)
        pair.engine.backward(regression(pair.engine, 0))
        torch.manual_seed(rank), random.seed(rank)
        before = random.getstate()
        pair.engine.step()
        assert (random.getstate() == before) == (rank > 0)
        torch.manual_seed(0), random.seed(0)
        pair.reference.optimizer.step()
        pair.check()


def test_a_step_may_leave_zeros_as_gradients():
    class Zeroing(optim.SGD):
        def step(self):
            super().step()
            self.zero_grad(set_to_none=False)

    @on_ranks(2, stress=False)
    def _(rank):
        make = functools.partial(Zeroing, lr=0.1, weight_decay=1)
        pair = Pair(Setup(2, 2, "copying").config(), small, make)
        pair.train(steps=1)
        pair.engine.backward(pair.model[2].bias.sum())
        pair.engine.step()
        torch.testing.assert_close(pair.model[0].weight, 0.9 * pair.reference.masters[0])


def test_an_infinite_weight_stays():
    def masked():
        model = nn.Linear(13, 70)
        model.bias.data[[0, 69]] = -torch.inf
        return model

    def loss_of(model, seed):
        return -model(randn(seed, 4, 13)).log_softmax(1)[:, 1].mean()

    @on_ranks(2, stress=False)
    def _(rank):
        adam = functools.partial(optim.Adam, eps=1e-3)
        for make in (SGD, MOMENTUM, adam, ADAMW, NADAM):
            pair = Pair(Setup(3, 2, "copying").config(), masked, make)
            pair.train(loss_of, steps=2)
            assert pair.model.bias[69] == -torch.inf


def test_what_cannot_work_is_refused_at_the_start():
    @on_ranks(1, stress=False)
    def _(rank):
        for kind, reason in (
            (Sharpness, "Sharpness needs a closure"),
            (Curvature, "further gradients in its step, with torch.autograd.grad"),
            (Dividing, "divides its work among the ranks"),
            (Stepless, "Stepless has no `step`"),
            (Flattening, "keeps a view of the memory of '0.weight'"),
        ):
            with pytest.raises(ValueError, match=reason):
                Pair(Setup(1, 1, "shared").config(), small, kind)
        Pair(Setup(1, 1, "shared").config(), small, CouldDivide).train(steps=1)
