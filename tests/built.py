"""Builds a model plainly and inside zero.Init, and measures memory."""

import contextlib
import re
from pathlib import Path

import torch
from ranks import Setup
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from shardline import zero
from shardline._params.sharded_tensor import init_handle

MIB = 2**20
COMMON = {"vocab_size": 301, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}


def gpt2(**changes):
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    size = {"n_positions": 17, "n_embd": 33, "n_layer": 2, "n_head": 3}
    return GPT2LMHeadModel(GPT2Config(**(size | no_dropout | COMMON | changes)))


def llama(**changes):
    size = {"hidden_size": 24, "intermediate_size": 137, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 5}
    return LlamaForCausalLM(LlamaConfig(**(size | heads | COMMON | changes)))


def config(stage=3, path="shared", disk=None, **extra):
    offload = {"offload_param": {"device": "nvme", "nvme_path": str(disk)}} if disk else {}
    return Setup(stage, 3, path).config(offload, **extra)


def both(make, rank, **arguments):
    """Rank 0's plain model, and one from zero.Init for which each rank has its own seed."""
    torch.manual_seed(rank)
    make()
    random_state = torch.get_rng_state()
    torch.manual_seed(0)
    plain = make()
    torch.manual_seed(rank)
    with zero.Init(**arguments):
        model = make()
    assert torch.equal(torch.get_rng_state(), random_state)
    return plain, model


def assert_same(model, plain, buffers=True):
    """Bit for bit, with the same ties."""

    def outline(module):
        return [(name, p.shape, p.dtype, p.requires_grad) for name, p in module.named_parameters()]

    assert outline(model) == outline(plain)
    values, expected = (
        module.state_dict() if buffers else dict(module.named_parameters())
        for module in (model, plain)
    )
    assert list(values) == list(expected)
    for name, value in expected.items():
        assert torch.equal(values[name], value), name


def all_sharded(model):
    return all(init_handle(param) for param in model.parameters())


def init_store_of(model):
    return init_handle(next(model.parameters())).init_store


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@contextlib.contextmanager
def grows_by_less_than(limit):
    """The peak of the process's resident memory, mapped files included."""
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    yield
    growth = _status("VmHWM") - before
    assert growth < limit, f"{growth / MIB:.0f} MiB"
