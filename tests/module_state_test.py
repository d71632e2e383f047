"""Saving, loading and exporting follow a module's own `state_dict` and `load_state_dict`."""

from pathlib import Path

import kept_run
import pytest
import torch
from parity import randn
from ranks import Setup, on_ranks
from resuming import BF16, assert_same, start, train
from safetensors.torch import load_file, save_file
from torch import nn

import shardline
from shardline._cli.main import main
from shardline.utils import safe_get_full_optimizer_state
from shardline.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

pytestmark = pytest.mark.cpu_only


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(13, 13)


class Transposed(Layer):
    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "weight"] = state[prefix + "weight"].t().contiguous().mul_(2)

    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "weight"] = state[prefix + "weight"].t() / 2
        super()._load_from_state_dict(state, prefix, *rest)


class Fused(Layer):
    """One entry has both parameters, and it loads them by hand."""

    def _save_to_state_dict(self, state, prefix, keep_vars):
        state[prefix + "both"] = torch.cat([self.weight, self.bias[None]]).detach()

    def _load_from_state_dict(self, state, prefix, *rest):
        weight, bias = state[prefix + "both"].split(13)
        self.weight.data = weight
        self.bias.data.copy_(torch.tensor(bias[0].tolist()))


class Merged(Layer):
    """It changes its weight just for the `state_dict`, as LoRA layers do."""

    def state_dict(self, *, destination, prefix, keep_vars):
        self.weight.data.neg_()
        super().state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        destination[prefix + "weight"] = destination[prefix + "weight"].clone()
        self.weight.data.neg_()

    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "weight"].neg_()
        super()._load_from_state_dict(state, prefix, *rest)


class Swapping(Layer):
    """It shows other weights, as a layer with an average does."""

    def _save_to_state_dict(self, state, prefix, keep_vars):
        own, self.weight.data = self.weight.data, self.weight.data * 2
        super()._save_to_state_dict(state, prefix, keep_vars)
        self.weight.data = own

    def _load_from_state_dict(self, state, prefix, *rest):
        with shardline.zero.GatheredParameters(self.parameters(), modifier_rank=0):
            if torch.distributed.get_rank() == 0:
                state[prefix + "weight"] /= 2
                super()._load_from_state_dict(state, prefix, *rest)


class Remembering(Layer):
    """Extra state, a buffer that grows, one that is not saved, and what follows from a load."""

    def __init__(self):
        super().__init__()
        self.calls, self.seen = 0, None
        self.register_buffer("history", torch.zeros(0))
        self.register_buffer("scratch", torch.randn(3), persistent=False)
        self.register_load_state_dict_pre_hook(Remembering.resize)
        self.register_load_state_dict_post_hook(Remembering.note)

    def forward(self, inputs):
        self.calls += 1
        self.history = torch.cat([self.history, torch.ones(1)])
        return super().forward(inputs) * (1 + self.calls / 10)

    def get_extra_state(self):
        return {"calls": self.calls, "rows": self.weight.detach()[:2] * 1, "eye": torch.eye(2)}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def resize(self, state, prefix, *_):
        self.history.resize_(state[prefix + "history"].shape)
        self.stored = state[prefix + "weight"]

    def note(self, keys):
        self.seen = self.weight.detach().clone(), list(keys.missing_keys)


def renamed(layer):
    def out(module, state, prefix, metadata):
        state[prefix + "kernel"] = state.pop(prefix + "weight")

    def back(module, state, prefix, *_):
        state[prefix + "weight"] = state.pop(prefix + "kernel")

    layer.register_state_dict_post_hook(out)
    layer.register_load_state_dict_pre_hook(back)
    return layer


class Chain(nn.ModuleDict):
    def forward(self, seed):
        hidden = randn(seed, 4, 13).to(next(self.parameters()).dtype)
        for layer in self.values():
            hidden = hidden + layer(hidden).tanh() / 3
        return hidden.float().square().mean()


class Custom(Chain):
    """Its overrides take none of torch's arguments."""

    def __init__(self):
        kinds = (Layer, Transposed, Fused, Merged, Remembering, Swapping)
        layers = {kind.__name__: kind() for kind in kinds}
        super().__init__(layers | {"renamed": renamed(Layer()), "base": Layer()})
        self["base"].requires_grad_(False)
        with torch.no_grad():
            self["base"].weight.copy_(torch.eye(13))
            self["base"].bias.zero_()
        self.format = None

    def state_dict(self):
        state = super().state_dict()
        del state["base.weight"], state["base.bias"]
        state["format"] = "v2"
        return state

    def load_state_dict(self, state):
        self.format = state.pop("format")
        return super().load_state_dict(state, strict=False)


