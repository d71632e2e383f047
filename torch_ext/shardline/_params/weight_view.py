"""How torch's operators run on a sharded weight, or on a view of one.

A view is another tensor without memory, so whatever autograd or the user holds on to stays valid
while weights come and go. Any other operator reads the memory of a weight whose unit is held, and
else gathers the weight for just as long as it runs.
"""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch
from torch.utils._python_dispatch import _disable_current_modes, return_and_correct_aliasing

from shardline._params.base_handle import BaseHandle, Binding
from shardline._params.graph_reads import read_param
from shardline._params.operators import (
    Access,
    classify,
    is_collective,
    items_of,
    leaves_of,
    map_leaves,
    reads_later,
    written_leaves,
)
from shardline._params.reads import Origin, Reading, before_write, is_layers_own, replaces
from shardline._params.status import StatusAttributes
from shardline._params.tensors import is_dense
from shardline._params.weight_writes import Block
from shardline._util import interrupts
from shardline._util.dynamo import hide_from_dynamo

COPY_REMEDY = (
    "Take a copy with `.detach().clone()` on every rank, or use it inside zero.GatheredParameters"
)
_aten = torch.ops.aten
_TRANSPOSE = _aten.t.default
_DETACH = _aten.detach.default
_CAST = _aten._to_copy.default
# They take single tensors, write none and return no alias, so they can run on attached memory as it
# is. By `id`, since hashing an operator runs Python.
_DIRECT = {
    id(func): func._op
    for func in (
        *(_aten.addmm.default, _aten.mm.default, _aten.bmm.default, _aten.baddbmm.default),
        *(_aten.add.Tensor, _aten.mul.Tensor, _aten.embedding.default),
        *(_aten.convolution.default, _aten.convolution_backward.default),
        *(_aten.native_layer_norm.default, _aten.native_layer_norm_backward.default),
    )
}
_AUTOCAST = (torch.DispatchKey.AutocastCPU, torch.DispatchKey.AutocastCUDA)
_trace_counter = itertools.count()
# Sizes, strides, offset and dtype.
Geometry = tuple[Sequence[int], Sequence[int], Any, torch.dtype]
_Arguments = tuple[Any, ...]


