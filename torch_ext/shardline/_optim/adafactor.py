"""The fused update of torch's Adafactor and of transformers'.

The state is small, so every rank has all of it, in the optimizer's own tensors. The engine advances
those from its shards, as core/kernels/adafactor_job.h describes, and leaves the new weights where
an optimizer's own step would.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from shardline._native import AdafactorRule
from shardline._optim.optimizers import needs_whole_error, stepper
from shardline._optim.parts import Part
from shardline._optim.state_stores import OwnStore
from shardline._optim.state_view import Entry
from shardline._optim.torch_update import TorchUpdate
from shardline._params.handle import ParamHandle
from shardline._params.partitioned_tensor import PartitionedTensor
from shardline._runtime.edits import digest_of
from shardline._runtime.runtime import Runtime
from shardline._util.bridge import to_capsule
from shardline._util.checksum import checksums

_Group = dict[str, Any]
_Shapes = dict[str, tuple[int, ...]]
# What transformers' step calls, and a subclass may replace.
_HELPERS = ("_get_lr", "_get_options", "_rms", "_approx_sq_grad")
# State of more floats than this, and than this share of the weights, is too much for every rank.
FEW_FACTORS, _SMALL_SHARE = 1 << 20, 1 / 4


def _torch_shapes(shape: tuple[int, ...]) -> _Shapes:
    if len(shape) < 2:
        return {"variance": shape}
    return {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, shape[-1])}


def _torch_rule(group: _Group, step: float, scale: float) -> AdafactorRule:
    lr, (least, least_rms) = float(group["lr"]), group["eps"]
    least = torch.finfo(torch.float32).eps if least is None else least
    return AdafactorRule(
        gradient_scale=-scale if group["maximize"] else scale,
        intake=step ** group["beta2_decay"],
        epsilon=0,
        least_mean=least,
        most_gain=1 / least if least else math.inf,
        clip=group["d"],
        rate=min(lr, step**-0.5),
        least_rms=least_rms,
        shrink=1 - lr * group["weight_decay"],
        decay=0,
        relative=True,
    )


def _transformers_shapes(shape: tuple[int, ...]) -> _Shapes:
    if len(shape) < 2:
        return {"exp_avg_sq": shape}
    return {"exp_avg_sq_row": shape[:-1], "exp_avg_sq_col": (*shape[:-2], shape[-1])}


def _transformers_rule(group: _Group, step: float, scale: float) -> AdafactorRule:
    if group["beta1"] is not None:
        raise ValueError(
            "Adafactor's fused update has no 'beta1'. To turn that on in mid-run, start with "
            'the setting `optimizer_needs` at "tensors"'
        )
    rate = group["lr"]
    if group["relative_step"]:
        rate = min(1e-6 * step if group["warmup_init"] else 1e-2, step**-0.5)
    return AdafactorRule(
        gradient_scale=scale,
        intake=step ** group["decay_rate"],
        epsilon=group["eps"][0],
        least_mean=0,
        most_gain=math.inf,
        clip=group["clip_threshold"],
        rate=float(rate),
        least_rms=group["eps"][1],
        shrink=1,
        decay=group["weight_decay"],
        relative=bool(group["scale_parameter"]),
    )


@dataclasses.dataclass(frozen=True)
class _Variant:
    shapes: Callable[[tuple[int, ...]], _Shapes]  # Of the rows' factors, and of the columns'.
    rule: Callable[[_Group, float, float], AdafactorRule]  # For a step, and the gradient's scale.
    first_count: Callable[[], Any]
    keeps_rms: bool


_VARIANTS = {
    ("torch", "Adafactor"): _Variant(
        _torch_shapes,
        _torch_rule,
        lambda: torch.zeros((), dtype=torch.float32, device="cpu"),
        keeps_rms=False,
    ),
    ("transformers", "Adafactor"): _Variant(
        _transformers_shapes, _transformers_rule, int, keeps_rms=True
    ),
}


def is_factored(optimizer: Optimizer, runtime: Runtime) -> bool:
    """Whether a FactoredUpdate can take the place of its `step`."""
    if stepper(optimizer) not in _VARIANTS or "state" not in vars(optimizer):
        return False
    helpers = [getattr(optimizer, name) for name in _HELPERS if hasattr(optimizer, name)]
    return (
        not (runtime.options.reproducible or runtime.options.optimizer_needs)
        and all(group.get("beta1") is None for group in optimizer.param_groups)
        and all(getattr(h, "__module__", "").startswith("transformers.") for h in helpers)
        and _has_small_state(optimizer)
    )


def _has_small_state(optimizer: Optimizer) -> bool:
    """A convolution's is about as large as its weight, since only the kernel is factored."""
    shapes = [tuple(param.shape) for group in optimizer.param_groups for param in group["params"]]
    factors = sum(math.prod(factor) for shape in shapes for factor in _torch_shapes(shape).values())
    return factors <= max(FEW_FACTORS, _SMALL_SHARE * sum(map(math.prod, shapes)))


