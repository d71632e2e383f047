"""Pretrained weights stream into shards, through load_safetensors or from_pretrained."""

import ctypes
import json
import mmap
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from built import MIB, all_sharded, assert_same, config, gpt2, grows_by_less_than, llama
from parity import SGD, mlp, regression
from ranks import on_ranks
from safetensors.torch import save_file
from torch import nn
from transformers.initialization import no_init_weights

import shardline
from shardline import zero
from shardline._session import pretrained
from shardline.utils import safe_get_full_fp32_param

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
torch.set_num_threads(1)  # The ranks are forked from this process, which builds models too.


def with_buffers():
    model = nn.Sequential(mlp(), nn.BatchNorm1d(3))
    model.register_buffer("mask", torch.rand(7) > 0.5)
    model.register_buffer("empty", torch.empty(0, 3))
    model(torch.randn(5, 13))
    return model


def save(model, path):
    save_file(model.state_dict(), path)
    return path


def test_loading_before_and_after_initialize(tmp_path):
    tied, split, mixed = gpt2(), llama().bfloat16(), with_buffers()
    tied.save_pretrained(tmp_path / "tied")
    tied.transformer.save_pretrained(tmp_path / "base")
    split.save_pretrained(tmp_path / "split", max_shard_size=20_000)
    assert (tmp_path / "split/model.safetensors.index.json").exists()
    cases = [
        (gpt2, tmp_path / "tied", tied),
        (gpt2, tmp_path / "base", tied),
        (lambda: gpt2().transformer, tmp_path / "tied/model.safetensors", tied.transformer),
        (llama, tmp_path / "split", split.float()),
        (with_buffers, save(mixed, tmp_path / "mixed.safetensors"), mixed),
    ]

    @on_ranks(3)
    def _(rank):
        torch.manual_seed(rank)
        for make, path, expected in cases:
            with zero.Init(config=config(disk=tmp_path / "swap")):
                model = make()
            assert zero.load_safetensors(model, path if rank == 0 else "unread") == ([], [])
            assert all_sharded(model)
            assert_same(model, expected)
        engines = [config(1), config(), config(path="gloo"), config(disk=tmp_path / "swap")]
        for settings, (make, path, expected) in zip(engines * 2, cases * 2, strict=False):
            engine = shardline.initialize(model=make(), config=settings)[0]
            zero.load_safetensors(engine, path)
            assert_same(engine.module, expected)


def test_loading_resets_the_master_weights(tmp_path):
    start = mlp()
    path = save(start, tmp_path / "model.safetensors")

    @on_ranks(3)
    def _(rank):
        settings = config(bf16={"enabled": True})
        engine = shardline.initialize(model=mlp(), optimizer=SGD, config=settings)[0]
        trained = []
        for _ in range(2):
            zero.load_safetensors(engine.module, path)
            for param, expected in zip(engine.parameters(), start.parameters(), strict=True):
                assert torch.equal(safe_get_full_fp32_param(param), expected.bfloat16().float())
            engine.backward(regression(engine, rank))
            engine.step()
            trained.append(safe_get_full_fp32_param(engine.module[0].weight))
        assert torch.equal(*trained)
        assert not torch.equal(trained[0], start[0].weight.bfloat16().float())


