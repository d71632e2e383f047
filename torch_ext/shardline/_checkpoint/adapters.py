"""What a checkpoint must know of a model's PEFT adapters, so that an export loads with PEFT."""

import contextlib
import json
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn


def describe_adapters(model: nn.Module, keys: Mapping[str, str]) -> dict[str, Any]:
    """For each adapter its `config`, and as `entries` the model's name for each key of its file.

    `keys` are those of the `state_dict`, by name. No weight is read. An adapter whose file PEFT
    computes from the weights, as in prompt tuning, is left out.
    """
    peft, wrapped = sys.modules.get("peft"), getattr(model, "_orig_mod", model)
    configs = getattr(wrapped, "peft_config", None)
    if peft is None or not isinstance(configs, dict):
        return {}
    stand_ins = {name: torch.empty(0, device="meta") for name in keys}
    names = {id(tensor): name for name, tensor in stand_ins.items()}
    prefix = "" if isinstance(wrapped, peft.PeftModel) else "base_model.model."
    adapters = {}
    for adapter, config in configs.items():
        if config.is_prompt_learning:
            continue
        # It must never cost the checkpoint itself. The export says which adapters it has.
        with contextlib.suppress(Exception):
            base = config.base_model_name_or_path or getattr(wrapped, "name_or_path", "") or None
            resized = _has_new_tokens(wrapped, base)
            chosen = peft.get_peft_model_state_dict(
                wrapped, dict(stand_ins), adapter, save_embedding_layers=resized
            )
            settings = config.to_dict() | {"inference_mode": True, "base_model_name_or_path": base}
            adapters[adapter] = {
                "config": json.loads(json.dumps(settings, default=sorted)),
                "entries": {prefix + key: names[id(tensor)] for key, tensor in chosen.items()},
            }
    return adapters


def _has_new_tokens(model: Any, source: str | None) -> bool:
    """PEFT then saves the embeddings. It would ask the Hub, for which a save must not wait."""
    if not (source and hasattr(model, "config")):
        return False
    try:
        base = model.config.from_pretrained(source, local_files_only=True)
        return bool(base.get_text_config().vocab_size != model.config.get_text_config().vocab_size)
    except (OSError, ValueError, AttributeError):
        return False
