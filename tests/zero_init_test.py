"""zero.Init gives the model that plain construction gives, and never holds all of it."""

import copy
import gc
import inspect
import os
import resource
import signal
import threading
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from built import (
    MIB,
    all_sharded,
    assert_same,
    both,
    config,
    gpt2,
    grows_by_less_than,
    init_store_of,
    llama,
)
from parity import ADAMW, Pair, mlp, randint, randn, regression
from ranks import on_ranks
from torch import nn
from torch.nn.utils import parametrizations

import shardline
from shardline import zero
from shardline._params.sharded_tensor import init_handle
from shardline._util.logging import logger


class Habits(nn.Module):
    """A parent that writes its children's weights in every way."""

    def __init__(self):
        super().__init__()
        early = torch.empty(31, 7)
        self.early = nn.Parameter(early)
        self.layers = nn.ModuleList(nn.Linear(67, 67) for _ in range(14))
        self.conv = nn.Conv2d(3, 5, 3)
        self.last = nn.Parameter(torch.empty(5, 3, 7, 2).to(memory_format=torch.channels_last))
        self.scalar = nn.Parameter(torch.tensor(0.5))
        self.frozen = nn.Parameter(torch.randn(3), requires_grad=False)
        self.q, self.k = map(nn.Parameter, torch.randn(2, 9, 9))
        self.attention = nn.MultiheadAttention(12, 3)
        self.norm = nn.BatchNorm1d(5)
        self.skipped = nn.utils.skip_init(nn.Linear, 9, 5, bias=False)
        self.embedding = nn.Embedding(67, 67, padding_idx=3)

        w = [layer.weight for layer in self.layers]
        early.normal_()
        nn.init.trunc_normal_(w[0], std=0.02)
        nn.init.orthogonal_(w[1])
        nn.init.eye_(w[2])
        nn.init.sparse_(w[3], 0.3)
        nn.init.dirac_(self.conv.weight)
        nn.init.normal_(self.last)
        nn.init.xavier_uniform_(self.skipped.weight)
        w[4].data.normal_().mul_(0.5)
        w[5].data[3:9, ::2].uniform_()
        w[6].data.T.normal_()
        w[7].data = torch.randn(67, 67)
        w[8].data *= 3
        before = w[9].data
        w[9].data = torch.randn(5, 67)
        with torch.no_grad():
            w[10].copy_(before + w[9].sum())
            for row in range(67):
                w[11][row] = w[0][row] * row
            w[12].copy_(w[12].T.clone())
        self.layers[13].weight = self.embedding.weight
        self.layers[13].bias = None
        self.layers[0].bias = nn.Parameter(self.layers[0].bias.data[:11])
        self.register_buffer("start", w[4].detach()[0])


def layers():
    block = nn.TransformerEncoderLayer(12, 3, 19)
    model = nn.ModuleList(
        [
            nn.TransformerEncoder(block, 3, enable_nested_tensor=False),
            nn.LSTM(5, 7, 2, bidirectional=True),
            nn.GRU(5, 7).bfloat16(),
            nn.Linear(7, 9).double().float(),
            nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last),
            parametrizations.weight_norm(nn.Linear(7, 9)),
        ]
    )
    nn.init.normal_(model[0].layers[1].linear1.weight)
    model[1].weight_hh_l0.data = torch.randn(28, 7)
    return model


def resized():
    model = gpt2()
    model.resize_token_embeddings(307, mean_resizing=False)
    return model


@pytest.mark.parametrize(
    ("ranks", "path", "on_disk"),
    [(3, "shared", False), (3, "shared", True), (2, "gloo", True), (1, "shared", False)],
)
def test_values_are_those_of_plain_construction(ranks, path, on_disk, tmp_path):
    @on_ranks(ranks)
    def _(rank):
        settings = config(path=path, disk=on_disk and tmp_path)
        for make in (Habits, layers, gpt2, llama, resized):
            plain, model = both(make, rank, config_dict_or_path=settings)
            assert all_sharded(model), make
            if make is Habits:  # The others' shards may all be smaller than a page.
                assert (init_store_of(model).native.held_bytes()[1] > 0) == on_disk
            assert_same(model, plain)
            init_store = weakref.ref(init_store_of(model))
            shardline.initialize(model=model, config=settings)
            assert init_store() is None, make
            assert_same(model, plain)
        assert os.listdir(tmp_path) == []


