"""Trains in plain PyTorch, and judges another run by that."""

import copy
import dataclasses
from collections.abc import Mapping

import torch
from torch import nn

from shardline._doctor.model import texts

STEPS = 4
CLIP = 0.5
# With a smaller epsilon, Adam turns the rounding of a tiny gradient into a whole step.
RATE, EPSILON = 3e-3, 1e-3

# The most by which losses, gradient norms and the weights' changes may differ, relatively.
_TOLERANCES = {torch.float32: (1e-4, 1e-3, 1e-2), torch.bfloat16: (1e-2, 5e-2, 1.5e-1)}


class MismatchError(Exception):
    """The message says all, so the report leaves out its traceback."""


@dataclasses.dataclass
class History:
    """A number for each step."""

    losses: list[float] = dataclasses.field(default_factory=list)
    norms: list[float] = dataclasses.field(default_factory=list)


class Reference:
    """One process's run on the batches of all ranks, with fp32 master weights. Takes `model`."""

    def __init__(
        self, model: nn.Module, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> None:
        self._tolerances = _TOLERANCES[dtype]
        self._history = History()
        weights = {name: p for name, p in model.to(device).named_parameters() if p.requires_grad}
        for weight in weights.values():
            weight.data = weight.data.to(dtype)
        self._start = {name: weight.detach().float().clone() for name, weight in weights.items()}
        self._masters = copy.deepcopy(self._start)
        masters = list(self._masters.values())
        optimizer = torch.optim.AdamW(masters, RATE, eps=EPSILON, weight_decay=0)
        tokens = texts().to(device)
        for _ in range(STEPS):
            loss = model(input_ids=tokens, labels=tokens).loss
            gradients = torch.autograd.grad(loss, list(weights.values()))
            for master, gradient in zip(masters, gradients, strict=True):
                master.grad = gradient.float()
            self._history.losses.append(loss.item())
            self._history.norms.append(nn.utils.clip_grad_norm_(masters, CLIP).item())
            optimizer.step()
            for weight, master in zip(weights.values(), masters, strict=True):
                weight.data.copy_(master)

    def judge(self, history: History, weights: Mapping[str, torch.Tensor]) -> str:
        """Says how close the run came, or raises MismatchError."""
        for_losses, for_norms, for_weights = self._tolerances
        loss_gap = _gap("losses", history.losses, self._history.losses, for_losses)
        _gap("gradient norms", history.norms, self._history.norms, for_norms)
        gaps = []
        for name, master in self._masters.items():
            error = (weights[name].to(master.device) - master).norm()
            gaps.append((error / (master - self._start[name]).norm()).item())
            if not gaps[-1] <= for_weights:
                raise MismatchError(
                    f"{name} differs from plain PyTorch's by {gaps[-1]:.1e} of its change in "
                    f"training, and {for_weights:g} is allowed"
                )
        return f"losses within {loss_gap:.0e}, updates within {max(gaps):.0e}"


def _gap(what: str, found: list[float], expected: list[float], most: float) -> float:
    gaps = [abs(a / b - 1) for a, b in zip(found, expected, strict=False)]
    if len(found) != len(expected) or not all(gap <= most for gap in gaps):
        ours, plain = (" ".join(f"{x:.6g}" for x in values) for values in (found, expected))
        raise MismatchError(f"the {what} are {ours}, but in plain PyTorch {plain}")
    return max(gaps)
