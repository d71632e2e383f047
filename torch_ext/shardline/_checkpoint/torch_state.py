"""The state of an optimizer that keeps its own, by parameter name and for any world size."""

import collections
import math
from collections.abc import Iterator
from typing import Any

import torch

from shardline._checkpoint.open_checkpoint import DTYPE_NAMES, OpenCheckpoint, as_array
from shardline._optim.torch_update import Part, TorchUpdate
from shardline._params.handle import ParamHandle

_DOCUMENT, _PIECE = "optimizer/", "optimizer_piece/"


def arrays(
    update: TorchUpdate, handles: dict[str, ParamHandle], rank: int
) -> Iterator[tuple[str, torch.Tensor]]:
    """What this rank stores, by key."""
    for name, handle in handles.items():
        part = update.parts.get(handle)
        if part is None or part.owner != rank or not part.count:
            continue
        described: dict[str, Any] = {"shapes": {}, "values": {}, "on_device": []}
        for key, value in update.optimizer.state.get(part.proxy, {}).items():
            if _is_array(value) and (update.needs != "elements" or value.numel() == part.count):
                whole = handle.shape if update.needs == "elements" else value.shape
                described["shapes"][key] = list(whole)
                yield f"{_PIECE}{part.first}/{key}/{name}", value.reshape(-1)
            else:
                described["values"][key] = value
                described["on_device"] += [key] * (torch.is_tensor(value) and not value.is_cpu)
        if part.first == 0:
            yield _DOCUMENT + name, as_array(described)


def _is_array(value: Any) -> bool:
    return torch.is_tensor(value) and value.dim() > 0 and value.dtype in DTYPE_NAMES


def read(
    update: TorchUpdate, checkpoint: OpenCheckpoint, names: dict[ParamHandle, str]
) -> dict[torch.Tensor, Any]:
    """For the optimizer's `state`. `names` are those in the checkpoint."""
    starts = collections.defaultdict(list)
    for key in checkpoint.arrays:
        if key.startswith(_PIECE):
            first, _, rest = key.removeprefix(_PIECE).partition("/")
            starts[rest].append(int(first))

    def join(rest: str, shape: list[int], part: Part) -> torch.Tensor:
        cut = update.needs == "elements"
        begin, end = (part.first, part.first + part.count) if cut else (0, math.prod(shape))
        pieces = []
        for first in sorted(starts[rest]):
            key = f"{_PIECE}{first}/{rest}"
            low, high = max(begin, first), min(end, first + checkpoint.arrays[key].numel)
            pieces += [checkpoint.read(key, low - first, high - low)] if low < high else []
        return torch.cat(pieces).view(part.shape if cut else shape).to(update.device)

    found: dict[torch.Tensor, Any] = {}
    for handle, name in names.items():
        part = update.parts[handle]
        if part.count and (described := checkpoint.document(_DOCUMENT + name)):
            state = found[part.proxy] = described["values"]
            state |= {key: state[key].to(update.device) for key in described["on_device"]}
            state |= {k: join(f"{k}/{name}", s, part) for k, s in described["shapes"].items()}
    return found