def test_training_at_every_stage(tmp_path):
    def language_loss(model, seed):
        tokens = randint(seed, 301, 2, 9)
        return model(tokens, labels=tokens).loss

    @on_ranks(3)
    def _(rank):
        cases = [config(stage) for stage in range(4)]
        for settings in (*cases, config(path="copying"), config(disk=tmp_path)):
            makers = iter([gpt2, zero.Init(config_dict_or_path=settings)(gpt2)])
            Pair(settings, lambda makers=makers: next(makers)(), ADAMW).train(language_loss, 2)


def test_use_before_initialize():
    @on_ranks(3)
    def _(rank):
        plain, model = both(lambda: nn.LSTM(5, 7), rank)
        assert torch.equal(model(randn(0, 4, 5))[0], plain(randn(0, 4, 5))[0])

        plain, model = both(mlp, rank)
        with torch.inference_mode():
            assert regression(model, 0) == regression(plain, 0)
        for each in (model, plain):
            regression(each, 0).backward()
            torch.optim.SGD(each.parameters(), lr=0.1).step()
            each.zero_grad()
        assert_same(model, plain)
        assert_same(copy.deepcopy(model), plain)

        model[0].weight.data.fill_(rank + 5)
        assert model[0].weight.max() == 5
        model.load_state_dict(plain.state_dict())
        with pytest.raises(RuntimeError, match="std"):
            model[2].weight.data.normal_(0, -1)
        with pytest.raises(RuntimeError, match=r"'2.weight' is sharded.*GatheredParameters"):
            model[2].weight.detach().numpy()
        assert_same(model, plain)

        with zero.GatheredParameters(set(model.parameters()), modifier_rank=1):
            if rank == 1:
                assert regression(model, 0) == regression(plain, 0)
                model[0].bias.detach().numpy()[:] = 7
                old, model[2].bias.data = model[2].bias.data, torch.ones(29)
                assert torch.equal(old, plain[2].bias)
            with pytest.raises(RuntimeError, match=r"'0.weight'.*outside zero.GatheredParameters"):
                model.half()
        with zero.GatheredParameters(model[4].bias):
            if rank == 0:
                model[4].bias.data.zero_()
        assert not init_store_of(model).open
        for index, value in ((0, 7), (2, 1), (4, 0)):
            plain[index].bias.data.fill_(value)
        assert_same(model.to("cpu").bfloat16(), plain.bfloat16())
        assert all_sharded(model)

        state = model.state_dict()
        shardline.initialize(model=model, config=config())
        model[0].weight.data.zero_()
        assert torch.equal(state["0.weight"], plain[0].weight)


def test_parameters_that_stay_whole_or_share_memory():
    class Special(nn.Parameter):
        pass

    def odd():
        model = mlp()
        model.steps = nn.Parameter(torch.arange(3), requires_grad=False)
        model.empty = nn.Parameter(torch.empty(0))
        model.strided = nn.Parameter(torch.randn(5, 6)[:, ::2])
        model.special = Special(torch.randn(3))
        viewed = nn.Parameter(torch.randn(3, 2))
        row = viewed[1]
        model.viewed = viewed
        row.data.zero_()
        model[0].bias.data = torch.empty(0)
        return model

    def share(model, way):
        if way == "data":
            model[0].weight.data = model[2].weight.data
        elif way == "view":
            model[0].weight = nn.Parameter(model[2].weight.T)
        else:
            memory = torch.randn(9)
            model[0].weight, model[2].weight = nn.Parameter(memory), nn.Parameter(memory[way:])

    @on_ranks(3)
    def _(rank):
        plain, model = both(odd, rank)
        assert type(model.special) is Special
        shardline.initialize(model=model, config=config(2))
        assert_same(model, plain)

        for way in ("data", "view", 0, 3):
            with pytest.raises(ValueError, match=r"weight' and '.*weight' share memory"):
                with zero.Init():
                    share(model := mlp(), way)
                shardline.initialize(model=model, config=config())


