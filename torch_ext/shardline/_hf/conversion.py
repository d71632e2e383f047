"""Reads the parts of a `checkpoint-N` that neither the engine nor transformers would load."""

import re
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn
from torch.optim import Optimizer

from shardline._checkpoint.model_state import plain_name
from shardline._checkpoint.open_checkpoint import MOMENTS, OpenCheckpoint
from shardline._optim.optimizers import is_fused, state_keys
from shardline._params.parts import region_of
from shardline._params.tensors import local_of

_ADAPTER_FILE = "adapter_model.safetensors"


def load_frozen_adapters(model: Any, directory: Path) -> None:
    """Collective. Takes from PEFT's files what the engine's checkpoint leaves out as frozen."""
    excluded = set(OpenCheckpoint.open(directory).common.get("excluded", ()))
    params = {plain_name(name): param for name, param in model.named_parameters()}
    for adapter in getattr(model, "peft_config", None) or ():
        path = directory / ("" if adapter == "default" else adapter) / _ADAPTER_FILE
        if not path.is_file():
            continue
        # PEFT leaves the adapter's name out of its keys.
        own_part = re.compile(rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)")
        with safetensors.safe_open(path, "pt") as file, torch.no_grad():
            keys = set(file.keys())
            for name, param in params.items():
                if name in excluded and (key := own_part.sub("", name)) in keys:
                    whole, region = file.get_tensor(key), region_of(param)
                    local_of(param).copy_(region.cut(whole) if region else whole)


def resume_without_engine(
    directory: Path, model: nn.Module, optimizer: Any, scheduler: Any
) -> None:
    """Loads the engine's checkpoint into plain objects. `optimizer` may be Accelerate's wrapper."""
    checkpoint = OpenCheckpoint.open(directory)
    names = {param: plain_name(name) for name, param in model.named_parameters()}
    plain: Optimizer = getattr(optimizer, "optimizer", optimizer)
    if difference := _difference(checkpoint.common, names, plain, scheduler):
        raise ValueError(
            f"{str(directory)!r} was saved with a `deepspeed` config, and {difference}. "
            "Pass that config to resume it"
        )
    saved, state_dict = checkpoint.common["optimizer"], plain.state_dict()
    for group, packed, settings in zip(
        plain.param_groups, state_dict["param_groups"], saved["groups"], strict=True
    ):
        packed.update({key: value for key, value in settings.items() if key in packed})
        for param, index in zip(group["params"], packed["params"], strict=True):
            state_dict["state"][index] = _state(checkpoint, names[param], saved["state"])
    optimizer.load_state_dict(state_dict)
    scheduler.load_state_dict(checkpoint.common["scheduler"]["state"])
    with torch.no_grad():  # transformers' files have no master weights.
        for param, name in names.items():
            if name in checkpoint.weights and param.numel() > 0:
                param.copy_(torch.cat(list(checkpoint.chunks(name, param.dtype))).view_as(param))
    load_frozen_adapters(model, directory)


def _difference(
    common: dict[str, Any], names: dict[nn.Parameter, str], optimizer: Optimizer, scheduler: Any
) -> str:
    saved = common.get("optimizer")
    if not saved or saved.get("type") or not is_fused(optimizer):
        return "only the state of Adam, AdamW or SGD loads without one"
    if saved["state"] != list(state_keys(optimizer)):
        return f"its optimizer was not {type(optimizer).__name__}"
    if not all(group.get("bias_correction", True) for group in saved["groups"]):
        return "its Adam had no bias correction"
    members = [{names.get(param) for param in group["params"]} for group in optimizer.param_groups]
    if members != [set(group) for group in saved["members"]]:
        return "its optimizer had other parameter groups"
    if (kind := common.get("scheduler", {}).get("type")) != type(scheduler).__name__:
        return f"its scheduler was {kind}, and not {type(scheduler).__name__}"
    return ""


def _state(checkpoint: OpenCheckpoint, name: str, keys: list[str]) -> dict[str, torch.Tensor]:
    if not (steps := checkpoint.weights[name].steps):
        return {}
    stored = {key: moment + name for key, moment in zip(keys, MOMENTS, strict=False)}
    state = {key: checkpoint.read(at) for key, at in stored.items() if at in checkpoint.arrays}
    return state | ({"step": torch.tensor(float(steps))} if "exp_avg" in keys else {})
