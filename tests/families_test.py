"""Families of transformers' models train at stage 3 as in plain PyTorch, unchanged.

GPT-2 and Llama are in models_test.py.
"""

import pytest
import torch
import transformers as hf
from parity import Pair, randint, randn
from ranks import on_ranks, setups

WORDS = 53
SIZE = {"hidden_size": 18, "intermediate_size": 37, "num_hidden_layers": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIDES = {"layers": 1, "attention_heads": 2, "ffn_dim": 23}


def text(seed):
    return {"input_ids": randint(seed, WORDS, 2, 7), "labels": randint(seed + 1, WORDS, 2, 7)}


def images(seed):
    return {"pixel_values": randn(seed, 4, 3, 16, 16), "labels": randint(seed, 2, 4)}


def speech(seed):
    return {"input_features": randn(seed, 2, 8, 20), "labels": randint(seed, WORDS, 2, 5)}


FAMILIES = {
    "t5": (
        hf.T5ForConditionalGeneration,
        {"d_model": 18, "d_kv": 5, "d_ff": 37, "num_layers": 2, "num_heads": 3, "dropout_rate": 0}
        | {"vocab_size": WORDS, "decoder_start_token_id": 0},
        text,
    ),
    "bert": (
        hf.BertForMaskedLM,
        SIZE | NO_DROPOUT | {"num_attention_heads": 3, "vocab_size": WORDS},
        text,
    ),
    "vit": (
        hf.ViTForImageClassification,
        SIZE | NO_DROPOUT | {"num_attention_heads": 3, "image_size": 16, "patch_size": 8},
        images,
    ),
    "resnet": (
        hf.ResNetForImageClassification,
        {"embedding_size": 5, "hidden_sizes": [8, 12], "depths": [1, 1], "hidden_act": "silu"},
        images,
    ),
    "whisper": (
        hf.WhisperForConditionalGeneration,
        {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in SIDES.items()}
        | {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 10}
        | {"decoder_start_token_id": 1, **TOKENS},
        speech,
    ),
    "mixtral": (
        hf.MixtralForCausalLM,
        SIZE
        | {"hidden_size": 16, "intermediate_size": 40, "num_attention_heads": 2}
        | {
            "num_key_value_heads": 1,
            "num_local_experts": 8,
            "output_router_logits": True,
            **TOKENS,
        },
        text,
    ),
}


@setups(stages=[3], ranks=[3], paths=["shared", "copying"], tiers=False)
@pytest.mark.parametrize("family", FAMILIES)
def test_family(setup, family):
    kind, settings, batch = FAMILIES[family]

    @on_ranks(setup.ranks)
    def _(rank):
        config = setup.config({"reduce_bucket_size": 6000}, gradient_clipping=1.0)
        pair = Pair(config, lambda: kind(kind.config_class(**settings)).train())
        pair.train(lambda model, seed: model(**batch(seed)).loss)
        assert any(type(param) is not torch.nn.Parameter for param in pair.model.parameters())
