"""Small models with the structure of Llama 3."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def llama(layers: int, width: int, heads: int, words: int) -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": width * 7 // 2,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        "vocab_size": words,
    }
    return LlamaForCausalLM(LlamaConfig.from_dict(sizes | {"use_cache": False}))
