"""Keeps Dynamo out of code that runs below torch's own functions."""

from typing import Any

import torch


def hide_from_dynamo(function: Any, with_callees: bool = True) -> None:
    """`torch.compiler.disable` would import Dynamo, and slow each call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    below = skip if with_callees else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, below))
