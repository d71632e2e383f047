"""Keeps Dynamo out of code that runs below torch's own functions."""

from typing import Any

import torch


def hide_from_dynamo(function: Any) -> None:
    """And all that it calls. `torch.compiler.disable` would import Dynamo, and slow each call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
