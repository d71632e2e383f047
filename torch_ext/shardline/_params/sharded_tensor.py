"""The tensor that stands for a sharded parameter, or for a view of one.

It has the parameter's shape and dtype and no memory. A view of it is another of its kind, so
whatever autograd or the user holds on to stays valid while weights come and go. Any other
operation gathers the weight for just as long as it runs.
"""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.utils._python_dispatch import _disable_current_modes, return_and_correct_aliasing

from shardline._params.fake_pointer import Alignment
from shardline._params.handle import BaseHandle, Binding, ParamHandle, find_by_key
from shardline._params.init_store import InitHandle, InitStore
from shardline._params.operators import (
    Access,
    classify,
    is_collective,
    map_leaves,
    read_param,
    written_leaves,
)
from shardline._params.status import StatusAttributes
from shardline._params.tensors import SHARDED_ATTRIBUTES, fits_init_store, is_dense, swap_in

_COPY_REMEDY = (
    "Take a copy with `.detach().clone()` on every rank, or use it inside zero.GatheredParameters"
)
_TRANSPOSE = torch.ops.aten.t.default
_trace_counter = itertools.count()


class ShardedTensor(StatusAttributes):
    # The handle's key, as a tensor. It is all that a compiled graph sees of the parameter. It
    # stays on the CPU, where reading it waits for nothing.
    _token: torch.Tensor
    # The flat whole weight's length, dtype and device. The strides and offset refer to that.
    _whole: tuple[int, torch.dtype, torch.device]
    # None while tracing.
    _binding: Binding | None

    @staticmethod
    def __new__(
        cls: type["ShardedTensor"],
        token: torch.Tensor,
        whole: tuple[int, torch.dtype, torch.device],
        binding: Binding | None,
        geometry: tuple[Sequence[int], Sequence[int], int, torch.dtype],
    ) -> "ShardedTensor":
        size, stride, offset, dtype = geometry
        self = torch.Tensor._make_wrapper_subclass(
            cls, size, strides=stride, storage_offset=offset, dtype=dtype, device=whole[2]
        )
        self._token, self._whole, self._binding = token, whole, binding
        return self

    @property
    def _handle(self) -> BaseHandle | None:
        return self._binding.handle if self._binding else None

    @property
    def _snapshot(self) -> torch.Tensor | None:
        return self._binding.snapshot if self._binding else None

    @classmethod
    def of(cls, handle: ParamHandle) -> "ShardedTensor":
        meta = torch.empty(handle.shape, dtype=handle.dtype, device="meta")
        return cls._all_of(handle, meta)

    @classmethod
    def in_init_store(
        cls, init_store: InitStore, name: str, value: torch.Tensor, index: int | None = None
    ) -> "ShardedTensor":
        """Collective. `value` must fit an init store, and lends it its memory."""
        flat = value.detach().as_strided((value.numel(),), (1,)).data
        return cls._all_of(init_store.add(name, flat, index), value)

    @classmethod
    def _all_of(cls, handle: BaseHandle, like: torch.Tensor) -> "ShardedTensor":
        token = torch.tensor([handle.key], device="cpu")
        whole = (like.numel(), handle.dtype, handle.device)
        return cls(token, whole, handle.binding, (like.shape, like.stride(), 0, handle.dtype))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        access = classify(func)
        if access is Access.COMPOSITE:
            return func.decompose(*args, **kwargs)
        if isinstance(first := args[0] if args else None, ShardedTensor):
            if access is Access.VIEW:
                view = first._view(func, args[1:], kwargs)
                # The compiler finds views by their shared storage.
                return (
                    view if first._handle else return_and_correct_aliasing(func, args, kwargs, view)
                )
            if access is Access.SHAPE_ONLY:
                proxy = torch.empty_strided(
                    first.shape, first.stride(), dtype=first.dtype, device=first.device
                )
                return func(proxy, *args[1:], **kwargs)
            if access is Access.RESHAPE_IN_PLACE:
                first._refuse(f"{func} would change its shape or storage", "Use a new view instead")
            if access is Access.OVERWRITE and first._overwrite(func, args[1:], kwargs):
                return first
        return _run_gathered(func, args, kwargs)

    def _view(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Each linear layer takes two transposes a step, and meta tensors are slow.
        if func is _TRANSPOSE and self._handle and not torch.is_inference_mode_enabled():
            size, stride, offset, dtype = _geometry(self)
            if len(size) == 2:
                geometry = (size[::-1], stride[::-1], offset, dtype)
                return ShardedTensor(self._token, self._whole, self._binding, geometry)
        with contextlib.nullcontext() if self._handle else _disable_current_modes():
            whole = torch.empty(self._whole[0], dtype=self._whole[1], device="meta")
            result = func(self._within(whole), *args, **kwargs)
        # Autograd cannot make an inference tensor a view of an ordinary one.
        leave = torch.is_inference_mode_enabled() and not self.is_inference()
        with torch.inference_mode(False) if leave else contextlib.nullcontext():
            return map_leaves(
                lambda meta: ShardedTensor(
                    self._token, self._whole, self._binding, _geometry(meta)
                ),
                result,
            )

    def _overwrite(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self._handle is None or any(isinstance(argument, ShardedTensor) for argument in args):
            return False
        return self._is_whole() and self._handle.overwrite(
            lambda whole: func(self._within(whole), *args, **kwargs)
        )

    def _is_whole(self) -> bool:
        """Whether it has each of the handle's elements once."""
        sized = (self.numel(), self.dtype) == self._whole[:2]
        return sized and self._snapshot is None and is_dense(self)

    def _within(self, whole: torch.Tensor) -> torch.Tensor:
        """The view of the flat weight that this tensor stands for."""
        if whole.dtype != self.dtype:
            usable = whole.numel() * whole.itemsize // self.itemsize * self.itemsize
            whole = whole[: usable // whole.itemsize].view(self.dtype)
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def _refuse(self, problem: str, remedy: str) -> NoReturn:
        name = repr(self._handle.name) if self._handle else "a parameter"
        raise RuntimeError(f"{name} is sharded, and {problem}. {remedy}")

    def _memory(self, what: str) -> tuple[BaseHandle, torch.Tensor]:
        """The plain tensor behind this one, which exists inside GatheredParameters only."""
        if self._handle is None or not self._handle.contexts:
            self._refuse(f"{what} needs it whole in memory", _COPY_REMEDY)
        with self._handle.held() as whole:
            return self._handle, self._within(whole if self._snapshot is None else self._snapshot)

    def _plain_copy(self) -> torch.Tensor:
        copy = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(copy, self.requires_grad)
        return copy.requires_grad_(self.requires_grad)

    # What follows reaches for memory without going through the dispatcher.

    def numpy(self, *, force: bool = False) -> Any:
        handle, plain = self._memory("numpy()")
        array = plain.requires_grad_(self.requires_grad).numpy(force=force)
        if not any(handle.contexts):
            array.flags.writeable = False
        handle.arrays.append(array)
        return array

    def data_ptr(self) -> Any:
        if isinstance(self._handle, ParamHandle) and not self._handle.contexts:
            problem = "data_ptr() needs it whole in memory"
            refuse = functools.partial(self._refuse, problem, _COPY_REMEDY)
            return Alignment(int(self.storage_offset()) * self.itemsize, refuse)
        return self._memory("data_ptr()")[1].data_ptr() if self._handle else 0

    def untyped_storage(self) -> torch.UntypedStorage:
        if self._handle and self._handle.contexts:
            return self._memory("its storage")[1].untyped_storage()
        return super().untyped_storage()  # The compiler asks for it. Its memory raises.

    def storage(self) -> Any:
        return self._memory("its storage")[1].storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse("DLPack cannot share it", "Export `.detach().clone()` instead")

    def share_memory_(self) -> NoReturn:
        self._refuse("cannot move to torch's shared memory", "Share `.detach().clone()` instead")

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy, handle = self._plain_copy(), self._handle
        if isinstance(handle, InitHandle) and handle.init_store.building and not handle.contexts:
            handle.init_store.building(copy, handle, memo)
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        # Printing on one rank must not start a gather.
        if self._handle and (self._handle.contexts or self._handle.reads_alone):
            return repr(self._plain_copy())
        name = self._handle.name if self._handle else "traced"
        return f"ShardedTensor({name!r}, size={tuple(self.shape)}, dtype={self.dtype})"

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "data":
            super().__setattr__(name, value)
        elif isinstance(self._handle, InitHandle) and not self._handle.contexts:
            self._become(self._handle, value.detach())
        elif (value.shape, value.dtype, value.device) == (self.shape, self.dtype, self.device):
            self._assign(value.detach())
        else:
            self._refuse(
                "its `.data` can take only a tensor of the same shape, dtype and device",
                "Convert the model before initialize, and outside zero.GatheredParameters",
            )

    def _assign(self, value: torch.Tensor) -> None:
        handle = self._handle
        own = self is handle.param if isinstance(handle, ParamHandle) else self._is_whole()
        if handle is None or not own:
            self._refuse("only its own `.data` can be assigned, not a view's", "Use `copy_`")
        is_view = isinstance(value, ShardedTensor) and value._binding is self._binding
        if is_view and _geometry(value) == _geometry(self):
            return
        self._binding = handle.rebind()
        self.data.copy_(value)

    def _become(self, handle: InitHandle, value: torch.Tensor) -> None:
        """Before initialize `.data` takes any tensor. Views stay with the old handle."""
        if self.requires_grad and not (value.is_floating_point() or value.is_complex()):
            self._refuse(f"it requires a gradient, which {value.dtype} cannot have", "Freeze it")
        if init_handle(value) is None:
            if isinstance(value, ShardedTensor):  # An engine's.
                value = value.clone()
            if not fits_init_store(value, handle.recurrent):
                return self._become_plain(value)
            value = ShardedTensor.in_init_store(handle.init_store, handle.name, value)
            assert isinstance(value._handle, InitHandle)
            value._handle.take_after(handle)
            if not handle.init_store.building:
                handle.init_store.close_all()
        super().__setattr__("data", value)
        vars(self).update({name: vars(value)[name] for name in SHARDED_ATTRIBUTES})
        return None

    def _become_plain(self, value: torch.Tensor) -> None:
        try:
            swap_in(self, value)
        except RuntimeError:
            self._refuse(
                f"a view, a graph or a weak reference keeps it from becoming a plain {value.dtype} "
                f"tensor on {value.device}",
                "Delete those first, or assign a new Parameter",
            )

    # torch.compile's protocol for tensor subclasses.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_token"], (self._whole, self.storage_offset(), self.dtype)

    def _stable_hash_for_caching(self) -> str:
        return repr((_geometry(self), self._whole, self.requires_grad, self.device))

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], context: Any, size: Sequence[int], stride: Sequence[int]
    ) -> "ShardedTensor":
        whole, offset, dtype = context
        token = inner["_token"]
        real = (
            type(token) is torch.Tensor
            and not token.is_meta
            and not torch._is_functional_tensor(token)
        )
        handle = find_by_key(int(token)) if real else None
        return ShardedTensor(
            token, whole, handle.binding if handle else None, (size, stride, offset, dtype)
        )


def init_handle(tensor: object) -> InitHandle | None:
    """The handle that holds the tensor's values, if `zero.Init` made it."""
    if isinstance(tensor, ShardedTensor) and tensor._snapshot is None:
        return tensor._handle if isinstance(tensor._handle, InitHandle) else None
    return None


def _geometry(tensor: torch.Tensor) -> tuple[Sequence[int], Sequence[int], Any, torch.dtype]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _run_gathered(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    written: list[BaseHandle] = []
    acquired: list[BaseHandle] = []
    unwrapped: list[tuple[torch.Tensor, ShardedTensor]] = []

    def unwrap(value: Any) -> Any:
        if not isinstance(value, ShardedTensor):
            return value
        if value._handle is None:
            return value._within(read_param(value._token, *value._whole, next(_trace_counter)))
        if value._snapshot is not None:
            return value._within(value._snapshot)
        whole = value._handle.acquire()
        acquired.append(value._handle)
        unwrapped.append((value._within(whole), value))
        return unwrapped[-1][0]

    def detach_from_weights(value: Any) -> Any:
        """Some operators return their input, or a view of it that their schema does not admit."""
        for plain, sharded in unwrapped:
            if value is plain and written:
                return sharded
            if type(value) is torch.Tensor and torch._C._is_alias_of(value, plain):  # type: ignore[attr-defined]
                return value.clone()
        return value

    try:
        for tensor in written_leaves(func, args, kwargs):
            if not isinstance(tensor, ShardedTensor) or tensor._snapshot is not None:
                continue
            if is_collective(func):
                tensor._memory("torch.distributed")
            if tensor._handle is None:
                tensor._refuse(f"{func} writes it in compiled code", "Write it outside the graph")
            tensor._handle.begin_write()
            written.append(tensor._handle)
        plain_args = map_leaves(unwrap, args)
        plain_kwargs = {name: map_leaves(unwrap, value) for name, value in kwargs.items()}
        return map_leaves(detach_from_weights, func(*plain_args, **plain_kwargs))
    finally:
        for handle in acquired:
            handle.release()
        for handle in written:
            handle.end_write(written=True)


def _hide_from_dynamo(function: Any) -> None:
    """And all that it calls. `torch.compiler.disable` would import Dynamo, and slow each call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


# An operator in a frame that Dynamo has skipped would otherwise have this compiled.
_hide_from_dynamo(ShardedTensor.__torch_dispatch__)
