"""What a bug report should say of a machine."""

import contextlib
import ctypes
import importlib.metadata
import os
import platform
import re
from collections import Counter
from pathlib import Path

import torch

from shardline._doctor.report import shorten
from shardline._job.gpu import gpu_by_default
from shardline._version import __version__

_PACKAGES = ("transformers", "accelerate", "peft", "triton")
_RELEVANT = re.compile(
    r"(TORCH_)?(NCCL|GLOO)_.*|SHARDLINE_TRACE_DIR|DS_ACCELERATOR|FI_PROVIDER|PYTORCH_(CUDA_)?ALLOC_CONF"
    r"|CUDA_(VISIBLE_DEVICES|LAUNCH_BLOCKING|DEVICE_MAX_CONNECTIONS|MODULE_LOADING)"
)
# By its name, or by a URL in its value.
_SECRET = re.compile(r"_KEY|APIKEY|TOKEN|SECRET|(?<!BY)PASS|PWD|CRED|AUTH|://", re.IGNORECASE)


def count_gpus() -> int:
    return torch.cuda.device_count() if gpu_by_default() else 0


def describe() -> dict[str, str]:
    """It creates no CUDA context."""
    versions = [f"Shardline {__version__}", f"torch {torch.__version__}"]
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    system = f"Python {platform.python_version()}, Linux {platform.release()}"
    variables = [
        f"{name}={'(hidden)' if _SECRET.search(f'{name}={value}') else shorten(value)}"
        for name, value in sorted(os.environ.items())
        if _RELEVANT.fullmatch(name)
    ]
    return {
        "Packages": ", ".join(versions),
        "System": f"{system}, {' '.join(platform.libc_ver())}",
        "GPUs": _cards(),
        "CUDA": f"{torch.version.cuda or 'none'}, NCCL {_nccl()}, driver {_driver()}",
        "Variables": " ".join(variables) or "none",
    }


def _cards() -> str:
    try:
        cards = Counter(
            f"{card.name} ({card.total_memory / 2**30:.0f} GiB, sm_{card.major}{card.minor})"
            for card in map(torch.cuda.get_device_properties, range(count_gpus()))
        )
    except RuntimeError as error:
        return f"torch cannot list them: {str(error).splitlines()[0]}"
    return ", ".join(f"{count} x {name}" for name, count in cards.items()) or "none in use"


def _nccl() -> str:
    """That of the loaded library, which need not be the one that torch was built with."""
    number = ctypes.c_int()
    try:
        ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD).ncclGetVersion(ctypes.byref(number))
    except OSError:
        return "not loaded"
    return f"{number.value // 10000}.{number.value // 100 % 100}.{number.value % 100}"


def _driver() -> str:
    """NVIDIA's library has the driver's release in its file's name."""
    maps = Path("/proc/self/maps").read_text(errors="replace")
    found = re.search(r"/libcuda\.so\.([\d.]+)", maps)
    return found[1] if found else "not loaded"