def test_dtype_module_and_nesting():
    def make():
        return nn.Sequential(mlp(), nn.BatchNorm1d(3), nn.GRU(3, 5))

    def cast(model, dtype):
        for layer in (model[0], model[2]):  # Batch norm keeps its dtype, as in initialize.
            layer.to(dtype)
        return model

    @on_ranks(3)
    def _(rank):
        bf16 = config(bf16={"enabled": True})
        for arguments, dtype in (
            ({"dtype": torch.half}, torch.half),
            ({"config": bf16}, torch.bfloat16),
            ({"config": bf16, "dtype": torch.float32}, torch.float32),
            ({"config": bf16, "tensor_overrides": []}, torch.float32),
        ):
            plain, model = both(make, rank, **arguments)
            assert all_sharded(model)
            assert_same(model, cast(plain, dtype))

        plain, model = both(make, rank, enabled=False)
        assert not any(map(init_handle, model.parameters()))
        params = list(model.parameters())
        zero.Init(module=model, dtype=torch.half, data_parallel_group=dist.group.WORLD)
        assert all_sharded(model)
        assert all(a is b for a, b in zip(params, model.parameters(), strict=True))
        assert_same(model, cast(plain, torch.half))

        init = zero.Init(dtype=torch.half)
        with mock.patch.object(logger, "warning") as warning, init:
            gc.disable()
            garbage = mlp()
            garbage.cycle = [garbage]
            del garbage
            if rank == 1:
                gc.collect()
            with init, zero.Init(dtype=torch.bfloat16), zero.Init(enabled=False):
                inner = mlp()
            twin = copy.deepcopy(inner)
            others = []
            thread = threading.Thread(target=lambda: others.append(mlp()))
            thread.start()
            thread.join(60)
        assert warning.call_count == (rank == 0)
        assert all_sharded(twin) and twin[0].weight.dtype == torch.half
        assert_same(twin, inner)
        assert init_store_of(twin) is init_store_of(model)
        assert type(others[0][0].weight) is type(mlp()[0].weight) is nn.Parameter


def test_signature_is_deepspeeds():
    both_overrides = [zero.DeepSpeedTensorOverride.dtype, zero.DeepSpeedTensorOverride.device]
    assert [(p.name, p.default) for p in inspect.signature(zero.Init).parameters.values()] == [
        *[("module", None), ("data_parallel_group", None), ("mem_efficient_linear", True)],
        *[("remote_device", None), ("pin_memory", False), ("config_dict_or_path", None)],
        *[("config", None), ("enabled", True), ("dtype", None), ("mpu", None)],
        *[("zero_param_parallel_group", None), ("zero_quantized_weights", False)],
        *[("zero_quantized_nontrainable_weights", False), ("sequence_data_parallel_group", None)],
        *[("param_swapper", None), ("tensor_overrides", both_overrides)],
    ]


def test_arguments_are_refused_or_reported():
    @on_ranks(3)
    def _(rank):
        for name, value in {
            "module": "a model",
            "data_parallel_group": [0, 1],
            "sequence_data_parallel_group": dist.GroupMember.NON_GROUP_MEMBER,
            "remote_device": "tape",
            "dtype": torch.int8,
            "mpu": object(),
            "param_swapper": object(),
            "tensor_overrides": ["dtype"],
        }.items():
            with pytest.raises(ValueError, match=f"`{name}`"), zero.Init(**{name: value}):
                pass
        for message, arguments in {
            "offload_param.nvme_path": {"remote_device": "nvme"},
            "not both": {"config": config(), "config_dict_or_path": config()},
            "on rank 2: unknown config key 'typo'": {"config": {"typo": 1} if rank == 2 else None},
            "dtype of zero.Init.*on rank 1": {"dtype": torch.half if rank == 1 else None},
        }.items():
            with pytest.raises(ValueError, match=message), zero.Init(**arguments):
                pass

        idle = {"mem_efficient_linear": False, "pin_memory": True, "remote_device": "cuda"}
        idle |= {"zero_quantized_weights": True, "zero_quantized_nontrainable_weights": True}
        with mock.patch.object(logger, "warning") as warning:
            for arguments in ({"remote_device": "cpu"}, idle, idle):
                with zero.Init(**arguments):
                    pass
        named = [call.args[1].split("`")[1] for call in warning.call_args_list]
        assert sorted(named) == (sorted(idle) if rank == 0 else [])


