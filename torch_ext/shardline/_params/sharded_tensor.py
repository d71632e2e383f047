"""The tensor that stands for a sharded parameter, or for a view of one.

It has the parameter's shape and dtype and no memory. Its base class runs torch's operators on it.
Here is what does not go through the dispatcher: access to memory, copying, and assigning `.data`.
"""

import functools
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch.overrides import _is_torch_function_mode_enabled, handle_torch_function

from shardline._params.base_handle import BaseHandle, find_by_key
from shardline._params.casts import CastHandle, flat
from shardline._params.fake_pointer import Alignment
from shardline._params.handle import ParamHandle, note_assigned_gradient
from shardline._params.init_store import InitHandle, InitStore
from shardline._params.memoryless import MemorylessTensor
from shardline._params.reads import before_write, is_in_pass, note_read
from shardline._params.subclasses import as_parameter, own_class
from shardline._params.tensors import (
    DATA,
    SHARDED_ATTRIBUTES,
    fits_init_store,
    swap_in,
    users_attributes,
)
from shardline._params.weight_view import COPY_REMEDY, WeightView, geometry_of


class ShardedTensor(WeightView):
    @classmethod
    def of(cls, handle: ParamHandle) -> "ShardedTensor":
        meta = torch.empty(handle.shape, dtype=handle.dtype, device="meta")
        return cls._all_of(handle, meta)

    @classmethod
    def in_init_store(
        cls, init_store: InitStore, name: str, value: torch.Tensor, index: int | None = None
    ) -> "ShardedTensor":
        """Collective. `value` must fit an init store, and lends it its memory."""
        return cls._all_of(init_store.add(name, flat(value.detach()).data, index), value)

    @classmethod
    def _all_of(cls, handle: BaseHandle, like: torch.Tensor) -> "ShardedTensor":
        token = torch.tensor([handle.key], device="cpu")
        whole = (like.numel(), handle.dtype, handle.device)
        return cls(token, whole, handle.binding, (like.shape, like.stride(), 0, handle.dtype))

    def _cast(self, options: dict[str, Any]) -> torch.Tensor | None:
        weight = self._handle
        changes = {k for k, v in options.items() if v is not None and v != getattr(self, k, False)}
        if (
            not isinstance(weight, ParamHandle)
            or changes != {"dtype"}
            or self._snapshot is not None
        ):
            return None
        if weight.unit is None or not self.numel():
            return None
        dtype = options["dtype"]
        if not (weight.is_autocast(dtype) or (weight.is_for_loss(dtype) and not self._taken_by)):
            return None
        if weight.param.requires_grad and not (self.requires_grad or self is weight.local):
            return None  # The user may be keeping a copy.
        handle = CastHandle(weight, self._sibling(geometry_of(self)), dtype)
        values = handle.compute()
        cast = ShardedTensor._all_of(handle, values)
        handle.binding.add(cast, swappable=False)
        weight.unit.add_cast(handle.binding, flat(values))
        return cast

    def _has_memory(self) -> bool:
        """It has inside GatheredParameters, and afterwards if it was made there."""
        return bool(self._handle and self._handle.contexts) or self._unshared() is not None

    def _comes_to_have_memory(self) -> bool:
        if self._handle and not self._has_memory():
            self._handle.make_whole()
        return self._has_memory()

    def _unshared(self) -> torch.Tensor | None:
        """The flat values, if it has them without the handle."""
        return self._kept() if self._snapshot is None else self._snapshot

    def _plain_memory(self, what: str) -> torch.Tensor:
        """The plain tensor behind this one, which the caller may write without torch."""
        if self._handle is None or not self._comes_to_have_memory():
            self._refuse(f"{what} needs it whole in memory", COPY_REMEDY)
        if (whole := self._unshared()) is not None:
            if self._snapshot is None and self._block:
                self._block.watch()
            return self._within(whole)
        with self._handle.held() as whole:
            self._handle.expect_write()
            return self._within(whole)

    def _plain_copy(self) -> torch.Tensor:
        copy = self.detach().clone()
        if "_is_param" not in vars(self):
            return copy.requires_grad_(self.requires_grad)
        copy = as_parameter(copy, self)
        if own_class(self):
            vars(copy).update(users_attributes(self))
        return copy

    def numpy(self, *, force: bool = False) -> Any:
        array = self._plain_memory("numpy()").requires_grad_(self.requires_grad).numpy(force=force)
        if self._handle and self._snapshot is None:
            if self._handle.contexts:
                self._handle.arrays.append(array)
            else:
                array.flags.writeable = False
        return array

    def data_ptr(self) -> Any:
        binding = self._binding
        if binding and isinstance(binding.handle, CastHandle):
            binding.handle.attach()
        elif binding and isinstance(weight := binding.handle, ParamHandle) and weight.unit:
            weight.unit.hold_for_kernel()
            if weight.coded and is_in_pass(weight):
                note_read(weight, decoded=True)
            elif weight.coded and not weight.contexts:
                weight.make_whole()  # A save must not find the decoded values of a held unit.
        if binding and binding.memory is not None and not binding.handle.contexts:
            return binding.memory.data_ptr() + int(self.storage_offset()) * self.itemsize
        if isinstance(self._handle, ParamHandle) and not self._comes_to_have_memory():
            problem = "data_ptr() needs it whole in memory"
            refuse = functools.partial(self._refuse, problem, COPY_REMEDY)
            return Alignment(int(self.storage_offset()) * self.itemsize, refuse)
        return self._plain_memory("data_ptr()").data_ptr() if self._handle else 0

    def untyped_storage(self) -> torch.UntypedStorage:
        if self._handle is None:  # The compiler finds the views that it traces by their storage.
            return torch.Tensor.untyped_storage(self)
        if self._has_memory() if torch.compiler.is_compiling() else self._comes_to_have_memory():
            return self._plain_memory("its storage").untyped_storage()
        return super().untyped_storage()

    def storage(self) -> Any:
        return self._plain_memory("its storage").storage()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy, handle = self._plain_copy(), self._handle
        if own_class(copy):
            memo[id(self)] = copy
            vars(copy).update(deepcopy(vars(copy), memo))
        if isinstance(handle, InitHandle) and handle.init_store.building and not handle.contexts:
            handle.init_store.building(copy, handle, memo)
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        # Printing on one rank must not start a gather.
        if self._handle and (self._has_memory() or self._handle.reads_alone):
            return repr(self._plain_copy())
        name = self._handle.name if self._handle else "traced"
        return f"ShardedTensor({name!r}, size={tuple(self.shape)}, dtype={self.dtype})"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" and _is_torch_function_mode_enabled():  # They see a plain tensor's too.
            handle_torch_function(assign_data, (self,), self, value)
        elif name == "data":
            self._set_data(value)
        else:
            super().__setattr__(name, value)
            if name == "grad":
                note_assigned_gradient(self)

    def _set_data(self, value: torch.Tensor) -> None:
        if not isinstance(value, torch.Tensor):
            raise TypeError(
                f"the data of {self._label} must be a tensor, not {type(value).__name__}"
            )
        handle, value = self._handle, DATA.__get__(value)
        if isinstance(value, MemorylessTensor) and not isinstance(value, ShardedTensor):
            value = value.clone()
        elif hasattr(value, "_computed"):  # An entry of a state_dict that is read on use.
            value = value._computed()
        if isinstance(handle, InitHandle) and not handle.contexts:
            self._become(handle, value)
        elif isinstance(handle, ParamHandle) and self is not handle.local:
            self._point_at(value)  # As in PyTorch, this leaves the parameter alone.
        elif (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            self._refuse(
                "its `.data` can take only a tensor of the same shape, dtype and device",
                "Convert the model before initialize, and outside zero.GatheredParameters",
            )
        elif handle is None or not (isinstance(handle, ParamHandle) or self._is_whole()):
            self._refuse("only its own `.data` can be assigned, not a view's", "Use `copy_`")
        else:
            self._assign(handle, value)

    def _assign(self, handle: BaseHandle, value: torch.Tensor) -> None:
        earlier = None
        if isinstance(value, ShardedTensor) and value._handle is handle:
            earlier = value._binding if geometry_of(value) == geometry_of(self) else None
        if earlier is handle.binding:
            self._binding = earlier
            return
        before_write(handle, [value])
        self._binding = handle.rebind()
        if isinstance(handle, ParamHandle):
            source = value._resolved() if isinstance(value, ShardedTensor) else value
            self._binding = handle.assign(source, earlier)
            handle.attach()
        else:
            self.data.copy_(value)
            handle.attach()
            self._binding.add(self, swappable=True)

    def _point_at(self, value: torch.Tensor) -> None:
        if not isinstance(value, ShardedTensor):
            return self._become_plain(value)
        DATA.__set__(self, value)
        for name in SHARDED_ATTRIBUTES:
            vars(self).pop(name, None)
        return vars(self).update({k: v for k, v in vars(value).items() if k in SHARDED_ATTRIBUTES})

    def _put_in(self, param: torch.Tensor) -> None:
        """Makes a plain parameter a view of this one's weight."""
        try:
            swap_in(param, self.detach(), keep_grad=True)
        except RuntimeError:
            self._refuse("a parameter that a view or a graph refers to cannot take it as `.data`")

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
        return self._point_at(value)

    def _become_plain(self, value: torch.Tensor) -> None:
        try:
            swap_in(self, value, keep_grad=True)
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
        return repr((geometry_of(self), self._whole, self.requires_grad, self.device))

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


ShardedTensor._view_class = ShardedTensor


def assign_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    tensor.data = value


def init_handle(tensor: object) -> InitHandle | None:
    """The handle that holds the tensor's values, if `zero.Init` made it."""
    if isinstance(tensor, ShardedTensor) and tensor._snapshot is None:
        return tensor._handle if isinstance(tensor._handle, InitHandle) else None
    return None
