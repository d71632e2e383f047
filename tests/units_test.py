"""A unit's weights have memory while its layer runs, and are gathered no more than needed."""

import copy
import functools
import json
from unittest import mock

import gpus
import pytest
import raw_kernels
import torch
from parity import Pair, randn
from ranks import Setup, on_ranks, setups
from raw_kernels import RawLinear, RawProduct, read_by_address, read_in_cpp
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardline
from shardline._options import Leaves
from shardline._params.casts import CastHandle
from shardline._params.units import ROOT, find_units
from shardline.zero import GatheredParameters

SHARDED = setups(stages=[3], ranks=[2, 3])
COPYING = setups(stages=[3], ranks=[2], paths=["copying"], tiers=False)
WIDTH = 13


@pytest.fixture(scope="module")
def read():
    """The strictest kernel that can run here."""
    if gpus.CUDA:
        return read_by_address
    raw_kernels.extension()
    return read_in_cpp


class Block(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.up, self.down = make(WIDTH, 17), make(17, WIDTH)

    def forward(self, x):
        return x + self.down(torch.relu_(self.up(x)))


class Net(nn.Module):
    def __init__(self, make=nn.Linear, recompute=None, layers=4):
        super().__init__()
        self.stem = make(WIDTH, WIDTH)
        self.layers = nn.ModuleList(Block(make) for _ in range(layers))
        self.head = nn.Linear(WIDTH, 7, bias=False)
        self.recompute = recompute

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            plain = self.recompute is None
            x = layer(x) if plain else checkpoint(layer, x, use_reentrant=self.recompute)
        return x


def plain_loss(model, seed):
    return model.head(model(randn(seed, 4, WIDTH))).float().square().mean()


def fused_loss(read, model, seed):
    """It reads the head after the model has returned, and never calls it."""
    hidden = model(randn(seed, 4, WIDTH))
    return RawProduct.apply(hidden, model.head.weight.t(), read).square().mean()


def calls_in_a_step(pair, path, loss_of=plain_loss):
    """The names of this rank's launches on each lane."""
    with pair.engine.record_timeline(path):
        pair.engine.backward(loss_of(pair.engine, 0))
        pair.engine.step()
    events = json.loads(path.read_text())["traceEvents"]
    return [event["name"] for event in events if event["ph"] == "X"]


@SHARDED
@pytest.mark.parametrize("recompute", [None, False, True])
def test_raw_kernels_train(setup, recompute, read):
    @on_ranks(setup.ranks)
    def _(rank):
        for kernel in (read, read_by_address):
            make = functools.partial(RawLinear, read=kernel)
            pair = Pair(setup.config(), functools.partial(Net, make, recompute))
            pair.train(functools.partial(fused_loss, kernel), steps=4)


@SHARDED
def test_raw_kernels_in_other_kinds_of_pass(setup, read):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), lambda: Net(functools.partial(RawLinear, read=read)))
        pair.model.layers[1].requires_grad_(False)
        pair.reference.model.layers[1].requires_grad_(False)

        def observe(model):
            x = randn(0, 4, WIDTH).requires_grad_()
            with torch.no_grad():
                evaluated = model(x), model.layers[2](x), model.layers[2].up(x)
            loss = fused_loss(read, model, 0) + model(x).sum()
            first = torch.autograd.grad(loss, x, retain_graph=True)
            return evaluated, first, torch.autograd.grad(loss, x)

        for _ in range(2):
            torch.testing.assert_close(observe(pair.model), observe(pair.reference.model))
            pair.train(functools.partial(fused_loss, read), steps=3)
        pair.engine.destroy()
        torch.testing.assert_close(observe(pair.model), observe(pair.reference.model))


@COPYING
def test_raw_kernels_in_wider_checkpoints_side_losses_and_two_graphs(setup, read):
    class Wide(Net):
        def forward(self, x):
            for first, second in (self.layers[:2], self.layers[2:]):
                x = checkpoint(nn.Sequential(first, second), x, use_reentrant=False)
            return x

    def two_graphs(model, x):
        hidden = [model(x), model.layers[0](model(x))]
        return [RawProduct.apply(h, model.head.weight.t(), read).sum() for h in hidden]

    def side_loss(model, x):
        seen = []
        with model.layers[1].up.register_forward_hook(lambda *call: seen.append(call[2])):
            model(x)
        return [seen[0].sum()]

    @on_ranks(setup.ranks)
    def _(rank):
        for kind, kernel, losses in ((Wide, read, two_graphs), (Net, read_by_address, side_loss)):
            make = functools.partial(kind, functools.partial(RawLinear, read=kernel))
            pair, x = Pair(setup.config(), make), randn(0, 4, WIDTH).requires_grad_()
            models = pair.model, pair.reference.model
            gradients = [[torch.autograd.grad(loss, x) for loss in losses(m, x)] for m in models]
            torch.testing.assert_close(*gradients)


