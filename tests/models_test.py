"""Real architectures train as in plain PyTorch, unchanged."""

import gpus
import pytest
import torch
from parity import ADAMW, SGD, Pair, randint, randn
from ranks import on_ranks, setups
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import shardline

VOCABULARY = 101
COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}


def gpt2():
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    size = {"n_positions": 17, "n_embd": 18, "n_layer": 2, "n_head": 3}
    return GPT2LMHeadModel(GPT2Config(**size, **no_dropout, **COMMON))


def llama():
    size = {"hidden_size": 24, "intermediate_size": 37, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**size, **heads, **COMMON))


def language_loss(model, seed):
    tokens = randint(seed, VOCABULARY, 2, 9)
    return model(tokens, labels=tokens).loss


@setups()
@pytest.mark.parametrize(
    ("model", "optimizer"), [(gpt2, ADAMW), (llama, SGD)], ids=["gpt2", "llama"]
)
def test_language_models(setup, model, optimizer):
    @on_ranks(setup.ranks)
    def _(rank):
        config = setup.config(
            {"reduce_bucket_size": 6000}, gradient_accumulation_steps=2, gradient_clipping=1.0
        )
        Pair(config, model, optimizer).train(language_loss)


@setups(stages=[3], ranks=[2])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_and_generation(setup, reentrant):
    def checkpointed():
        model = llama()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), checkpointed)
        for mode in (torch.no_grad, torch.inference_mode):
            pair.train(language_loss, steps=2)
            with mode():
                ours, plain = (
                    model.eval().generate(torch.tensor([[1, 2]]), max_new_tokens=3, pad_token_id=0)
                    for model in (pair.engine, pair.reference.model)
                )
            assert torch.equal(ours, plain)
            pair.engine.train()
            pair.reference.model.train()


class Assorted(nn.Module):
    """Layers that read their weights in unusual ways."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 12, sparse=gpus.HAS_SPARSE)
        self.convolution = nn.Conv2d(2, 6, 3).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(6)
        self.recurrent = nn.LSTM(12, 12)
        self.attention = nn.MultiheadAttention(12, 3)
        self.table = nn.Parameter(torch.randn(9, 13))
        self.scalar = nn.Parameter(torch.tensor(0.5))
        self.empty = nn.Parameter(torch.empty(0))

    def forward(self, seed):
        images = self.norm(self.convolution(randn(seed, 2, 2, 4, 5).to(self.table.dtype)))
        rows = images.reshape(6, 12) + self.embedding(torch.arange(6) + seed % 5)
        rows = self.recurrent(rows + self.table[1:7, 1:])[0]
        rows = self.attention(rows, rows * 2, rows)[0] * self.table.t()[:12, 0].expand(6, 12)
        return (rows * self.scalar).float().square().mean()


@setups(stages=[1, 3], ranks=[3])
def test_assorted_layers(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), Assorted)
        # The engine leaves a parameter with no elements alone.
        del pair.model.empty, pair.reference.model.empty, pair.reference.masters[2]
        pair.train(lambda model, seed: model(seed))


@setups(stages=[3], ranks=[2], paths=["shared"])
def test_batch_norm_stays_in_fp32_under_bf16(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        model = Assorted()
        config = setup.config(bf16={"enabled": True})
        engine = shardline.initialize(model=model, optimizer=SGD, config=config)[0]
        engine.backward(engine(rank))
        engine.step()
        assert model.convolution.weight.dtype == torch.bfloat16
        assert model.norm.weight.dtype == model.norm.running_mean.dtype == torch.float32
        assert not torch.equal(model.norm.weight, torch.ones(6))
