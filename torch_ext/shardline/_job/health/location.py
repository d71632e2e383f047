"""Reads off the main thread's stack where the program is."""

import os
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch
import torch.distributed as dist

_OWN = f"{Path(__file__).parents[2]}{os.sep}"
_LIBRARIES = (_OWN, os.path.dirname(torch.__file__) + os.sep, "<frozen")
_STANDARD = os.path.dirname(threading.__file__) + os.sep
_UNDER_A_COLLECTIVE = (f"{_OWN}_backend{os.sep}", f"{_OWN}_job{os.sep}", threading.__file__)
_COLLECTIVES = dist.distributed_c10d.__file__
_DISTRIBUTED = os.path.dirname(dist.__file__) + os.sep
_DISPATCHER = torch._ops.__file__


class Location(NamedTuple):
    # The program's own innermost line, as in "train.py:12 in main".
    line: str = ""
    # As in "torch.distributed.barrier", if it is in a collective of the default group.
    collective: str = ""
    # The same for any call of torch.distributed that may wait for other ranks, in any group.
    wait: str = ""


def locate() -> Location:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_code.co_filename.startswith(_UNDER_A_COLLECTIVE):
        frame = frame.f_back
    collective = _collective(frame) if frame else ""
    wait = _wait(frame)
    while frame and _is_library(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return Location("", collective, wait)
    code = frame.f_code
    line = f"{os.path.basename(code.co_filename)}:{frame.f_lineno} in {code.co_name}"
    return Location(line.encode("ascii", "backslashreplace").decode(), collective, wait)


def _is_library(path: str) -> bool:
    return path.startswith(_LIBRARIES) or (path.startswith(_STANDARD) and "-packages" not in path)


def _wait(frame: FrameType | None) -> str:
    while frame and frame.f_code.co_filename == _DISPATCHER:
        frame = frame.f_back
    if frame is None or not (path := frame.f_code.co_filename).startswith(_DISTRIBUTED):
        return ""
    name = frame.f_code.co_name
    return f"torch.distributed.{name}" if path == _COLLECTIVES or "wait" in name else ""


def _collective(frame: FrameType) -> str:
    name = frame.f_code.co_name
    if frame.f_code.co_filename != _COLLECTIVES or "send" in name or "recv" in name:
        return ""
    group = frame.f_locals.get("group", False)
    return f"torch.distributed.{name}" if group is None or group is dist.group.WORLD else ""
