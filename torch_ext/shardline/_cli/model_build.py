"""Builds a Hugging Face model with no weights, from its config on a disk or on the hub."""

import dataclasses
import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch

from shardline._util.paths import expand

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)")
_CONFIG = "config.json"


@dataclasses.dataclass(frozen=True)
class Lora:
    """The fields of PEFT's `LoraConfig` that change what a rank holds."""

    rank: int
    target_modules: list[str] | None
    modules_to_save: list[str] | None


def find_config(model: str, revision: str | None) -> Path:
    """`model` is a config.json, its directory or a name on the hub. A file comes first."""
    if os.path.exists(path := expand(model)):
        if revision is not None:
            raise ValueError(f"--revision is for a name on the hub, and {model!r} is on the disk")
        return Path(path)
    if not _HUB_NAME.fullmatch(model):
        raise ValueError(f"{model!r} does not exist; give a config.json or a name on the hub")
    _require("transformers")
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, _CONFIG, revision=revision))
    except Exception as error:  # Its HTTP library's errors pass through it.
        reasons = {
            errors.GatedRepoError: "it is gated. Ask for access, and run `hf auth login`",
            errors.RepositoryNotFoundError: "the hub has no such model, or it is private and needs "
            "`hf auth login`",
            errors.RevisionNotFoundError: f"it has no revision {revision!r}",
            errors.LocalEntryNotFoundError: "the hub is out of reach or turned off by "
            f"HF_HUB_OFFLINE, and the cache lacks the model. Give the path of its {_CONFIG}",
            errors.EntryNotFoundError: f"it has no {_CONFIG}. For an adapter, give its base model",
        }
        reason = next((text for kind, text in reasons.items() if isinstance(error, kind)), error)
        raise ValueError(
            f"{model!r} is no file, and cannot be had from the hub: {reason}"
        ) from None


def _require(package: str) -> Any:
    try:
        return __import__(package)
    except ImportError:
        raise ValueError(f"`plan` builds the model with {package}: pip install it") from None


def build(path: Path, dtype: torch.dtype, lora: Lora | None) -> Any:
    """On the meta device. It runs no code that comes with the model."""
    transformers = _require("transformers")
    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    config.use_cache = False
    kinds: list[Any] = [transformers.AutoModelForCausalLM]
    if config.is_encoder_decoder:
        kinds.insert(0, transformers.AutoModelForSeq2SeqLM)
    elif any("MaskedLM" in name for name in config.architectures or ()):
        kinds.insert(0, transformers.AutoModelForMaskedLM)
    with torch.device("meta"):
        model = kinds[0].from_config(config, dtype=dtype, trust_remote_code=False)
        return model if lora is None else _add_adapters(model, lora, dtype)


def _add_adapters(model: Any, lora: Lora, dtype: torch.dtype) -> Any:
    peft = _require("peft")
    targets: str | list[str] | None = lora.target_modules
    if targets and len(targets) == 1 and not re.fullmatch(r"[\w.]+", targets[0]):
        targets = targets[0]  # To PEFT a string is a regular expression, or "all-linear".
    config = peft.LoraConfig(
        r=lora.rank, target_modules=targets, modules_to_save=lora.modules_to_save
    )
    with warnings.catch_warnings(action="ignore"):  # They are about options that `plan` lacks.
        model = peft.get_peft_model(model, config)
    for param in model.parameters():
        if param.requires_grad:  # PEFT makes them in fp32, and an engine casts them.
            param.data = param.data.to(dtype)
    return model