def snapshot(engine):
    """The parameters and their optimizer's state, whatever the `state_dict` makes of them."""
    state = {}
    for name, param in engine.module.named_parameters():
        state[name] = shardline.utils.safe_get_full_fp32_param(param)
        state[f"moment/{name}"] = safe_get_full_optimizer_state(param, "exp_avg")
    return state


def plain_copy(engine, make_model):
    plain = make_model()
    for ours, theirs in zip(plain.parameters(), engine.module.parameters(), strict=True):
        ours.data = theirs.detach().clone()
    return plain


@pytest.mark.parametrize(
    ("setup", "precision"), [(Setup(3, 3, "copying"), BF16), (Setup(1, 2, "shared"), {})], ids=str
)
def test_a_round_trip_and_every_export(setup, precision, tmp_path):
    @on_ranks(setup.ranks, stress=False)
    def _(rank):
        config = setup.config(**precision)
        engine = train(start(config, make_model=Custom), 2)
        engine.save_checkpoint(tmp_path / "run")
        engine.save_16bit_model(tmp_path / "live")
        with pytest.raises(ValueError, match=r"Remembering\._extra_state.*pytorch_model\.bin"):
            engine.save_16bit_model(tmp_path / "live", "model.safetensors")
        plain = plain_copy(engine, Custom)
        plain["Remembering"].calls, plain["Remembering"].history = 2, torch.ones(2)
        expected = plain.state_dict()
        unbroken = snapshot(train(engine, 2))

        engine = start(config, seed=1, make_model=Custom)
        layer = engine.module["Remembering"]
        scratch = layer.scratch.clone()
        engine.load_checkpoint(tmp_path / "run")
        assert (engine.module.format, layer.calls, layer.seen[1]) == ("v2", 2, [])
        assert type(layer.stored) is torch.Tensor
        assert_same([layer.stored, layer.seen[0]], [expected["Remembering.weight"]] * 2)
        assert_same([layer.scratch, layer.history], [scratch, torch.ones(2)])
        assert_same(snapshot(train(engine, 2)), unbroken)

        if rank == 0:
            assert main(["checkpoint", "export", f"{tmp_path}/run", f"{tmp_path}/tool"]) == 0
            states = [
                torch.load(tmp_path / name / "pytorch_model.bin") for name in ("live", "tool")
            ]
            states += [get_fp32_state_dict_from_zero_checkpoint(tmp_path / "run")] * (not precision)
            for state in states:
                assert (list(state), state._metadata) == (list(expected), expected._metadata)
                assert state.pop("format") == "v2"
                assert_same(dict(state), {k: v for k, v in expected.items() if k != "format"})