class WeightView(StatusAttributes):
    """The part of ShardedTensor that the dispatcher reaches."""

    # The handle's key, as a tensor. It is all that a compiled graph sees of the parameter. It
    # stays on the CPU, where reading it waits for nothing.
    _token: torch.Tensor
    # The flat whole weight's length, dtype and device. The strides and offset refer to that.
    _whole: tuple[int, torch.dtype, torch.device]
    # None while tracing.
    _binding: Binding | None
    # That of the GatheredParameters in which it was made.
    _block: Block | None = None
    # Whether it is a conjugated or negated view, which torch only marks as such.
    _marked = False
    # It is noted only for a weight that travels as codes.
    _origin = Origin.NONE
    # What its views are, also if it has a subclass of Parameter too.
    _view_class: Any
    # The flat weight whose storage it was last given.
    _memory: torch.Tensor | None = None

    @staticmethod
    def __new__(
        cls: type[Self],
        token: torch.Tensor,
        whole: tuple[int, torch.dtype, torch.device],
        binding: Binding | None,
        geometry: Geometry,
    ) -> Self:
        self = cls._allocate(geometry, whole[2])
        # Past `__setattr__`, which is slow.
        self.__dict__.update(_token=token, _whole=whole, _binding=binding)
        return self

    @property
    def _handle(self) -> BaseHandle | None:
        return self._binding.handle if self._binding else None

    @property
    def _snapshot(self) -> torch.Tensor | None:
        return self._binding.snapshot if self._binding else None

    @property
    def _taken_by(self) -> Origin:
        """A parameter may have been made from a detached view, and is none itself."""
        return Origin.NONE if "_is_param" in self.__dict__ else self._origin

    @property
    def _label(self) -> str:
        return repr(self._handle.name) if self._handle else "a parameter"

    def _resolved(self) -> torch.Tensor:
        return self if self._snapshot is None else self._within(self._snapshot)

    def _kept(self) -> torch.Tensor | None:
        """The flat weight, if this view still has it from a GatheredParameters that has ended."""
        return self._handle.kept(self._block) if self._block and self._handle else None

    def _set_data(self, value: torch.Tensor) -> None:
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: _Arguments = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is _TRANSPOSE and (view := args[0]._transposed()) is not None:
            return view
        direct = _DIRECT.get(id(func))
        if direct and len(types) == 1 and _have_memory(types[0], func, args):
            with torch._C._DisableTorchDispatch():
                return direct(*args, **kwargs)
        if func is _CAST and (view := args[0]._cast(kwargs)) is not None:
            return view
        access = classify(func)
        if access is Access.VALUES:
            return _run_gathered(func, args, kwargs)
        if access is Access.VIEW and isinstance(base := args[0], WeightView):
            view = base._view(func, args[1:], kwargs)
            # The compiler finds views by their shared storage.
            return view if base._binding else return_and_correct_aliasing(func, args, kwargs, view)
        if access is Access.COMPOSITE:
            return func.decompose(*args, **kwargs)
        if access is Access.ITEM_BY_ITEM:  # So that only one item's weights are whole at a time.
            results = [_run_gathered(func, *item) for item in items_of(func, args, kwargs)]
            return [tensor for result in results for tensor in result] if results[0] else None
        if access is Access.RESHAPE_IN_PLACE:
            return _reshape_in_place(func, args, kwargs)
        if isinstance(first := args[0] if args else None, WeightView):
            if access is Access.SHAPE_ONLY and "out" not in kwargs:
                proxy = torch.empty_strided(
                    first.shape, first.stride(), dtype=first.dtype, device=first.device
                )
                return func(proxy, *args[1:], **kwargs)
            if access is Access.OVERWRITE and first._overwrite(func, args[1:], kwargs):
                return first
        return _run_gathered(func, args, kwargs)

    def _cast(self, options: dict[str, Any]) -> torch.Tensor | None:
        """The result of `_to_copy`, if it needs no memory of its own."""
        raise NotImplementedError

    def _transposed(self) -> Self | None:
        """Each linear layer takes two transposes a step, and `_view`'s meta tensors are slow."""
        size = self.shape
        if len(size) != 2 or self._marked or not self._binding or torch.is_inference_mode_enabled():
            return None
        return self._sibling((size[::-1], self.stride()[::-1], self.storage_offset(), self.dtype))

    def _view(self, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
        with contextlib.nullcontext() if self._handle else _disable_current_modes():
            whole = torch.empty(self._whole[0], dtype=self._whole[1], device="meta")
            result = func(self._within(whole), *args, **kwargs)
        return map_leaves(functools.partial(self._like, swappable=func is _DETACH), result)

    def _sibling(self, geometry: Geometry, swappable: bool = False) -> Self:
        """`swappable` is as for `Attachment.add`."""
        binding = self._binding
        kind: type[Self] = self._view_class
        view = WeightView.__new__(kind, self._token, self._whole, binding, geometry)
        if block := (binding and binding.handle.block) or self._block:
            view._block = block
        if binding:
            binding.add(view, swappable)
            if binding.handle.coded:
                view.__dict__["_origin"] = self._taken_by or Origin(swappable)
        return view

    def _like(self, plain: torch.Tensor, start: int = 0, swappable: bool = False) -> Self:
        """What stands for a view of the flat weight, which lies `start` bytes into its storage."""
        offset = plain.storage_offset() - start // plain.itemsize
        # Autograd cannot make an inference tensor a view of an ordinary one.
        leave = torch.is_inference_mode_enabled() and not self.is_inference()
        with torch.inference_mode(False) if leave else contextlib.nullcontext():
            view = self._sibling((plain.shape, plain.stride(), offset, plain.dtype), swappable)
        if plain.is_conj() or plain.is_neg():
            view._marked = True
            _copy_marks(plain, view)
        return view

    def _overwrite(self, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> bool:
        if self._handle is None or any(isinstance(argument, WeightView) for argument in args):
            return False
        if not self._is_whole():
            return False
        self._handle.forget_writes()
        return self._handle.overwrite(lambda whole: func(self._within(whole), *args, **kwargs))

    def _is_whole(self) -> bool:
        """Whether it has each of the handle's elements once."""
        sized = (self.numel(), self.dtype) == self._whole[:2]
        return sized and self._snapshot is None and is_dense(self)

    def _within(self, whole: torch.Tensor) -> torch.Tensor:
        """The view of the flat weight that this tensor stands for."""
        if whole.dtype != self.dtype:
            usable = whole.numel() * whole.itemsize // self.itemsize * self.itemsize
            whole = whole[: usable // whole.itemsize].view(self.dtype)
        offset = whole.storage_offset() + self.storage_offset()
        plain = whole.as_strided(self.shape, self.stride(), offset)
        if self._marked:
            _copy_marks(self, plain)
        return plain


def _have_memory(kind: type[WeightView], func: Any, args: _Arguments) -> bool:
    for value in args:
        if type(value) is kind:
            binding = value._binding
            if binding is None or binding.direct is None or value._memory is not binding.direct:
                return False
            if binding.handle.coded and not is_layers_own(func, args, value):
                return False
    return True


def geometry_of(tensor: torch.Tensor) -> Geometry:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _copy_marks(source: torch.Tensor, target: torch.Tensor) -> None:
    torch._C._set_conj(target, source.is_conj())
    torch._C._set_neg(target, source.is_neg())


def _reshape_in_place(func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
    first, packet = args[0], func.overloadpacket
    if not isinstance(first, WeightView):
        if packet is _aten.set_:
            args[1]._refuse("a tensor with memory of its own cannot be set to it", COPY_REMEDY)
        return _run_gathered(func, args, kwargs)
    if func is _aten.set_.source_Tensor and isinstance(first, torch.nn.Parameter):
        first._set_data(args[1])
        return first
    if packet is not _aten.set_:
        meta = torch.empty(first._whole[0], dtype=first._whole[1], device="meta")
        if geometry_of(func(first._within(meta), *args[1:], **kwargs)) == geometry_of(first):
            return first
    return first._refuse(f"{func} would change its shape or storage", "Use a new view instead")


@interrupts.atomic
def _run_gathered(func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
    targets = [t for t in written_leaves(func, args, kwargs) if isinstance(t, WeightView)]
    written: list[BaseHandle] = []
    acquired: list[BaseHandle] = []
    # For each of our arguments, the plain tensor that the operator sees, and the flat weight.
    unwrapped: list[tuple[WeightView, torch.Tensor, torch.Tensor]] = []

    reading: Reading | None = None

    def unwrap(value: Any) -> Any:
        nonlocal reading
        if not isinstance(value, WeightView):
            return value
        if (binding := value._binding) is None:
            return value._within(read_param(value._token, *value._whole, next(_trace_counter)))
        handle, whole, decoded = binding.handle, binding.snapshot, False
        if whole is None and handle.coded and not targets:
            reading = reading or Reading(func, leaves_of(torch.Tensor, args, kwargs), kwargs)
            decoded = reading.computes(value)
        if whole is None and (decoded or not handle.coded):
            whole = binding.direct
        if whole is None and value._block and handle not in written:
            whole = value._kept()
        if whole is None:
            whole = handle.acquire_decoded() if decoded else handle.acquire()
            acquired.append(handle)
        if not targets and reads_later(func):  # By then the engine may have reused the memory.
            return value._within(whole).clone()
        unwrapped.append((value, value._within(whole), whole))
        return unwrapped[-1][1]

    def rewrap(value: Any) -> Any:
        """Some operators return their input, or a view of it that their schema does not admit."""
        if type(value) is not torch.Tensor:
            return value
        if unwrapped and not torch._C._has_storage(value):
            return value.clone()  # A sparse tensor may be built around the weight.
        for ours, plain, _ in unwrapped if targets else ():
            if value is plain:
                return ours
        for ours, plain, whole in unwrapped:
            if torch._C._is_alias_of(value, plain):  # type: ignore[attr-defined]
                start = int(whole.storage_offset()) * whole.itemsize
                return value.clone() if value.is_nested else ours._like(value, start)
        if reading is not None:
            reading.mark(value)
        return value

    try:
        for tensor in targets:
            if (handle := tensor._handle) is None:
                tensor._refuse(f"{func} writes it in compiled code", "Write it outside the graph")
            if tensor._snapshot is None:
                if is_collective(func) and not handle.contexts:
                    tensor._refuse("torch.distributed needs it whole in memory", COPY_REMEDY)
                if handle.coded:
                    sources = leaves_of(torch.Tensor, args, kwargs) if replaces(func) else []
                    before_write(handle, filter(torch.is_floating_point, sources))
                handle.begin_write()
                written.append(handle)
                handle.expect_write()
        plain_args = [a if type(a) is torch.Tensor else map_leaves(unwrap, a) for a in args]
        plain_kwargs = {name: map_leaves(unwrap, value) for name, value in kwargs.items()}
        try:
            with _callers_autocast(func):
                result = func(*plain_args, **plain_kwargs)
        except RuntimeError as error:
            if targets and "not resizable" in str(error):
                _refuse_resizing(targets[0], func)
            raise
        for ours, plain, _ in unwrapped if targets else ():
            if plain.shape != ours.shape:
                _refuse_resizing(ours, func)
        return map_leaves(rewrap, result)
    finally:
        for handle in acquired:
            handle.release()
        for handle in written:
            handle.end_write(written=True)


def _callers_autocast(func: Any) -> contextlib.AbstractContextManager[Any]:
    """torch turns autocast off below `__torch_dispatch__`, but a custom op's body runs under it."""
    stack = contextlib.ExitStack()
    if func.namespace == "aten":
        return stack
    with torch.overrides.enable_reentrant_dispatch():
        keys = [
            key for key in _AUTOCAST if not torch._C._dispatch_tls_is_dispatch_key_excluded(key)
        ]
    for key in keys:
        if not func.has_kernel_for_dispatch_key(key):  # Such a rule has turned it off itself.
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
    return stack


def _refuse_resizing(tensor: WeightView, func: Any) -> NoReturn:
    tensor._refuse(f"the result of {func} has another shape", "Write it to a new tensor")


# An operator in a frame that Dynamo has skipped would otherwise have this compiled.
hide_from_dynamo(WeightView.__torch_dispatch__)