@setups(stages=[3], ranks=[2], gpu=False)
def test_elsewhere_a_raw_kernel_raises(setup, read):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), Net)
        weight, head = pair.model.layers[0].up.weight, pair.model.head.weight
        earlier = weight.t()

        def assert_absent(*tensors):
            for tensor in tensors:
                for way in raw_kernels.WAYS:
                    with pytest.raises(RuntimeError):
                        read_in_cpp(tensor, way)
                with pytest.raises(RuntimeError, match="GatheredParameters"):
                    read_by_address(tensor)

        assert_absent(weight, head, earlier)
        pair.train(plain_loss, steps=1)
        assert_absent(weight, head, earlier)
        pair.model(randn(0, 4, WIDTH))
        assert_absent(weight, earlier)
        expected = pair.reference.model.layers[0].up.weight
        with GatheredParameters([weight]):
            inside = weight.data
            for way in raw_kernels.WAYS:
                assert torch.equal(read_in_cpp(weight, way), weight)
                assert torch.equal(read_in_cpp(inside, way), weight)
                torch.testing.assert_close(read_in_cpp(earlier, way), expected.T)
        assert_absent(weight, earlier)


@SHARDED
def test_a_raw_write_inside_gathered_parameters_counts(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), Net)
        weight = pair.model.layers[0].up.weight
        with GatheredParameters([weight]), torch._C._DisableTorchDispatch():
            weight.data.fill_(0.25)
        index = [p is weight for p in pair.model.parameters()].index(True)
        pair.reference.write(lambda i, master: master.fill_(0.25) if i == index else None)
        pair.train(plain_loss)


class Clamping(nn.Linear):
    def __init__(self, *sizes, read):
        super().__init__(*sizes)
        self.read = read

    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        assert self.read(self.weight).abs().max() <= 0.1
        return super().forward(x)


@SHARDED
def test_a_layer_may_write_its_weight_while_it_runs(setup, read):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), lambda: Net(functools.partial(Clamping, read=read)))
        shapes = {(WIDTH, WIDTH), (17, WIDTH), (WIDTH, 17)}
        for _ in range(4):
            pair.reference.write(lambda _, m: m.clamp_(-0.1, 0.1) if m.shape in shapes else None)
            pair.train(plain_loss, steps=1)


@setups(stages=[3], ranks=[2], tiers=False)
def test_no_cast_of_autocasts_stays_until_the_backward_pass(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), Net)
        device = pair.engine.device.type

        def loss_of(model, seed):
            with torch.autocast(device, torch.bfloat16):
                return plain_loss(model, seed)

        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            loss = loss_of(pair.engine, 0)
        casts = [t for t in saved if t.dtype == torch.bfloat16 and 4 not in t.shape]
        assert len(casts) >= 9
        assert all(cast._binding.memory is None and cast._snapshot is None for cast in casts)
        del loss
        pair.train(loss_of, steps=4)
        with pytest.raises(RuntimeError, match=r"the cast of .* before the weight's last"):
            casts[-1].sum()


class Casting(nn.Linear):
    def forward(self, x):
        before = self.weight.to(torch.bfloat16)
        self.weight.data.mul_(0.5)
        changed = self.weight.to(torch.bfloat16).mul_(3)
        return RawProduct.apply(x.bfloat16(), (before + changed).t(), torch.clone) + (
            RawProduct.apply(x.bfloat16(), self.weight.bfloat16().t(), read_by_address)
        )


@setups(stages=[3], ranks=[2], tiers=False)
def test_a_cast_under_autocast_is_a_copy(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), lambda: nn.Sequential(Casting(WIDTH, 9), Casting(9, WIDTH)))

        def observe(model):
            x = randn(0, 4, WIDTH).requires_grad_()
            with torch.autocast(pair.engine.device.type, torch.bfloat16):
                y = model(x)
            return y, torch.autograd.grad(y.sum(), x), [p.clone() for p in model.parameters()]

        torch.testing.assert_close(observe(pair.model), observe(pair.reference.model))


@torch.library.custom_op("units_test::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return nn.functional.linear(x, weight)


class Remembering(nn.Linear):
    def forward(self, x):
        first = vars(self).setdefault("first", self.weight.detach().to(torch.bfloat16))
        return super().forward(x) + x @ first.T


@COPYING
def test_autocast_with_a_custom_op_an_alias_and_a_cast_that_the_user_keeps(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), lambda: Net(Remembering))
        autocast = functools.partial(torch.autocast, pair.engine.device.type, torch.bfloat16)

        def observe(model):
            x, alias = randn(0, 4, WIDTH).requires_grad_(), randn(1, 17, WIDTH)
            model.layers[1].up.weight.data = alias
            with autocast():
                y, projected = model(x), project(x.detach(), model.head.weight.detach())
            alias.mul_(2)
            return projected, torch.autograd.grad(y.sum(), x)

        torch.testing.assert_close(observe(pair.model), observe(pair.reference.model))
        for _ in range(2):
            pair.engine.backward(autocast()(plain_loss)(pair.engine, 0))
            pair.engine.step()