def test_a_file_that_does_not_fit_changes_nothing_on_any_rank(tmp_path):
    state = mlp().state_dict()
    save_file(state, good := tmp_path / "good")
    save_file(state | {"4.bias": torch.zeros(5)}, tmp_path / "shape")
    state["extra"] = state.pop("4.bias")
    save_file(state, tmp_path / "names")
    (tmp_path / "cut").write_bytes(good.read_bytes()[:-1])

    @on_ranks(3)
    def _(rank):
        torch.manual_seed(1)
        plain = mlp()
        torch.manual_seed(1)
        model = zero.Init()(mlp)()
        for name, message in {
            "shape": r"'4.bias' is \[5\] there and \[3\] in the model",
            "names": r"missing: '4.bias'\n  unexpected: 'extra'",
            "cut": "cut': it has .* bytes, but its header describes",
            "absent": "absent': No such file",
        }.items():
            with pytest.raises(ValueError, match=message):
                zero.load_safetensors(model, tmp_path / name, strict=name != "shape")
            assert_same(model, plain)

        keys = zero.load_safetensors(model, tmp_path / "names", strict=False)
        assert keys == plain.load_state_dict(state, strict=False) == (["4.bias"], ["extra"])
        assert_same(model, plain)

        def truncate_and_read(stored, raw, read=pretrained.read_into):
            os.truncate(good, stored.offset)
            read(stored, raw)

        truncating = mock.patch.object(pretrained, "read_into", truncate_and_read)
        with truncating, pytest.raises(RuntimeError, match=r"good': it ends at .* only in part"):
            zero.load_safetensors(model, good)
        assert_same(model, plain)


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def file_of(header, data_bytes=8):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data_bytes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "ends at byte 0"),
        (b"version https://git-lfs", "not in the safetensors format"),
        (file_of({"a": entry()})[:20], "ends at byte 20"),
        (file_of(b"{nonsense"), "Expecting"),
        (file_of(b"[" * 100_000), "recursion"),
        (file_of([]), "not a JSON object"),
        (file_of(b'{"a": 1, "b": 2, "a": 3}'), "'a' twice"),
        (file_of({"a": 1}), "'a' lacks a valid"),
        (file_of({"a": entry(shape=[-2, -1])}), "'a' lacks a valid"),
        (file_of({"a": entry(dtype="F4")}), "'a' has the dtype 'F4'"),
        (file_of({"a": entry(shape=[3])}), r"'a' is F32 \[3\], but has 8 bytes"),
        (file_of({"a": entry(), "b": entry(offsets=(4, 12))}, 12), "'b' starts at"),
        (file_of({"a": entry()}, 9), "its header describes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_files_are_named(content, message, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(ValueError, match=f"model.safetensors': .*{message}"):
        zero.load_safetensors(nn.Linear(2, 2), tmp_path, strict=False)


def test_bad_directories_and_models(tmp_path):
    with pytest.raises(ValueError, match="has neither"):
        zero.load_safetensors(mlp(), tmp_path)
    save(mlp(), tmp_path / "part")
    for index, message in (
        ({}, "no 'weight_map'"),
        ({"weight_map": {"a": "../part"}}, "not in a file of its directory"),
        ({"weight_map": {"a": "part"}}, "places 'a' in 'part', which lacks it"),
        ({"weight_map": {"a": "lost"}}, "lost': No such file"),
    ):
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        with pytest.raises(ValueError, match=message):
            zero.load_safetensors(mlp(), tmp_path)
    with pytest.raises(ValueError, match=r"'0.weight' is lazy or on the meta device"):
        zero.load_safetensors(mlp().to("meta"), tmp_path / "part")


def test_a_plain_model_and_an_old_checkpoint(tmp_path):
    expected, model = gpt2(), gpt2()
    state = expected.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 17, 17)}
    state["lm_head.weight"] = state.pop("wte.weight")
    save_file(state, tmp_path / "model.safetensors")
    assert zero.load_safetensors(model, tmp_path) == ([], [])
    assert_same(model, expected)


def test_from_pretrained(tmp_path):
    gpt2().save_pretrained(tmp_path / "gpt2")
    llama().bfloat16().save_pretrained(tmp_path / "llama", max_shard_size=20_000)
    causal = transformers.AutoModelForCausalLM.from_pretrained
    with_new_head = transformers.AutoModelForTokenClassification.from_pretrained
    loaders = [
        lambda: causal(tmp_path / "gpt2"),
        lambda: causal(tmp_path / "llama"),
        lambda: causal(tmp_path / "llama", dtype=torch.float32),
        lambda: with_new_head(tmp_path / "gpt2"),
    ]
    tokens = torch.arange(9)[None]

    @on_ranks(3)
    def _(rank):
        for load in loaders:
            torch.manual_seed(0)
            plain = load()
            torch.manual_seed(rank)
            with zero.Init():
                model = load()
            assert all_sharded(model)
            assert_same(model, plain)
            engine = shardline.initialize(model=model, config=config())[0]
            assert torch.equal(engine(tokens).logits, plain(tokens).logits)


def test_ranks_may_replace_meta_parameters_in_any_order():
    """As from_pretrained does for missing weights, in the order of a set."""

    @on_ranks(3)
    def _(rank):
        with zero.Init():
            with torch.device("meta"):
                model = mlp()
            names = [name for name, _ in model.named_parameters()]
            for name in names[2 * rank + 1 :] + names[: 2 * rank + 1]:
                index, key = name.split(".")
                value = torch.full(model.get_parameter(name).shape, float(names.index(name)))
                setattr(model[int(index)], key, nn.Parameter(value))
                del value
        assert [param.mean() for param in model.parameters()] == list(range(6))


def cached_bytes(path):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapping:
        pages = (ctypes.c_ubyte * (len(mapping) // mmap.PAGESIZE + 1))()
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapping)), pages) == 0
    return sum(page & 1 for page in pages) * mmap.PAGESIZE


def test_the_weights_are_never_whole_in_memory(tmp_path):
    with torch.device("meta"):
        large = gpt2(n_embd=480, n_layer=18).to_empty(device="cpu")
    large.tie_weights()
    for param in large.parameters():
        param.data.fill_(0.5)
    large.save_pretrained(tmp_path)
    settings, path = large.config, tmp_path / "model.safetensors"
    del large, param
    size = path.stat().st_size
    assert size > 180 * MIB
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    can_leave_the_cache = cached_bytes(path) == 0  # Not on tmpfs.

    @on_ranks(2, stress=False)
    def _(rank):
        init = zero.Init(config=config(disk=tmp_path / "swap"))
        with init, no_init_weights():
            model = transformers.GPT2LMHeadModel(settings)
        model.tie_weights()
        with grows_by_less_than(size // 4):
            zero.load_safetensors(model, tmp_path)
        assert all(param.min() == 0.5 for param in model.parameters())
        assert not can_leave_the_cache or cached_bytes(path) < MIB
        dist.barrier()

        with grows_by_less_than(size // 2 if can_leave_the_cache else 2 * size), init:
            model = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
        assert str(path) not in Path("/proc/self/maps").read_text()
        assert all(param.min() == 0.5 for param in model.parameters())
