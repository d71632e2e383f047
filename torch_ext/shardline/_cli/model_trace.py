"""Traces a forward and backward pass of a Hugging Face model on tensors that have no memory."""

import dataclasses
import re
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
from shardline._util.bridge import EventKind, ParamType

aten = torch.ops.aten

# The multiplications of a query's size by the keys, for attention that is causal.
_ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu: (0, 2),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (1, 5),
}

_POSITIONS = ("wpe", "position_embeddings", "embed_positions")
_LAYER = re.compile(r".*?\.\d+\.")


@dataclasses.dataclass(frozen=True)
class Event:
    """As in Trace.Event, with the bytes that the pass holds, and the most since the last event."""

    kind: EventKind
    param: int  # -1 for BACKWARD.
    seconds: float
    backward: bool
    live_bytes: int
    peak_bytes: int


@dataclasses.dataclass(frozen=True)
class Weight:
    spec: dict[str, Any]  # ParamSpec.
    layer: int | None  # In the order of the forward pass.
    shape: tuple[int, ...]
    is_expert: bool


@dataclasses.dataclass(frozen=True)
class Structure:
    """What a mesh divides. Each is 0 if the model has none, or its config does not say."""

    layers: int
    width: int
    heads: int
    key_value_heads: int
    head_width: int
    experts: int
    experts_per_token: int


@dataclasses.dataclass(frozen=True)
class Traced:
    weights: list[Weight]
    events: list[Event]
    # After the last event.
    last_seconds: float
    last_peak_bytes: int
    structure: Structure
    micro_batch_size: int
    sequence_length: int
    element_bytes: int
    recomputes: bool

    @property
    def token_bytes(self) -> int:
        """Of one element for each token of a micro-batch."""
        return self.micro_batch_size * self.sequence_length * self.element_bytes


class _Recorder(TorchDispatchMode):
    """An operator takes as long as its arithmetic or its memory traffic, whichever is longer."""

    def __init__(self, params: list[torch.nn.Parameter], flops: float, memory_rate: float) -> None:
        super().__init__()
        self._weights = {param.untyped_storage()._cdata: i for i, param in enumerate(params)}
        self._flops, self._memory_rate = flops, memory_rate
        self._live: set[int] = set()
        self._bytes = self.peak_bytes = 0
        self._backward = False
        self.events: list[Event] = []
        self.seconds = 0.0

    def note(self, kind: EventKind, index: int) -> None:
        self._backward |= kind is EventKind.BACKWARD
        held = self._bytes, self.peak_bytes
        self.events.append(Event(kind, index, self.seconds, self._backward, *held))
        self.seconds, self.peak_bytes = 0.0, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view or func.namespace == "prim" or func is aten._unsafe_view.default:
            return result
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        for tensor in inputs:
            if (index := self._weights.get(tensor.untyped_storage()._cdata)) is not None:
                self.note(EventKind.USE, index)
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
    if packet is aten._grouped_mm:
        return int(2 * args[0].numel() * args[1].shape[-1])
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
            recorder.note(EventKind.GRADIENT, index)
            param.grad = None

        for index, param in enumerate(named.values()):
            if param.requires_grad:
                param.register_post_accumulate_grad_hook(lambda p, index=index: take(p, index))
        tokens = torch.zeros(shape, dtype=torch.int64)
        with recorder:
            loss = model(input_ids=tokens, labels=tokens).loss
            recorder.note(EventKind.BACKWARD, -1)
            loss.backward()
    weights = _weights(model, named, recorder.events)
    return Traced(
        weights,
        recorder.events,
        recorder.seconds,
        recorder.peak_bytes,
        _structure(model.config.get_text_config(), weights, list(named.values())),
        *shape,
        dtype.itemsize,
        checkpointing,
    )


def _weights(model: Any, named: dict[str, Any], events: list[Event]) -> list[Weight]:
    units = find_units(model, Leaves()).of_params
    prefixes = [found and found[0] for found in map(_LAYER.match, named)]
    used = (prefixes[event.param] for event in events if event.kind is EventKind.USE)
    layers = {prefix: place for place, prefix in enumerate(dict.fromkeys(filter(None, used)))}
    return [
        Weight(
            {
                "name": name,
                "type": ParamType(param.dtype),
                "numel": param.numel(),
                "trainable": param.requires_grad,
                "unit": units[id(param)],
            },
            layers.get(prefix or ""),
            shape=tuple(param.shape),
            is_expert=param.ndim == 3 and "experts" in name.split("."),
        )
        for (name, param), prefix in zip(named.items(), prefixes, strict=True)
    ]


def _structure(config: Any, weights: list[Weight], params: list[Any]) -> Structure:
    def number(name: str) -> int:
        return value if isinstance(value := getattr(config, name, 0), int) else 0

    width, heads = number("hidden_size"), number("num_attention_heads")
    experts = (len(p) for p, weight in zip(params, weights, strict=True) if weight.is_expert)
    return Structure(
        layers=len({weight.layer for weight in weights} - {None}),
        width=width,
        heads=heads,
        key_value_heads=number("num_key_value_heads") or heads,
        head_width=number("head_dim") or width // max(heads, 1),
        experts=next(experts, 0),
        experts_per_token=number("num_experts_per_tok") or 1,
    )