class WholeStore(OwnStore):
    """Every rank has all of the state, so one may look at it alone."""

    def __init__(self, runtime: Runtime, variant: _Variant) -> None:
        super().__init__(runtime.device)
        self._runtime, self._variant = runtime, variant
        self._shown: dict[ParamHandle, int] = {}  # The digest of each entry, as it was shown.

    def show(self, handle: ParamHandle, entry: Entry) -> None:
        entry.clear()
        entry |= self.entries.get(handle, {})
        self._shown[handle] = _digest(entry)

    def check(self, handle: ParamHandle, entry: Entry) -> None:
        name, shapes = _name(handle), self._variant.shapes(tuple(handle.shape))
        absent = [key for key in ("step", *shapes) if entry.get(key) is None]
        if len(absent) > len(shapes):
            return
        if absent:
            raise ValueError(f"{name} lacks {absent[0]!r}. To start anew, delete its whole entry")
        for key, shape in shapes.items():
            if not torch.is_tensor(entry[key]) or entry[key].shape != shape:
                raise ValueError(f"{key!r} in {name} must be a tensor of the shape {list(shape)}")
        if not (step := float(entry["step"])) >= 0:
            raise ValueError(f"'step' in {name} must be a count, not {step}")

    def take(self, entries: dict[ParamHandle, Entry]) -> None:
        for handle, entry in entries.items():
            self.check(handle, entry)
        for handle, entry in entries.items():
            for key, value in entry.items():
                if isinstance(value, PartitionedTensor):
                    entry[key] = value.clone()
            if (digest := _digest(entry)) != self._shown.get(handle, _digest({})):
                self._runtime.edits.note(_name(handle), digest)
            self.entries[handle] = dict(entry)

    def restore(self, entries: dict[ParamHandle, Entry]) -> None:
        self.entries |= entries


def _name(handle: ParamHandle) -> str:
    return f"the optimizer state of {handle.label}"


def _digest(entry: Entry) -> int:
    numbers = [value for value in entry.values() if isinstance(value, int | float)]
    return digest_of(list(entry), numbers, checksums(filter(torch.is_tensor, entry.values())))


class FactoredUpdate(TorchUpdate):
    """A checkpoint has its state as it has that of an own step on whole tensors."""

    def __init__(self, optimizer: Optimizer, runtime: Runtime, is_split: bool) -> None:
        super().__init__(optimizer, runtime, False, is_split)
        self.needs, self.device = "tensors", runtime.device
        self._variant = _VARIANTS[stepper(optimizer)]
        self._compared = sorted(optimizer.defaults)  # Each rank advances its copy of the state.
        self.store = WholeStore(runtime, self._variant)

    def add(self, handle: ParamHandle) -> None:
        """Every rank loads the parameter's state, and its owner saves that."""
        if handle.distribution or handle.region:
            raise needs_whole_error(self._optimizer, handle.name, self._runtime.options)
        owner = handle.index % self._runtime.ranks
        self.parts[handle] = Part(False, 0, handle.shape.numel(), list(handle.shape), owner)

    def run(self, members: list[list[ParamHandle]], present: set[int], scale: float) -> None:
        """Collective. Replaces the gradients by the new weights, as `stepping` does."""
        params, entries = [], {}
        with contextlib.ExitStack() as lent, torch.inference_mode(False):
            for group, handles in zip(self._optimizer.param_groups, members, strict=True):
                for handle in (handle for handle in handles if handle.index in present):
                    entries[handle] = entry = self.store.entries.setdefault(handle, {})
                    params.append(self._param(handle, entry, group, scale))
                    if owner := handle.owner():
                        lent.enter_context(owner.lent(handle))
            with self._spoiled_by_failure() as replaced:
                replaced.extend(entries)
                self._native.step_adafactor(params)
        for entry in entries.values():
            entry["step"] += 1

    def _param(self, handle: ParamHandle, entry: Entry, group: _Group, scale: float) -> Any:
        """An AdafactorParam of zero/adafactor.h. It creates the state that `entry` lacks."""
        variant, shape = self._variant, tuple(handle.shape)
        if entry.get("step") is None:
            entry["step"] = variant.first_count()
        factors = [self._shared(entry, *named) for named in variant.shapes(shape).items()]
        rms = self._shared(entry, "RMS", ()) if variant.keeps_rms else None
        rule = variant.rule(group, float(entry["step"]) + 1, scale)
        if len(shape) < 2:
            return handle.index, rule, math.prod(shape), 1, factors[0], None, rms
        return handle.index, rule, *shape[-2:], *factors, rms

    def _shared(self, entry: Entry, key: str, shape: tuple[int, ...]) -> Any:
        """The memory of a tensor in `entry`, which it first makes one that the engine can write."""
        if torch.is_tensor(value := entry.get(key)) and value.shape == shape:
            entry[key] = value.to(self.device, torch.float32).contiguous()
        else:
            entry[key] = torch.zeros(shape, dtype=torch.float32, device=self.device)
        return to_capsule(entry[key])
