"""Chooses between the CPU and a GPU, and lends the engine torch's side of a GPU."""

import contextlib
import glob
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.dlpack import to_dlpack

from shardline import _native
from shardline._options import Options

_GPU_FILES = "/dev/nvidia[0-9]*"


class Gpu:
    """torch_ext/python_gpu.h uses it. `reason` says who asked for it."""

    driver = "libcuda.so.1"
    nccl = "libnccl.so.2"
    cpu_remedy = "To train on the CPU, ask for no GPU and set DS_ACCELERATOR=cpu"

    def __init__(self, index: int, reason: str) -> None:
        require_gpu(index, reason, self.cpu_remedy)
        self.index = index
        self.device = torch.device("cuda", index)
        torch.cuda.set_device(index)

    def identity(self) -> str:
        """NCCL refuses two ranks with the same one."""
        card = torch.cuda.get_device_properties(self.index).uuid
        return f"{card} {os.environ.get('NCCL_HOSTID', '')}"

    def current_stream(self) -> int:
        """Each call of the engine asks, so it does without a `torch.cuda.Stream`."""
        return int(torch._C._cuda_getCurrentRawStream(self.index))

    def memory_counters(self) -> dict[str, int]:
        """The bytes in torch's tensors: "current", "peak", and "allocated" in all."""
        if not (counters := torch.cuda.memory_stats_as_nested_dict(self.index)):
            return {"current": 0, "peak": 0, "allocated": 0}  # CUDA has not started.
        return dict(counters["allocated_bytes"]["all"])

    def usable_bytes(self) -> int:
        """What torch could still give out."""
        free = torch.cuda.mem_get_info(self.index)[0] + torch.cuda.memory_reserved(self.index)
        return int(free - torch.cuda.memory_allocated(self.index))

    def allocate(self, size: int) -> Any:
        return to_dlpack(torch.empty(size, dtype=torch.uint8, device=self.device))


def require_gpu(index: int, reason: str, remedy: str) -> None:
    """Raises ValueError with all that is missing."""
    if missing := _lacks(index):
        raise ValueError(f"{reason}, but {missing}. {remedy}")


def _lacks(index: int) -> str:
    missing = [problem] if (problem := _native.check_gpu(Gpu.driver, index)) else []
    if torch.version.cuda is None:
        missing.append(f"torch {torch.__version__} is built without CUDA")
    elif not missing and not torch.cuda.is_available():
        missing.append(f"torch's CUDA {torch.version.cuda} does not start on this driver")
    return "; and ".join(missing)


def choose_gpu(model: nn.Module, options: Options) -> Gpu | None:
    """As in DeepSpeed, a GPU is used wherever there is one, unless the settings say otherwise."""
    tensors = (*model.named_parameters(), *model.named_buffers())
    name, placed = next(((n, t.device) for n, t in tensors if t.is_cuda), ("", None))
    transport = options.transport
    by_transport = {"auto": None, "nccl": "cuda"}.get(transport, "cpu")
    requests = {
        f"{options.name('transport')} is {transport!r}": by_transport,
        f"{options.name('share_memory')} is true": options.share_memory and "cpu",
        f"DS_ACCELERATOR is {_accelerator()!r}": _accelerator(),
        f"{name!r} is on {placed}": placed and "cuda",
    }
    for_cpu, for_gpu = (
        next((reason for reason, wanted in requests.items() if wanted == kind), None)
        for kind in ("cpu", "cuda")
    )
    if for_cpu and for_gpu:
        raise ValueError(f"{for_cpu}, which needs the CPU, but {for_gpu}, which needs a GPU")
    if for_gpu:
        return Gpu(_index(placed), f"{for_gpu}, which needs a GPU")
    if not for_cpu and gpu_by_default():
        return Gpu(_index(None), "torch sees a GPU and DS_ACCELERATOR is not 'cpu'")
    if not for_cpu and (problem := unusable_accelerator()):
        raise ValueError(f"{problem}. To train on the CPU instead, set DS_ACCELERATOR=cpu")
    return None


def pick_gpu() -> None:
    """Makes the rank's GPU torch's current one, so that "cuda" means it before `initialize` too."""
    # The job may yet train on the CPU. If it does not, `choose_gpu` reports what is wrong.
    with contextlib.suppress(RuntimeError, ValueError):
        wanted = gpu_by_default() and "LOCAL_RANK" in os.environ
        if wanted and 0 <= (index := _index(None)) < torch.cuda.device_count():
            torch.cuda.set_device(index)


def gpu_by_default() -> bool:
    return _accelerator() != "cpu" and torch.version.cuda is not None and torch.cuda.is_available()


def unusable_accelerator() -> str | None:
    """Why this process cannot train on the accelerator that it seems meant for, if it has one."""
    if _accelerator() == "cpu" or gpu_by_default():
        return None
    version, supported = f"torch {torch.__version__}", "Shardline supports only NVIDIA's GPUs"
    if torch.version.hip is not None:
        return f"{version} is built for ROCm, but {supported}"
    kind = getattr(torch.accelerator.current_accelerator(check_available=True), "type", "cuda")
    if kind != "cuda":
        return f"torch has an accelerator of type {kind!r}, but {supported}"
    # Those are the usual ways to hide the GPUs, and the last is Slurm's.
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    if hidden or not any(os.access(path, os.R_OK | os.W_OK) for path in glob.glob(_GPU_FILES)):
        return None
    return f"this machine has an NVIDIA GPU, but {_lacks(0) or 'torch cannot use it'}"


def _accelerator() -> str | None:
    name = os.environ.get("DS_ACCELERATOR") or None
    if name not in (None, "cpu", "cuda"):
        raise ValueError(f"DS_ACCELERATOR is {name!r}, and only 'cpu' and 'cuda' are supported")
    return name


def _index(placed: torch.device | None) -> int:
    if torch.cuda.is_initialized() and (chosen := torch.cuda.current_device()) != 0:
        return int(chosen)
    # A bare `model.cuda()` puts every rank's model on GPU 0, so LOCAL_RANK takes precedence.
    if dist.get_world_size() > 1 and (local := _native.integer_variable("LOCAL_RANK")) is not None:
        # Some launchers show each rank only its own GPU.
        return 0 if torch.cuda.device_count() == 1 else local
    return placed.index if placed else 0
