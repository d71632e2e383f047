"""Notices what happens to parameters behind the engine's back, and mends it or raises."""

import torch
from torch import nn

from shardline._params.adoption import whole_weight
from shardline._params.handle import ParamHandle
from shardline._params.sharded_tensor import ShardedTensor
from shardline._params.tensors import reattach_hooks
from shardline._runtime.runtime import Runtime
from shardline._util.checksum import checksum


class WriteGuard:
    def __init__(self, model: nn.Module, handles: list[ParamHandle]) -> None:
        self._model = model
        self._handles = handles
        self._wholes = {handle: whole_weight(handle) for handle in handles if not handle.sharded}
        self._identities = {handle: handle.param._cdata for handle in handles if handle.sharded}
        self._homes = self._find_homes()
        self._versions = {handle: handle.param._version for handle in self._wholes}
        self._suspects: set[ParamHandle] = set()

    def check(self) -> None:
        for handle in self._wholes:
            self.check_handle(handle)
        for handle in self._identities:
            self.check_handle(handle)
        if any(home.get(key) is not param for home, key, param in self._homes):
            self._homes = self._find_homes()

    def check_handle(self, handle: ParamHandle) -> None:
        param = handle.param
        if handle.sharded:
            # Even a `model.to(...)` that changes nothing swaps the tensor inside the parameter.
            if param._cdata != self._identities[handle]:
                if not isinstance(param, ShardedTensor) or param._handle is not handle:
                    raise _replaced(handle)
                reattach_hooks(param)
                self._identities[handle] = param._cdata
            return
        whole = self._wholes[handle]
        if not param.is_set_to(whole) or param.dtype != handle.dtype:  # As after `param.data = x`.
            if (param.shape, param.dtype, param.device) != (
                handle.shape,
                handle.dtype,
                whole.device,
            ):
                raise _replaced(handle)
            whole.copy_(param.detach().clone())
            param.data = whole
            self.suspect(handle)

    def suspect(self, handle: ParamHandle) -> None:
        """Says that the weight may have been written in a way that torch does not count."""
        if not handle.sharded:
            self._suspects.add(handle)

    def compare_writes(self, runtime: Runtime) -> None:
        """Collective. Whole weights that some rank has written must still be alike on all."""
        if runtime.ranks == 1:
            runtime.edits.forget()
            return
        native, name = runtime.native, runtime.connection.rendezvous.name
        self._suspects.update(h for h, seen in self._versions.items() if h.param._version != seen)
        found = native.exchange(
            [len(self._suspects), runtime.edits.summary()], "the search for writes"
        )
        runtime.edits.compare(found[1::2])
        if not any(found[::2]):
            return
        handles = list(self._wholes)
        flags = native.exchange(
            [handle in self._suspects for handle in handles], "the list of writes"
        )
        handles = [handle for i, handle in enumerate(handles) if any(flags[i :: len(handles)])]
        sums = native.exchange([checksum(self._wholes[h]) for h in handles], "the check of writes")
        for i, value in enumerate(sums):
            rank, place = divmod(i, len(handles))
            if value != sums[place]:
                raise RuntimeError(
                    f"{handles[place].name!r} was written differently on {name([rank])} and on "
                    f"{name([0])}. Write it on every rank, or inside GatheredParameters with a "
                    "modifier_rank"
                )
        self._suspects.clear()

    def accept_versions(self) -> None:
        """After the engine's own update."""
        self._versions = {handle: handle.param._version for handle in self._wholes}

    def _find_homes(self) -> list[tuple[dict[str, nn.Parameter | None], str, torch.Tensor]]:
        homes = [
            (module._parameters, key, param)
            for module in self._model.modules()
            for key, param in module._parameters.items()
            if param is not None
        ]
        in_model = {id(param) for _, _, param in homes}
        for handle in self._handles:
            if handle.param.requires_grad and id(handle.param) not in in_model:
                raise _replaced(handle)
        return list(homes)


def _replaced(handle: ParamHandle) -> RuntimeError:
    return RuntimeError(
        f"{handle.name!r} was replaced, or given another shape, dtype or device, after initialize. "
        "Change the model before initialize, or write into the parameter with `copy_`"
    )