class Newer(nn.Module):
    """Its second version has another name for a layer, and keeps the other's bias doubled."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.new, self.other, self.head = Layer(), Layer(), Layer()

    def forward(self, seed):
        return self.head(self.other(self.new(randn(seed, 4, 13)))).square().mean()

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata["version"] < 2:
            for name in ("weight", "bias"):
                state[f"new.{name}"] = state.pop(f"old.{name}")
            state["other.bias"] = state["other.bias"] * 2
        state["head.weight"] = self.head.weight.detach().clone()  # It never takes this one.
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def older(name="old"):
    return Chain({name: Layer(), "other": Layer(), "head": Layer()})


def test_an_older_version_is_converted_by_the_module(tmp_path):
    @on_ranks(3, stress=False)
    def _(rank):
        config = Setup(3, 3, "shared").config()
        old = train(start(config, make_model=older), 2)
        old.save_checkpoint(tmp_path)
        engine = start(config, seed=1, make_model=Newer)
        expected = {name.replace("old.", "new."): value for name, value in snapshot(old).items()}
        expected["other.bias"] *= 2
        expected["head.weight"] = snapshot(engine)["head.weight"]
        engine.load_checkpoint(tmp_path)
        assert_same(snapshot(engine), expected)

        engine.save_checkpoint(tmp_path, "new")
        engine.load_checkpoint(tmp_path)
        assert_same(snapshot(engine), expected)
        train(start(config, make_model=lambda: older("new")), 1).save_checkpoint(tmp_path, "odd")
        with pytest.raises(RuntimeError, match=r"(?s)old\.weight.*loaded only in part"):
            engine.load_checkpoint(tmp_path)


def test_a_checkpoint_that_lists_no_entries_has_the_bare_parameters():
    def out(module, state, prefix, metadata):
        state["last.weight"] = state["last.weight"].t() * 2

    def back(module, state, *_):
        state["last.weight"] = state["last.weight"].t() / 2

    @on_ranks(1, stress=False)
    def _(rank):
        kept = Path(__file__).with_name("checkpoints") / "version1-3-fp16"
        engine = kept_run.start(shardline, 3, "fp16", 1, scale_power=3)
        engine.module.register_state_dict_post_hook(out)
        engine.module.register_load_state_dict_pre_hook(back)
        engine.load_checkpoint(kept)
        assert_same(kept_run.state_of(shardline, engine), load_file(kept / "saved.safetensors"))


def test_a_module_that_only_saves_in_its_own_way(tmp_path):
    def out(module, state, prefix, metadata):
        state["renamed"] = state.pop("old.weight")
        state["other.weight"] = state["other.weight"].flatten()
        state["norms"] = state["head.weight"].norm(dim=0)
        del state["head.weight"]

    def make_model(loses=False):
        model = older()
        model.register_state_dict_post_hook(out)
        if loses:
            model.register_buffer("count", torch.zeros(1))
            model.register_state_dict_post_hook(lambda _, s, *__: s.update(n=s.pop("count")))
        return model

    @on_ranks(2, stress=False)
    def _(rank):
        config = Setup(3, 2, "copying").config()
        saved = train(start(config, make_model=make_model), 2)
        saved.save_checkpoint(tmp_path)
        saved.save_16bit_model(tmp_path, "model.safetensors")
        expected = plain_copy(saved, make_model).state_dict()
        assert_same(load_file(tmp_path / "model.safetensors"), dict(expected))
        engine = start(config, seed=1, make_model=make_model)
        engine.load_checkpoint(tmp_path)
        assert_same(snapshot(engine), snapshot(saved))

        engine = start(config, make_model=make_model, loses=True)
        engine.save_checkpoint(tmp_path)
        with pytest.raises(ValueError, match=r"count \[1\] is only in the model"):
            engine.load_checkpoint(tmp_path)


def test_load_safetensors_lets_the_modules_load(tmp_path):
    def make_model():
        layers = {"a": Transposed(), "b": Fused(), "c": renamed(Layer()), "d": Layer()}
        return Chain(layers)

    plain = make_model()
    save_file(dict(plain.state_dict()), tmp_path / "model.safetensors")

    @on_ranks(2, stress=False)
    def _(rank):
        with shardline.zero.Init():
            built = make_model()
        started = start(Setup(3, 2, "copying").config(), seed=1, make_model=make_model).module
        for model in (built, started):
            assert shardline.zero.load_safetensors(model, tmp_path) == ([], [])
            assert_same([p.detach().clone() for p in model.parameters()], [*plain.parameters()])
        with pytest.raises(ValueError, match=r"missing: 'e\.weight'"):
            shardline.zero.load_safetensors(built.update({"e": Layer()}) or built, tmp_path)


class Wide(nn.ModuleList):
    """It transforms all its weights at once, in both directions."""

    def __init__(self):
        super().__init__(nn.Linear(1024, 512, bias=False) for _ in range(32))

    def state_dict(self):
        return {
            name: value.t().contiguous().mul_(2) for name, value in super().state_dict().items()
        }

    def load_state_dict(self, state, strict=True):
        return super().load_state_dict({name: value.t() / 2 for name, value in state.items()})


def test_transformed_weights_are_whole_one_at_a_time(tmp_path):
    def growth_mib(call):
        def peak_kib():
            with open("/proc/self/status") as status:
                return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
        before = peak_kib()
        call(tmp_path)
        return (peak_kib() - before) / 1024

    @on_ranks(2, stress=False)
    def _(rank):
        config = Setup(3, 2, "copying").config()
        engine = shardline.initialize(model=Wide(), config=config)[0]
        first = engine.module[0].weight.detach().clone()
        assert growth_mib(engine.save_16bit_model) < 40  # The model has 64.
        engine.save_checkpoint(tmp_path)
        engine.module[0].weight.detach().zero_()
        assert growth_mib(engine.load_checkpoint) < 56  # With 32 for staging.
        assert_same(engine.module[0].weight.detach().clone(), first)