@COPYING
def test_a_frozen_layer_is_cast_twice_for_each_call(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        model = Pair(setup.config(), Net).model
        model.layers.requires_grad_(False)
        x, compute = randn(0, 4, WIDTH).requires_grad_(), CastHandle.compute
        with mock.patch.object(CastHandle, "compute", autospec=True, side_effect=compute) as casts:
            with torch.autocast(x.device.type, torch.bfloat16):
                y = nn.Sequential(*[*model.layers[:2]] * 10)(x)
            torch.autograd.grad(y.sum(), x)
        assert casts.call_count == 2 * 2 * 20


@COPYING
@pytest.mark.parametrize("recompute", [None, False, True])
def test_a_step_gathers_each_layer_twice_and_the_root_once(setup, recompute, tmp_path):
    @on_ranks(setup.ranks)
    def _(rank):
        # Smaller than any weight, and the next unit is prefetched all the same.
        config = setup.config({"stage3_prefetch_bucket_size": 10})
        pair = Pair(config, lambda: Net(recompute=recompute))
        pair.train(plain_loss)
        calls_in_a_step(pair, tmp_path / str(rank))  # The comparison has gathered the root.
        gathers = [n for n in calls_in_a_step(pair, tmp_path / str(rank)) if "the gather of" in n]
        layers = [f"the gather of 'layers.{i}.up.weight' and 1 more" for i in range(4)]
        assert gathers == ["the gather of 'stem.weight' and 1 more", *layers, *layers[::-1]]
        root, layer = 4 * (2 * 128 + 2 * 64), 4 * 2 * 2 * 128
        assert pair.engine._session.runtime.native.peaks()[0] == root + 2 * layer


@COPYING
@pytest.mark.parametrize("planned", [False, True])
def test_a_steady_step_has_one_host_exchange(setup, planned):
    @on_ranks(setup.ranks)
    def _(rank):
        config = setup.config(gradient_clipping=1.0)
        config["shardline"] |= {"memory_budget": {"device": "1GiB"}} if planned else {}
        pair = Pair(config, Net)
        pair.train(plain_loss, steps=1)
        health = pair.engine._session.runtime.connection.health
        counts = []
        for step in range(8):
            pair.engine.backward(plain_loss(pair.engine, step))
            pair.engine.step()
            counts.append(next(entry.number for entry in health.latest() if entry.lane == 2))
        assert [b - a for a, b in zip(counts[-4:], counts[-3:], strict=False)] == [1, 1, 1]


class Code(nn.Parameter):
    def __new__(cls, data, scale):
        self = torch.Tensor._make_subclass(cls, data, False)
        self.scale = scale
        return self


class Quantized(nn.Module):
    """Its frozen weight is a code of an odd size, beside a trained adapter."""

    def __init__(self, dtype):
        super().__init__()
        raw = torch.randint(256, (WIDTH, WIDTH * dtype.itemsize), dtype=torch.uint8)
        self.weight = Code((raw % 2 if dtype == torch.bool else raw).view(dtype), 0.002)
        self.adapter = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        assert type(self.weight).__name__ == "Code"
        raw = read_by_address(self.weight).view(torch.uint8)[:, :WIDTH]
        return x @ (raw * self.weight.scale).to(x.dtype) + self.adapter(x)


DTYPES = (torch.uint8, torch.int32, torch.bool, torch.float8_e4m3fn, torch.float64, torch.bfloat16)


def quantized(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*map(Quantized, DTYPES))


def codes_of(model):
    return [layer.weight.detach().clone().view(torch.uint8) for layer in model]


@SHARDED
def test_frozen_codes_are_sharded_and_keep_their_bytes_class_and_attributes(setup, tmp_path):
    @on_ranks(setup.ranks)
    def _(rank):
        def start(model, config):
            trained = [param for param in model.parameters() if param.requires_grad]
            optimizer = torch.optim.SGD(trained, lr=1e-4)
            return shardline.initialize(model=model, optimizer=optimizer, config=config)[0]

        def check(model):
            assert all(isinstance(m.weight, Code) and m.weight.scale == 0.002 for m in model)
            assert all(map(torch.equal, codes_of(model), codes_of(plain)))

        plain, model, x = quantized(), quantized(rank), randn(0, 4, WIDTH)
        engine = start(model, setup.config())
        assert all(layer.weight.ds_status.name == "NOT_AVAILABLE" for layer in model)
        optimizer = torch.optim.SGD([p for p in plain.parameters() if p.requires_grad], lr=1e-4)
        for _ in range(3):
            engine.backward(engine(x).mean())
            engine.step()
            plain(x).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(engine(x), plain(x))
        check(model.to(engine.device))
        check(copy.deepcopy(model))
        engine.save_checkpoint(tmp_path, "sharded")
        engine.destroy()

        # Below stage 3 the engine does not take them. Checkpoints are the same either way.
        whole = setup.config() | {"zero_optimization": {"stage": 1}}
        start(model, whole).save_checkpoint(tmp_path, "whole")
        assert all(type(layer.weight) is Code for layer in model)
        check(model)
        for tag, config in (("sharded", whole), ("whole", setup.config())):
            start(other := quantized(7), config).load_checkpoint(tmp_path, tag)
            check(other)


def units_of(model, **leaves):
    numbers = find_units(model, Leaves(**leaves)).of_params
    groups = {}
    for name, param in model.named_parameters():
        groups.setdefault(numbers[id(param)], []).append(name.removesuffix(".weight"))
    return groups.pop(ROOT, []), list(groups.values())


def holder(**children):
    module = type("Holder", (nn.Module,), {"forward": lambda self: None})()
    for name, child in children.items():
        setattr(module, name, child)
    return module


@pytest.mark.cpu_only
def test_how_units_are_found():
    def linear(width=2):
        return nn.Linear(width, width, bias=False, device="meta")

    def layer(width=2):
        return holder(a=linear(width), experts=nn.ModuleList([linear(width)]))

    model = holder(stem=linear(), h=nn.ModuleList([layer(), layer()]), head=linear())
    layers = [[f"h.{i}.a", f"h.{i}.experts.0"] for i in range(2)]
    assert units_of(model) == (["stem", "head"], layers)
    assert units_of(model, names=("stem",)) == (["head"], [["stem"], *layers])
    assert units_of(model, classes=("Holder",))[1] == []

    model.h[1].a.weight = model.h[0].a.weight
    assert units_of(model) == (["stem", "h.0.a", "head"], [["h.0.experts.0"], ["h.1.experts.0"]])

    model = holder(first=linear(), second=nn.Bilinear(2, 2, 2, bias=False))
    model._no_split_modules = ["Bilinear"]
    assert units_of(model) == (["first"], [["second"]])

    stages = [holder(blocks=nn.ModuleList(linear(4096) for _ in range(2))) for _ in range(2)]
    assert len(units_of(holder(stages=nn.ModuleList(stages)))[1]) == 4
    flat = holder(head=linear(2048), **{name: linear(2048) for name in "abcd"})
    assert units_of(flat) == (["head", "d"], [["a"], ["b"], ["c"]])
    bare = holder(w=nn.ParameterList(linear(2048).weight for _ in range(4)))
    assert units_of(bare) == (["w.2", "w.3"], [["w.0"], ["w.1"]])


@pytest.mark.cpu_only
@pytest.mark.parametrize("way", ["class", "name", "suffix", "config"])
def test_a_leaf_module_is_one_unit(way, read):
    class Fused(nn.Module):
        """It reads the weights of a list's items, and never calls them."""

        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))

        def forward(self, x):
            return sum(RawProduct.apply(x, e.weight, read) for e in self.experts)

    def make():
        model = holder(block=Fused(), head=nn.Linear(WIDTH, 7))
        model.forward = model.block.__call__
        utils = shardline.utils
        if way == "class":
            assert utils.set_z3_leaf_modules(model, [Fused]) == [model.block]
            assert utils.unset_z3_leaf_modules(model, ["Fused"]) == [model.block]
            assert utils.get_z3_leaf_modules(model) == []
            utils.set_z3_leaf_module(model.block, True)
        elif way == "name":
            found = utils.set_z3_leaf_modules_by_name(model, ["block", "x"], True, False)
            assert found == ([model.block], ["x"])
        elif way == "suffix":
            with pytest.raises(ValueError, match="absent"):
                utils.set_z3_leaf_modules_by_suffix(model, ["absent"])
            utils.set_z3_leaf_modules_by_suffix(model, ["ock"])
        return model

    @on_ranks(2)
    def _(rank):
        leaves = {"leaf_module": {"classes": ["Fused"]}} if way == "config" else {}
        pair = Pair(Setup(3, 2, "copying").config(leaves), make)
        pair.train(plain_loss)
        assert shardline.utils.z3_leaf_module(pair.model.block)
        inside = [shardline.utils.z3_leaf_parameter(p) for p in pair.model.parameters()]
        assert inside == [True, True, False, False]
