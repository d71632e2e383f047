"""Decides which values an operator gets of a weight that travels as codes.

The passes *compute* with its decoded values. Whatever may be kept, saved or written back gets the
exact ones, from a gather of their own. torch does not say which of the two an operator is for, so
this goes by where it runs and by what it combines the weight with. A needless exact read costs only
a gather, so that is the choice in doubt.

Two rules keep what has come from decoded values all the same from replacing a weight. A result that
could be a weight is marked, and no weight takes it. Since further operators lose the mark, a weight
also takes no other tensor's values within a pass that has read its decoded ones.
"""

import enum
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from shardline._params.base_handle import BaseHandle
from shardline._params.casts import CastHandle
from shardline._params.handle import ParamHandle
from shardline._params.memoryless import MemorylessTensor

# Inference mode passes the composite ones on whole.
_PRODUCTS = frozenset(
    f"aten::{name}"
    for name in (
        *("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "_grouped_mm", "_trilinear"),
        *("linear", "matmul", "einsum", "tensordot", "embedding", "_embedding_bag"),
        *("convolution", "convolution_backward", "conv1d", "conv2d", "conv3d"),
        *("native_layer_norm", "native_layer_norm_backward", "layer_norm", "native_group_norm"),
    )
)
_REPLACING = frozenset(
    f"aten::{name}_"
    for name in (
        *("copy", "_foreach_copy", "lerp", "_foreach_lerp"),
        *("index_put", "index_copy", "put", "scatter", "masked_scatter"),
    )
)
_aten = torch.ops.aten
_graph_task = torch._C._current_graph_task_id
_MARK = "_shardline_decoded"


class Origin(enum.IntEnum):
    """How a view of a weight has left autograd."""

    NONE = 0
    DETACH = 1
    DATA = 2


@functools.cache
def _is_product(func: Any) -> bool:
    """Such operators apply a layer's weight to its input. Those of extensions are taken to."""
    return func._schema.name in _PRODUCTS or func.namespace != "aten"


def _weight_of(handle: BaseHandle) -> ParamHandle:
    weight = handle.weight if isinstance(handle, CastHandle) else handle
    assert isinstance(weight, ParamHandle)
    return weight


def _in_function() -> bool:
    """Whether the `forward` of an autograd.Function is running, which torch shows only by this."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_in_pass(handle: BaseHandle) -> bool:
    """Whether a module of the weight's model is running, or a node of autograd.

    The node that accumulates a gradient runs only the parameter's hooks, and does not count.
    """
    if _weight_of(handle).running:
        return True
    node = torch._C._current_autograd_node()
    return node is not None and type(node).__name__ != "AccumulateGrad"


def graph_computes(handle: BaseHandle) -> bool:
    """For a compiled graph's read. One that autograd records runs as a Function."""
    return handle.coded and (is_in_pass(handle) or _in_function())


def is_layers_own(func: Any, args: Sequence[Any], view: Any) -> bool:
    """The common case in which `Reading.computes`, found quickly."""
    handle = view._binding.handle
    is_own = (
        _is_product(func)
        and view._taken_by is not Origin.DATA
        and torch.Tensor in map(type, args)
        and is_in_pass(handle)
    )
    if is_own:
        note_read(handle, decoded=True)
    return is_own


def note_read(handle: BaseHandle, decoded: bool, could_be_weight: bool = False) -> None:
    """An exact read after a layer's own is taken as the start of a new value, as `w.data` is."""
    weight = _weight_of(handle)
    reads = weight.pending.decoded_reads
    if could_be_weight or reads.get(weight.index):
        reads[weight.index] = True
    elif decoded:
        reads[weight.index] = False
    else:
        reads.pop(weight.index, None)


class Reading:
    """One call of an operator that writes no weight. `operands` are all its tensors."""

    def __init__(self, func: Any, operands: list[torch.Tensor], kwargs: dict[str, Any]) -> None:
        self._func = func
        self._plain = [tensor for tensor in operands if not isinstance(tensor, MemorylessTensor)]
        self._is_recorded = torch.is_grad_enabled() and any(t.requires_grad for t in operands)
        self._kwargs = kwargs
        self._could_be_weight = False

    def computes(self, view: Any) -> bool:
        """Whether the operator gets the decoded values of this view of a weight."""
        weight = _weight_of(view._handle)
        decoded, lacks_batch = self._choose(weight, view)
        self._could_be_weight |= decoded and lacks_batch
        note_read(weight, decoded, decoded and lacks_batch)
        return decoded

    def _choose(self, weight: ParamHandle, view: Any) -> tuple[bool, bool]:
        """Also returns whether the result may have nothing of the batch in it."""
        origin = view._taken_by
        # Reentrant checkpointing detaches its arguments, and has them require gradients again.
        if weight.contexts or (origin and not view.requires_grad and self._copies(view)):
            return False, False
        is_held = weight.unit is not None and weight.unit.holds > 0
        # The Function may be a fused or a recomputed loss that reads the head.
        in_pass = is_in_pass(weight) or (is_held and _in_function())
        if _is_product(self._func) and self._plain:
            if self._is_recorded or _in_function() or (in_pass and origin is not Origin.DATA):
                return True, False
            # As in a loss that reads the head, under `no_grad`.
            looks_up = self._func.overloadpacket is _aten.embedding
            return is_held and not looks_up and origin is not Origin.DATA, True
        if not in_pass or origin is Origin.DATA:
            return False, False
        if any(tensor.numel() > view.numel() for tensor in self._plain):  # Such as a batch.
            return True, False
        return not self._prepares_write(weight), True

    def _copies(self, view: torch.Tensor) -> bool:
        """`contiguous`, `reshape` and autocast copy too, but for the sake of a kernel."""
        if self._func is _aten._to_copy.default:
            return self._kwargs.get("dtype") in (None, view.dtype, torch.float32, torch.float64)
        if self._func is _aten.clone.default:
            return self._kwargs.get("memory_format") != torch.contiguous_format
        return self._func is _aten.copy_.default

    def _prepares_write(self, weight: ParamHandle) -> bool:
        """For an operator in a pass, whose result has nothing of the batch in it."""
        if weight.is_written_in_passes:
            return True
        if _in_function() or not weight.running or weight.running[-1].task != _graph_task():
            return False
        if self._func.namespace == "aten" and _is_product(self._func):  # As in merging an adapter.
            return not weight.param.requires_grad
        return weight.running[-1].records and not torch.is_grad_enabled()

    def mark(self, result: Any) -> None:
        """The mark is on the storage, so that views and later writes in place keep it."""
        if self._could_be_weight and (storage := _storage_of(result)) is not None:
            setattr(storage, _MARK, True)


def _storage_of(value: Any) -> torch.UntypedStorage | None:
    is_plain = type(value) is torch.Tensor and torch._C._has_storage(value)
    return value.untyped_storage() if is_plain else None


def replaces(func: Any) -> bool:
    """Whether the operator, which writes a weight, may give it another tensor's values."""
    return func._schema.name in _REPLACING or any(a.is_out for a in func._schema.arguments)


def before_write(handle: BaseHandle | None, sources: Iterable[torch.Tensor]) -> None:
    """Raises if the weight is about to be replaced by what has come from decoded values."""
    if not isinstance(handle, ParamHandle) or not handle.coded:
        return
    in_pass = is_in_pass(handle)
    # A recomputation repeats a write that was let through.
    repeats = handle.is_written_in_passes and handle.running and _graph_task() != -1
    was_read = handle.index in handle.pending.decoded_reads and not repeats
    # A compiled graph reads only decoded values, and its reads are not noted.
    is_compiled = any(call.inner for call in handle.running)
    is_suspect = in_pass and (was_read or is_compiled) and not handle.contexts
    for storage in map(_storage_of, sources):
        if storage is not None and (is_suspect or hasattr(storage, _MARK)):
            option = handle.runtime.options.name("quantized_weights")
            raise RuntimeError(
                f"the new value of {handle.label} may have been computed from weights that "
                f"{option} has rounded, and would replace its exact value. Change the weight in "
                "place, or compute and write the value inside zero.GatheredParameters"
            )
    handle.is_written_in_passes |= in_pass


def serve_readers(handle: ParamHandle) -> None:
    """Collective, between passes. Takes part in the exact reads that other ranks make alone."""
    if handle.runtime.options.quantized_weights and not handle.running and _graph_task() == -1:
        handle.native.join()
