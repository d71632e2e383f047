"""The scenarios that need only torch. Each runs on every rank, and says how close it came.

They use the public interface as a script does: the default process group is init_distributed's,
models are built on the CPU, and torch has no default device.
"""

import dataclasses
import datetime
import json
import os
import signal
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import shardline
from shardline._doctor.model import MICRO_BATCHES, ROWS, LanguageModel, texts
from shardline._doctor.reference import (
    CLIP,
    EPSILON,
    RATE,
    STEPS,
    History,
    MismatchError,
    Reference,
)
from shardline._job.gpu import unusable_accelerator

Engine = shardline.DeepSpeedEngine

# As a script's global variables.
_left_at_exit: list[Engine] = []


@dataclasses.dataclass(frozen=True)
class Setting:
    own_directory: Path
    # Rank 0 has made it, in the directory that the user has named. Other hosts may not see it.
    shared_directory: Path
    timeout_s: float


def own_device() -> torch.device:
    return torch.device(shardline.get_accelerator().current_device_name())


def sharding(stage: int, **zero: Any) -> dict[str, Any]:
    """Makes a small model take the paths of a large one, even on one rank or on the CPU."""
    sizes = {"reduce_bucket_size": 30_000, "stage3_param_persistence_threshold": 0}
    return {
        "zero_optimization": {"stage": stage, **(sizes if stage == 3 else {}), **zero},
        "shardline": {"share_memory": False},
    }


def make_config(stage: int, bf16: bool = False, **zero: Any) -> dict[str, Any]:
    adamw = {"lr": RATE, "eps": EPSILON, "weight_decay": 0}
    return sharding(stage, **zero) | {
        "train_micro_batch_size_per_gpu": ROWS,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": CLIP,
        "optimizer": {"type": "AdamW", "params": adamw},
        "bf16": {"enabled": bf16},
    }


def _own_batches() -> Iterable[torch.Tensor]:
    return texts().chunk(dist.get_world_size())[dist.get_rank()].chunk(MICRO_BATCHES)


def _train(engine: Engine, steps: int, history: History, loader: Any = None) -> None:
    for _ in range(steps):
        total = torch.zeros((), device=engine.device)
        for batch in loader or _own_batches():
            tokens = batch.to(engine.device)
            loss = engine(tokens, tokens).loss
            engine.backward(loss)
            engine.step()
            total += loss.detach()
        dist.all_reduce(total)
        history.losses.append(total.item() / MICRO_BATCHES / dist.get_world_size())
        history.norms.append(float(engine.get_global_grad_norm() or 0))


def finish(engine: Engine) -> dict[str, Any]:
    """Destroys the engine, and returns its trained weights."""
    if engine.device != own_device():
        raise MismatchError(f"the engine ran on {engine.device}, and not on {own_device()}")
    trained = [(name, p) for name, p in engine.module.named_parameters() if p.requires_grad]
    weights = {name: shardline.utils.safe_get_full_fp32_param(p) for name, p in trained}
    engine.destroy()
    return weights


def compare(model: nn.Module, config: dict[str, Any], with_loader: bool = False) -> str:
    """Trains `model`, which must behave as `LanguageModel()` does."""
    data = list(texts()) if with_loader else None
    engine, _, loader, _ = shardline.initialize(model=model, config=config, training_data=data)
    _train(engine, STEPS, history := History(), loader)
    weights = finish(engine)
    dtype = torch.bfloat16 if config["bf16"]["enabled"] else torch.float32
    return Reference(LanguageModel(), own_device(), dtype).judge(history, weights)


def start(setting: Setting) -> str:
    if problem := unusable_accelerator():
        raise MismatchError(f"{problem}. To check the CPU instead, set DS_ACCELERATOR=cpu")
    torch.set_float32_matmul_precision("highest")  # Some containers turn TF32 on.
    timeout = datetime.timedelta(seconds=setting.timeout_s)
    shardline.init_distributed(verbose=False, timeout=timeout)
    size = dist.get_world_size()
    total = torch.tensor(dist.get_rank() + 1, device=own_device())
    dist.all_reduce(total)
    if total.item() != size * (size + 1) // 2:
        raise MismatchError(f"the sum of the numbers from 1 to {size} came out as {total.item()}")
    interface = os.environ.get("GLOO_SOCKET_IFNAME")
    result = f"{size} rank(s) on {own_device().type}, over {dist.get_backend()}"
    return f"{result}, with Gloo on {interface}" if interface else result


def stage3(_: Setting) -> str:
    return compare(LanguageModel(), make_config(3, bf16=True))


def stage2(_: Setting) -> str:
    return compare(LanguageModel(), make_config(2, bf16=True))


def stage1(_: Setting) -> str:
    return compare(LanguageModel(), make_config(1), with_loader=True)


def zero_init(_: Setting) -> str:
    with shardline.zero.Init(config_dict_or_path=make_config(3)):
        model = LanguageModel()
    return compare(model, make_config(3))


def _write_safetensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    """For fp32 tensors. The package safetensors need not be installed."""
    header, data = {}, b""
    for name, tensor in tensors.items():
        span = [len(data), len(data) + tensor.nbytes]
        header[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": span}
        data += struct.pack(f"<{tensor.numel()}f", *tensor.flatten().tolist())
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def safetensors(setting: Setting) -> str:
    path = setting.shared_directory / "model.safetensors"
    if dist.get_rank() == 0:  # No other rank reads it.
        _write_safetensors(LanguageModel().state_dict(), path)
    with shardline.zero.Init(config_dict_or_path=make_config(3)):
        model = LanguageModel(seed=1)
    shardline.zero.load_safetensors(model, path)
    return compare(model, make_config(3))


def checkpoint(setting: Setting) -> str:
    directory, history = setting.shared_directory / "checkpoints", History()
    engine = shardline.initialize(model=LanguageModel(), config=make_config(3))[0]
    _train(engine, STEPS // 2, history)
    engine.save_checkpoint(directory)
    engine.destroy()
    engine = shardline.initialize(model=LanguageModel(seed=1), config=make_config(2))[0]
    engine.load_checkpoint(directory)
    _train(engine, STEPS - engine.global_steps, history)
    weights = finish(engine)
    return Reference(LanguageModel(), own_device()).judge(history, weights)


def _offloaded(**place: str) -> str:
    return compare(LanguageModel(), make_config(3, offload_optimizer=place, offload_param=place))


def host_offload(_: Setting) -> str:
    return _offloaded(device="cpu")


def disk_offload(setting: Setting) -> str:
    # Swap files have no name, so the directory need not be shared, and nothing stays in it.
    return _offloaded(device="nvme", nvme_path=str(setting.shared_directory.parent))


def killed_rank(_: Setting) -> str:
    """The last rank dies in the middle of a step. The others must raise, and so never return."""
    engine = shardline.initialize(model=LanguageModel(), config=make_config(3))[0]
    _train(engine, STEPS, History())
    tokens = texts()[:ROWS].to(engine.device)
    for _step in range(STEPS):
        loss = engine(tokens, tokens).loss
        if dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        engine.backward(loss)
        loss.item()  # A script that logs its loss waits for the GPU outside the engine.
        engine.step()
    raise SystemExit("training went on without the killed rank")


def plain_exit(_: Setting) -> str:
    """The last update is still queued, and the engine and the process group still exist."""
    engine = shardline.initialize(model=LanguageModel(), config=make_config(3))[0]
    _left_at_exit.append(engine)
    for tokens in texts()[: ROWS * MICRO_BATCHES].to(engine.device).chunk(MICRO_BATCHES):
        engine.backward(engine(tokens, tokens).loss)
        engine.step()
    return ""
