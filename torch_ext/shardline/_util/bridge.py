"""Converts options and tensors to and from the forms that the C++ engine takes."""

import enum
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack


class ParamType(enum.Enum):
    """ParamSpec.Type in zero/layout/options.proto."""

    FLOAT32 = torch.float32
    BFLOAT16 = torch.bfloat16
    FLOAT16 = torch.float16


PARAM_DTYPES = tuple(member.value for member in ParamType)


def to_capsule(tensor: torch.Tensor) -> Any:
    """Shares the memory of a contiguous tensor, and of a copy of any other."""
    return to_dlpack(tensor.detach().contiguous())


def from_capsule(capsule: Any, dtype: torch.dtype) -> torch.Tensor:
    """A flat tensor that keeps the engine's memory alive."""
    return from_dlpack(capsule).view(dtype)


def for_user(capsule: Any, dtype: torch.dtype) -> torch.Tensor:
    """The same for a copy that the engine has made for the user's code.

    On a GPU it is in memory that torch knows as its own, as `record_stream` and CUDA IPC need.
    """
    tensor = from_capsule(capsule, dtype)
    return tensor if tensor.is_cpu else tensor.clone()


class EventKind(enum.Enum):
    """Trace.Event.Kind in zero/layout/plan.proto."""

    USE = enum.auto()
    GRADIENT = enum.auto()
    BACKWARD = enum.auto()


def text_proto(message: Mapping[str, Any]) -> str:
    """Protobuf's text format. It spares the wheel a dependency on Python's Protobuf."""
    return " ".join(f"{name}: {_text(value)}" for name, value in message.items())


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{{text_proto(value)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, str):
        return '"' + "".join(f"\\{byte:03o}" for byte in value.encode()) + '"'
    return value.name if isinstance(value, enum.Enum) else repr(value)
