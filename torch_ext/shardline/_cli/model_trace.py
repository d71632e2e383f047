"""Traces a forward and backward pass of a Hugging Face model on tensors that have no memory."""

import dataclasses
import enum
import warnings
import weakref
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from shardline._cli.hardware import Hardware
from shardline._cli.model_build import Lora, build
from shardline._options import Leaves
from shardline._params.units import find_units
from shardline._util.bridge import ParamType

aten = torch.ops.aten

# The multiplications of a query's size by the keys, for attention that is causal.
_ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu: (0, 2),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (1, 5),
}

_POSITIONS = ("wpe", "position_embeddings", "embed_positions")


class _Kind(enum.Enum):
    """Trace.Event.Kind in zero/layout/plan.proto."""

    USE = enum.auto()
    GRADIENT = enum.auto()
    BACKWARD = enum.auto()


@dataclasses.dataclass(frozen=True)
class Traced:
    """ParamSpec and Trace messages."""

    params: list[dict[str, Any]]
    trace: dict[str, Any]


class _Recorder(TorchDispatchMode):
    """An operator takes as long as its arithmetic or its memory traffic, whichever is longer."""

    def __init__(self, params: list[torch.nn.Parameter], flops: float, memory_rate: float) -> None:
        super().__init__()
        self._weights = {param.untyped_storage()._cdata: i for i, param in enumerate(params)}
        self._flops, self._memory_rate = flops, memory_rate
        self._live: set[int] = set()
        self._bytes = self.peak_bytes = 0
        self.events: list[dict[str, Any]] = []
        self.seconds = 0.0

    def note(self, kind: _Kind, index: int) -> None:
        self.events.append({"kind": kind, "param": index, "seconds": self.seconds})
        self.seconds = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view or func.namespace == "prim" or func is aten._unsafe_view.default:
            return result
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        for tensor in inputs:
            if (index := self._weights.get(tensor.untyped_storage()._cdata)) is not None:
                self.note(_Kind.USE, index)
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if storage._cdata not in self._live and storage._cdata not in self._weights:
                self._live.add(storage._cdata)
                self._bytes += storage.nbytes()
                weakref.finalize(storage, self._free, storage._cdata, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self._bytes)

        moved = outputs * 2 if func is aten.embedding.default else inputs + outputs
        traffic = sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in moved)
        flops = _count_flops(func.overloadpacket, args, kwargs or {}, result)
        self.seconds += max(flops / self._flops, traffic / self._memory_rate)
        return result

    def _free(self, key: int, size: int) -> None:
        self._live.discard(key)
        self._bytes -= size


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _count_flops(packet: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    if packet in _ATTENTION:
        first, products = _ATTENTION[packet]
        return int(products * args[first].numel() * args[first + 1].shape[-2])
    return (
        int(flop_registry[packet](*args, **kwargs, out_val=result))
        if packet in flop_registry
        else 0
    )


def trace_model(
    path: Path,
    lora: Lora | None,
    shape: tuple[int, int],
    dtype: torch.dtype,
    checkpointing: bool,
    hardware: Hardware,
) -> Traced:
    """`path` is a config.json or its directory. `shape` is a micro-batch's, in tokens."""
    try:
        return _trace(build(path, dtype, lora), shape, dtype, checkpointing, hardware)
    except Exception as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise ValueError(f"cannot trace the model of {str(path)!r}: {reason}") from error


def _trace(
    model: Any, shape: tuple[int, int], dtype: torch.dtype, checkpointing: bool, hardware: Hardware
) -> Traced:
    for name, module in model.named_modules():
        is_table = isinstance(module, torch.nn.Embedding)
        if is_table and name.endswith(_POSITIONS) and module.num_embeddings < shape[1]:
            raise ValueError(f"it has only {module.num_embeddings} positions")
    model.train()
    if checkpointing:
        with warnings.catch_warnings(action="ignore"):  # Only newer releases have its new name.
            model.gradient_checkpointing_enable({"use_reentrant": False})
    # On the meta device attention would take its plain form, which saves far more.
    with FakeTensorMode():
        twins: dict[torch.Tensor, torch.Tensor] = {}
        for module in model.modules():
            for table in (module._parameters, module._buffers):
                for name, old in table.items():
                    if old is not None and old not in twins:
                        new = torch.empty(old.shape, dtype=old.dtype)
                        is_param = table is module._parameters
                        twins[old] = torch.nn.Parameter(new, old.requires_grad) if is_param else new
                    table[name] = twins.get(old)
        named = dict(model.named_parameters())
        flops = hardware.fp32_flops if dtype == torch.float32 else hardware.flops
        recorder = _Recorder(list(named.values()), flops, hardware.memory_rate)

        def take(param: torch.Tensor, index: int) -> None:
            recorder.note(_Kind.GRADIENT, index)
            param.grad = None

        for index, param in enumerate(named.values()):
            if param.requires_grad:
                param.register_post_accumulate_grad_hook(lambda p, index=index: take(p, index))
        tokens = torch.zeros(shape, dtype=torch.int64)
        with recorder:
            loss = model(input_ids=tokens, labels=tokens).loss
            recorder.note(_Kind.BACKWARD, 0)
            loss.backward()
    units = find_units(model, Leaves()).of_params
    params = [
        {
            "name": name,
            "type": ParamType(param.dtype),
            "numel": param.numel(),
            "trainable": param.requires_grad,
            "unit": units[id(param)],
        }
        for name, param in named.items()
    ]
    trace = {"last_seconds": recorder.seconds, "activation_bytes": recorder.peak_bytes}
    return Traced(params, trace | {"events": recorder.events})
