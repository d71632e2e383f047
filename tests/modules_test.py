"""Modules that hold their weights in ways of their own train, resume and export."""

import functools
import io
import warnings

import pytest
import torch
from parity import ADAMW, randn, regression
from ranks import Setup, on_ranks
from resuming import BF16, assert_same, train
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import shardline


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).t()

    def right_inverse(self, weight):
        return weight.triu()


class Viewing(nn.Linear):
    """It makes views of its weight once."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.transposed = self.weight.t()
        self.rows = [self.weight[1], self.weight.detach()[2]]

    def forward(self, inputs):
        return inputs @ self.transposed + self.bias + self.rows[0] * self.rows[1]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(13, 13)

    def forward(self, inputs):
        return self.layer(inputs)[0]


@functools.cache
def archive():
    file = io.BytesIO()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(5)
        torch.jit.save(torch.jit.script(nn.Linear(13, 13)), file)
    return file.getvalue()


def traced(module):
    return torch.jit.trace(module, torch.ones(4, 13))


def normed_recurrent(_):
    module = Recurrent()
    nn.utils.weight_norm(module.layer, "weight_hh_l0")
    return module


KINDS = {
    "recurrent_weight_norm": normed_recurrent,
    "scripted": torch.jit.script,
    "traced": traced,
    "reloaded": lambda _: torch.jit.load(io.BytesIO(archive())),
    "scripted_recurrent": lambda _: torch.jit.script(Recurrent()),
    "old_weight_norm": nn.utils.weight_norm,
    "weight_norm": parametrizations.weight_norm,
    "old_spectral_norm": nn.utils.spectral_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "orthogonal": lambda layer: parametrizations.orthogonal(layer, orthogonal_map="matrix_exp"),
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
    "symmetric": lambda layer: parametrize.register_parametrization(layer, "weight", Symmetric()),
    "viewing": lambda _: Viewing(13, 13),
}


class Residual(nn.ModuleDict):
    def forward(self, inputs):
        for layer in self.values():
            inputs = inputs + layer(inputs).tanh() / 3
        return inputs[:, :3]


def every_kind():
    return Residual({name: wrap(nn.Linear(13, 13)) for name, wrap in KINDS.items()})


def small():
    return nn.Sequential(nn.Linear(13, 37), nn.Tanh(), nn.Linear(37, 3))


def scripted_layer():
    return nn.Sequential(torch.jit.script(nn.Linear(13, 37)), nn.Linear(37, 3))


MODELS = [every_kind, scripted_layer, lambda: torch.jit.script(small()), lambda: traced(small())]


def goes_on(engine, plain, optimizer, steps):
    """All ranks have one batch, since a spectral norm advances in each forward pass."""
    for step in steps:
        engine.backward(regression(engine, step))
        engine.step()
        regression(plain, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    state = {name: value.clone() for name, value in engine.module.state_dict().items()}
    torch.testing.assert_close(state, dict(plain.state_dict()), atol=2e-5, rtol=0)
    return state


def built(make_model, config, seed, in_init):
    archive()  # TorchScript cannot save the weights of zero.Init.
    torch.manual_seed(seed)
    with shardline.zero.Init(config_dict_or_path=config, enabled=in_init):
        model = make_model()
    return shardline.initialize(model=model, optimizer=ADAMW, config=config)[0]


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("setup", "in_init"),
    [(Setup(3, 3, "copying"), False), (Setup(3, 2, "gloo"), True), (Setup(1, 2, "shared"), False)],
    ids=str,
)
def test_they_train_resume_and_export(setup, in_init, tmp_path):
    @on_ranks(setup.ranks, stress=False)
    def _(rank):
        warnings.simplefilter("ignore")  # Several are deprecated.
        for make_model in MODELS if setup.stage == 3 else MODELS[:1]:
            torch.manual_seed(0)
            plain = make_model()
            optimizer = ADAMW(plain.parameters())
            engine = built(make_model, setup.config(), 0, in_init)
            goes_on(engine, plain, optimizer, range(3))
            engine.save_checkpoint(tmp_path)
            engine = built(make_model, setup.config(), 1, in_init)
            engine.load_checkpoint(tmp_path)
            state = goes_on(engine, plain, optimizer, range(3, 5))
            engine.save_16bit_model(tmp_path)
            exported = torch.load(tmp_path / "pytorch_model.bin")
            assert_same(dict(exported), state)
            assert exported._metadata == plain.state_dict()._metadata


@pytest.mark.cpu_only
@pytest.mark.parametrize("in_init", [False, True])
def test_they_train_in_bf16(in_init):
    def make_model():
        model = every_kind()
        del model["orthogonal"]  # torch cannot do its matrix functions in bf16.
        model["norm"] = torch.jit.script(nn.BatchNorm1d(13))
        return model

    @on_ranks(2, stress=False)
    def _(rank):
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        expected = regression(make_model(), 0)
        engine = built(make_model, Setup(3, 2, "copying").config(**BF16), 0, in_init)
        loss = regression(engine, 0)
        torch.testing.assert_close(loss, expected, atol=0, rtol=0.03)
        before = [shardline.utils.safe_get_full_fp32_param(p) for p in engine.parameters()]
        engine.backward(loss)
        engine.step()
        for (name, param), old in zip(engine.named_parameters(), before, strict=True):
            assert not torch.equal(shardline.utils.safe_get_full_fp32_param(param), old), name


class Packed(nn.Parameter):
    pass


class Quantized(nn.Module):
    def __init__(self):
        super().__init__()
        codes = torch.randint(256, (13, 52), dtype=torch.uint8)
        self.integers = nn.Parameter(codes.clone(), requires_grad=False)
        self.packed = Packed(codes.view(torch.float32), requires_grad=False)
        self.fp8 = nn.Parameter(torch.randn(13, 13).to(torch.float8_e4m3fn), requires_grad=False)
        self.fp8_scale = nn.Parameter(torch.rand(13), requires_grad=False)
        self.head = nn.Linear(13, 3)
        self.head.bias = Packed(torch.ones(3), requires_grad=False)  # Only by its class.

    def forward(self, seed):
        codes = (self.packed.view(torch.uint8)[:, :13].float() + self.integers[:, :13]) / 512
        hidden = randn(seed, 4, 13) @ (codes + self.fp8.float() * self.fp8_scale)
        return self.head(hidden.to(self.head.weight.dtype)).float().square().mean()


@pytest.mark.cpu_only
def test_quantized_weights_are_never_cast(tmp_path):
    from shardline.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    def frozen(state):
        names = ("integers", "packed", "fp8", "fp8_scale")
        return {name: state[name].detach().clone().view(torch.uint8) for name in names}

    @on_ranks(2, stress=False)
    def _(rank):
        torch.manual_seed(0)
        expected = frozen(Quantized().state_dict())
        for in_init in (False, True):
            config = Setup(3, 2, "copying").config(**BF16)
            engine = train(built(Quantized, config, 0, in_init), 1)
            assert isinstance(engine.module.packed, Packed)
            assert engine.module.head.bias.dtype == torch.bfloat16
            engine.save_checkpoint(tmp_path)
            engine = built(Quantized, config, 1, in_init)
            engine.load_checkpoint(tmp_path)
            assert_same(frozen(engine.module.state_dict()), expected)
        assert_same(frozen(get_fp32_state_dict_from_zero_checkpoint(tmp_path)), expected)
