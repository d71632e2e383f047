"""Keeps torch.compile out of the backend's methods, as it stays out of a backend in C++."""

import types
from typing import Any, TypeVar

import torch

T = TypeVar("T", bound=type)


def untraced(cls: T) -> T:
    """Marks the class's own methods as torch.compiler.disable would.

    That function imports Dynamo, which takes seconds, and wraps each call. So this marks the code
    instead, wherever this version of torch allows it.
    """
    frames: Any = torch._C._dynamo.eval_frame
    for name, method in list(vars(cls).items()):
        if not isinstance(method, types.FunctionType):
            continue
        try:
            skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
            frames.set_code_exec_strategy(method.__code__, skip)
            vars(method)["_torchdynamo_disable"] = True
        except AttributeError:
            setattr(cls, name, torch.compiler.disable(method))
    return cls