def test_exceptions_and_ranks_that_differ():
    @on_ranks(3)
    def _(rank):
        environment = dict(os.environ)
        torch.manual_seed(0)
        with pytest.raises(KeyError), zero.Init():
            model = mlp()
            raise KeyError
        assert os.environ == environment
        torch.manual_seed(0)
        plain = mlp()
        assert type(plain[0].weight) is nn.Parameter
        assert_same(model, plain)

        with pytest.raises(RuntimeError, match=r"rank 1: .*'Linear.weight' \(40 "), zero.Init():
            nn.Linear(5, 8 if rank == 1 else 7, bias=False)
        plain, model = both(mlp, rank)
        assert_same(model, plain)

        model = both(mlp, rank)[1]
        if rank > 0:  # They stay in it, as for an engine.
            return dist.barrier()
        with pytest.raises(RuntimeError, match=r"(?s)waits for the others.*'0.weight'.*Gathered"):
            model[0].weight.sum()
        return dist.barrier()


def swap_file(directory):
    """Any of its descriptors."""
    return next(
        link
        for link in Path("/proc/self/fd").iterdir()
        if link.exists() and os.readlink(link).startswith(str(directory))
    )


@pytest.mark.parametrize("on_disk", [False, True])
def test_dropped_weights_free_their_shards(on_disk, tmp_path):
    @on_ranks(3)
    def _(rank):
        def held():
            in_memory, _ = init_store_of(model).native.held_bytes()
            return swap_file(tmp_path).stat().st_blocks * 512 if on_disk else in_memory

        gc.disable()
        with zero.Init(config=config(disk=on_disk and tmp_path)):
            model = nn.Sequential(*(nn.Linear(1024, 768, bias=False) for _ in range(5)))
            model[1].weight = model[0].weight
        assert held() // MIB == 4
        kept = model[4] if rank == 1 else None
        del model[4]
        assert held() // MIB == 3 + (kept is not None)
        if (child := os.fork()) == 0:
            del model
            os._exit(0)
        os.waitpid(child, 0)
        model.half()
        assert held() // (MIB // 2) == 3 + 2 * (kept is not None)


def test_a_full_or_damaged_disk_stops_all_ranks(tmp_path):
    @on_ranks(3)
    def _(rank):
        (tmp_path / "file").touch()
        bad = config(disk=tmp_path / ("file" if rank == 1 else "good"))
        with pytest.raises(RuntimeError, match=r"rank 1 .*/file"), zero.Init(config=bad):
            pass

        settings = config(2, disk=tmp_path / "damaged")
        with zero.Init(config=settings):
            model = nn.Linear(101, 103)
        if rank == 2:
            with swap_file(tmp_path / "damaged").open("r+b") as file:
                file.write(b"damage")
        with pytest.raises(RuntimeError, match=r"rank 2 .*'Linear.weight'.*/damaged.*checksum"):
            model.weight.sum()

        if rank == 1:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        init = zero.Init(config=config(disk=tmp_path / "full"))
        with pytest.raises(RuntimeError, match=r"rank 1 .*/full"), init:
            if rank == 1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (MIB // 2, -1))
            nn.Linear(1024, 768, bias=False)


@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="ASan keeps freed memory resident")
@pytest.mark.parametrize("on_disk", [False, True])
def test_the_model_is_never_whole(on_disk, tmp_path):
    layer, count = 6 * MIB, 48

    def make():
        first = nn.Linear(1024, 1536)
        model = nn.Sequential(*(copy.deepcopy(first) for _ in range(count // 2)))
        model.extend(nn.utils.skip_init(nn.Linear, 1024, 1536) for _ in range(count // 2))
        for param in model.parameters():
            param.data.fill_(1)
        return model

    @on_ranks(3, stress=False)
    def _(rank):
        settings = config(disk=on_disk and tmp_path)
        shards = 0 if on_disk else layer * count // 3
        with zero.Init(config=settings):
            warm = nn.Linear(1024, 1536)  # Connects the ranks, and maps torch's code.
        with grows_by_less_than(shards + 8 * layer):
            with zero.Init(config=settings):
                model = make()
            assert all(param.min() == 1 for param in model.parameters())
        del warm
        if on_disk:
            with grows_by_less_than(layer * count // 3):
                shardline.initialize(model=model, config=settings)
