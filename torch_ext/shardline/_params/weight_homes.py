"""Whole weights whose parameters have left the engine's memory, as by `param.data = other`.

Such a parameter is *away*. It stays on the other tensor's memory, and earlier views stay on the
engine's, as in PyTorch. The engine borrows its own memory back whenever it needs the values. The
parameter comes *home* once no other tensor could tell the difference.
"""

import contextlib
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch

from shardline._params.handle import ParamHandle
from shardline._params.tensors import DATA, data_of, local_of
from shardline._params.weight_aliases import can_be_written, count_users, store, unshared

# By the identity of the home's storage.
_residents = weakref.WeakValueDictionary[int, ParamHandle]()
_storage_address: Callable[[torch.Tensor], int] = vars(torch._C)["_storage_address"]


def find_resident(tensor: torch.Tensor) -> ParamHandle | None:
    """The whole weight in whose home the tensor lies, however it was derived."""
    tensor = local_of(tensor)
    has_storage = torch._C._has_storage(tensor)
    return _residents.get(_storage_address(tensor)) if has_storage else None


class Homes:
    def __init__(self, handles: Iterable[ParamHandle]) -> None:
        """The parameters must be at home."""
        self._tensors: dict[ParamHandle, torch.Tensor] = {}
        for handle in handles:
            self._set_home(handle, data_of(handle.local))
        self._addresses = {handle: home.data_ptr() for handle, home in self._tensors.items()}
        self._params = [handle.local for handle in self._tensors]
        self._dtypes = [handle.dtype for handle in self._tensors]
        self.away: set[ParamHandle] = set()

    def _set_home(self, handle: ParamHandle, home: torch.Tensor) -> None:
        self._tensors[handle] = home
        _residents[_storage_address(home)] = handle

    def look_at(self, handle: ParamHandle) -> bool:
        """Finds out where the parameter is, and returns whether that is at home."""
        param, home, address = handle.local, self._tensors[handle], self._addresses[handle]
        if param.data_ptr() == address and param.is_set_to(home) and param.dtype == handle.dtype:
            if self.away:
                self.away.discard(handle)
            return True
        if home.data_ptr() != address:  # `share_memory_` moves a storage with all its tensors.
            self._set_home(handle, handle.engine_memory())
        self.away.add(handle)
        return False

    def find_away(self) -> list[ParamHandle]:
        """Looks at all. It runs twice a step, so the usual answer takes no Python call for each."""
        params = self._params
        if (
            not self.away
            and list(map(torch.Tensor.data_ptr, params)) == list(self._addresses.values())
            and all(map(torch.Tensor.is_set_to, params, self._tensors.values()))
            and list(map(operator.attrgetter("dtype"), params)) == self._dtypes
        ):
            return []
        return [handle for handle in self._tensors if not self.look_at(handle)]

    def has_views(self, handle: ParamHandle) -> bool:
        """Whether the user has other tensors over the engine's memory."""
        return count_users(self._tensors[handle]) > (1 if handle in self.away else 2)

    def bring_home(self, others: dict[ParamHandle, torch.Tensor]) -> list[ParamHandle]:
        """Does so where nobody can tell. `others` may share storages with the parameters that are
        away, and the result lists those of them that the user cannot reach."""
        for handle in self.away:
            if not can_be_written(handle.local):
                DATA.__set__(handle.local, data_of(handle.local).contiguous())
        free = unshared({handle: handle.local for handle in self.away} | others)
        for handle in free:
            if handle in self.away and not self.has_views(handle):
                store(self._tensors[handle], data_of(handle.local))
                DATA.__set__(handle.local, self._tensors[handle])
                self.away.remove(handle)
        return [handle for handle in free if handle in others]

    @contextlib.contextmanager
    def lent(self, handles: Iterable[ParamHandle], writes: bool) -> Iterator[None]:
        """Inside, the engine's memory has the values of these parameters, which are away.

        With `writes`, the parameters take what the engine leaves there.
        """
        homes = {handle: self._tensors[handle] for handle in handles}
        params = {handle: data_of(handle.local) for handle in homes}
        viewed = {h: home.to("cpu", copy=True) for h, home in homes.items() if self.has_views(h)}
        # A parameter may be on another's home, as when two have exchanged their data.
        storages = {home.untyped_storage()._cdata for home in homes.values()}
        overlapping = {
            h for h, param in params.items() if param.untyped_storage()._cdata in storages
        }
        given = params | {handle: params[handle].clone() for handle in overlapping}
        for handle, home in homes.items():
            store(home, given[handle])
        try:
            yield
        finally:
            # Or a frozen parameter would undo the update of a trained one whose memory it shares.
            changed = [h for h in homes if writes and not torch.equal(homes[h], given[h])]
            results = {handle: homes[handle].clone() for handle in changed if handle in overlapping}
            for handle in changed:
                if handle not in overlapping:
                    store(params[handle], homes[handle])
            for handle, values in viewed.items():
                store(homes[handle], values)
            for handle, values in results.items():
                store(params[handle], values)
