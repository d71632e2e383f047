"""Notices what happens to parameters behind the engine's back, and mends it or raises."""

import contextlib
import enum
import operator
from collections.abc import Iterator
from typing import Any

from torch import nn

from shardline._params.added import AddedParameters
from shardline._params.handle import ParamHandle
from shardline._params.init_store import shared_memory_error
from shardline._params.parked_weights import ParkedWeights
from shardline._params.sharded_tensor import ShardedTensor
from shardline._params.tensors import data_of, local_of, reattach_hooks, swap_in
from shardline._params.weight_aliases import find_overlap
from shardline._params.weight_homes import Homes
from shardline._params.weight_writes import PendingWrites
from shardline._runtime.runtime import Runtime
from shardline._util.checksum import checksums
from shardline._util.logging import logger


class _State(enum.IntFlag):
    """What a rank tells the others about a weight."""

    WRITTEN = enum.auto()
    # The rest are for sharded weights.
    ALIASED = enum.auto()
    ALIAS_CHANGED = enum.auto()
    SWAPPED = enum.auto()
    LOST = enum.auto()


class WriteGuard:
    """Before the engine uses the weights, call `check` and `compare_writes`, and enter `lent`."""

    def __init__(self, model: nn.Module, handles: list[ParamHandle], runtime: Runtime) -> None:
        self._model = model
        self._handles = handles
        self._runtime = runtime
        self._pending = handles[0].pending if handles else PendingWrites()
        self._wholes = [handle for handle in handles if not handle.sharded]
        self._homes = Homes(self._wholes)
        self._params = [handle.local for handle in handles]
        self._distributed = [handle for handle in handles if handle.distribution]
        # `swap_tensors` exchanges these along with the tensor inside a parameter.
        self._attributes = [vars(param) for param in self._params]
        # Sharded parameters that it has given a tensor which the engine has yet to take in.
        self._swapped: set[ParamHandle] = set()
        # Sharded weights that had an alias on some rank at the last comparison.
        self._aliased: list[ParamHandle] = []
        # Where compiled graphs know that whole weights are, if they have ever left home.
        self._addresses: dict[ParamHandle, int] = {}
        self._places = self._find_places()
        self._parked: ParkedWeights | None = None
        self._added = AddedParameters(model, runtime.edits)
        self._pending.exposed.clear()
        self.accept_versions()

    def park(self, pinned: bool) -> None:
        """Collective. Moves the whole weights to the host, until something needs one.

        That also frees the bucket that publishes them, which an engine has even if it has none.
        """
        if self._parked is not None:
            return
        self.check()
        homes = self._homes
        if shared := next((h for h in self._wholes if h in homes.away or homes.has_views(h)), None):
            logger.warning(
                "the weights that are not sharded stay on the GPU, since another tensor or an "
                "autograd graph shares the memory of %s",
                shared.label,
            )
            return
        self._parked = ParkedWeights(self._model, self._wholes, self._runtime, pinned, self.unpark)
        self._homes = Homes([])

    def unpark(self) -> None:
        if self._parked is not None:
            self._parked.unpark()
            self._parked, self._homes = None, Homes(self._wholes)
            self._addresses = dict.fromkeys(self._wholes, 0)
            self.check()

    def before_forward(self, compiled: bool) -> None:
        """With `compiled`, graphs will read the engine's shards and nothing else."""
        self.unpark()
        self.find_swaps()
        if self._pending.aliases or self._swapped:
            self.check()
            swapped = {handle.index for handle in self._swapped}
            for index in sorted(swapped | self._pending.aliases.keys()) if compiled else ():
                self.take_in(self._handles[index])

    def check(self) -> None:
        """Raises if a parameter no longer fits the engine. It needs no other rank."""
        self.unpark()
        self.find_swaps()
        for handle in self._homes.find_away():
            _check_fit(handle)
            self._pending.suspects.add(handle.index)
        if self._homes.away or self._pending.aliases:
            aliases = {self._handles[i]: a.tensor for i, a in self._pending.aliases.items()}
            self._pending.drop_aliases(handle.index for handle in self._homes.bring_home(aliases))
        for handle in self._homes.away | self._addresses.keys():
            address = handle.local.data_ptr()
            if handle.param.requires_grad and self._addresses.get(handle) != address:
                self._addresses[handle] = address
                self._runtime.port.register(handle.index, address)
        if not self._are_in_place():
            self._places = self._find_places()

    def _are_in_place(self) -> bool:
        places, keys, params = self._places
        try:
            return all(map(operator.is_, map(operator.getitem, places, keys), params))
        except KeyError:
            return False

    def find_swaps(self) -> None:
        """The part of `check` that must come before autograd records a use of a parameter."""
        for handle in self._distributed:
            _follow_swap(handle)
        if all(map(operator.is_, map(vars, self._params), self._attributes)):
            return
        for handle, attributes in zip(self._handles, self._attributes, strict=True):
            if handle.local.__dict__ is not attributes:
                self._look_at_swap(handle)

    def _look_at_swap(self, handle: ParamHandle) -> None:
        param = handle.local
        _check_fit(handle)
        reattach_hooks(param)
        self._attributes[handle.index] = vars(param)
        if not handle.sharded:
            if isinstance(param, ShardedTensor):
                raise _replaced(handle)
        elif _is_own(handle):  # Even a `model.to(...)` that changes nothing swaps the tensor.
            self._swapped.discard(handle)
        else:
            self._swapped.add(handle)

    def take_in(self, handle: ParamHandle) -> None:
        """Collective. Gives the engine values of a sharded weight that only the user has so far."""
        _follow_swap(handle)
        if vars(handle.local) is not self._attributes[handle.index]:
            self._look_at_swap(handle)
        if not handle.sharded:
            self.unpark()
            if not self._homes.look_at(handle):
                _check_fit(handle)
        elif handle in self._swapped:
            self._shard_again(handle)
        elif (alias := self._pending.aliases.get(handle.index)) and alias.has_changed():
            _rewrite(handle)

    def _shard_again(self, handle: ParamHandle) -> None:
        value = data_of(handle.local)
        try:
            swap_in(handle.local, ShardedTensor.of(handle), keep_grad=True)
        except RuntimeError as error:
            raise _replaced(handle) from error
        handle.local.data = value
        self._look_at_swap(handle)

    def compare_writes(self, everything: bool = False) -> None:
        """Collective. Raises unless the ranks agree on every weight that one may have written.

        With `everything` it also compares the whole weights that show no sign of a write.
        """
        self.compare(self.survey(everything))

    def survey(self, everything: bool = False) -> dict[int, int]:
        """The first half of `compare_writes`, which needs no other rank.

        If it finds nothing on any rank, and the ranks' edits are the same, that is enough.
        """
        self.unpark()
        self._aliased = []
        if self._runtime.ranks > 1:
            self._added.note_writes()
        return self._states(everything)

    def compare(self, own: dict[int, int]) -> None:
        """Collective. The second half, with what `survey` has found."""
        edits = self._runtime.edits
        found = self._exchange([len(own), edits.summary()], "the search for writes")
        edits.compare(found[1::2])
        if not any(found[::2]):
            return
        count = len(self._handles)
        rows = self._exchange([own.get(i, 0) for i in range(count)], "the list of writes")
        written = []
        for handle in self._handles:
            states = [_State(state) for state in rows[handle.index :: count]]
            if self._reconcile(handle, states):
                written.append(handle)
        if written and self._runtime.ranks > 1:
            self._compare(written)
        self._pending.digests.clear()
        self._pending.suspects.clear()
        # A view that the script still has may be written at any time.
        for handle in [self._handles[index] for index in self._pending.exposed]:
            if not self._homes.has_views(handle):
                self._pending.exposed.remove(handle.index)

    def _exchange(self, own: list[int], label: str) -> list[int]:
        return own if self._runtime.ranks == 1 else self._runtime.native.exchange(own, label)

    def _states(self, everything: bool) -> dict[int, int]:
        pending = self._pending
        pending.find_lost_writes()
        if self._runtime.ranks > 1:
            pending.suspects.update(
                handle.index
                for handle, seen in zip(self._wholes, self._versions, strict=True)
                if everything or handle.version != seen
            )
            exposed = (self._handles[index] for index in pending.exposed)
            pending.suspects.update(h.index for h in exposed if h.param.requires_grad)
        states: dict[int, int] = dict.fromkeys(
            pending.suspects | pending.digests.keys(), _State.WRITTEN
        )
        for index, alias in pending.aliases.items():
            changed = _State.ALIAS_CHANGED if alias.has_changed() else 0
            states[index] = states.get(index, 0) | _State.ALIASED | changed
        states.update({handle.index: _State.SWAPPED for handle in self._swapped})
        states.update(dict.fromkeys(pending.lost, _State.LOST))
        return states

    def _reconcile(self, handle: ParamHandle, states: list[_State]) -> bool:
        """Collective. Takes every rank's state, and returns whether to compare the values."""
        if _State.LOST in states:
            self._pending.lost.discard(handle.index)
            raise RuntimeError(
                f"the memory that GatheredParameters gave {handle.label} was written on "
                f"{self._name(states.index(_State.LOST))} after the block had ended, which cannot "
                "reach the shards. Write it inside the block"
            )
        if swapped := _State.SWAPPED in states:
            if rank := next((r for r, state in enumerate(states) if state != states[0]), 0):
                raise self._disagreement(handle, rank)
            self._shard_again(handle)
        elif any(_State.ALIAS_CHANGED in state for state in states):
            _rewrite(handle)
        if swapped or any(_State.ALIASED in state for state in states):
            self._aliased.append(handle)
        return any(state & ~_State.ALIASED for state in states)

    def _compare(self, handles: list[ParamHandle]) -> None:
        digests = self._pending.digests
        wholes = iter(checksums(data_of(h.local) for h in handles if not h.sharded))
        own = [digests.get(h.index, 0) if h.sharded else next(wholes) for h in handles]
        sums = self._exchange(own, "the check of writes")
        for i, value in enumerate(sums):
            rank, place = divmod(i, len(handles))
            pieces = handles[place].pieces
            first = pieces.index(pieces[rank]) if pieces else 0  # Of those with the same experts.
            if value != sums[first * len(handles) + place]:
                raise self._disagreement(handles[place], rank, first)

    def _name(self, rank: int) -> str:
        return self._runtime.mesh.name([rank])

    def _disagreement(self, handle: ParamHandle, rank: int, first: int = 0) -> RuntimeError:
        return RuntimeError(
            f"{handle.label} was written differently on {self._name(rank)} and on "
            f"{self._name(first)}. Make the same write on every rank, or write it inside "
            "GatheredParameters with a modifier_rank"
        )

    def lent(self, handle: ParamHandle | None = None) -> contextlib.AbstractContextManager[None]:
        """Goes around the engine's own reading of one weight, or of all."""
        if handle is None or not handle.sharded:
            self.unpark()
        away = self._homes.away if handle is None else self._homes.away & {handle}
        return self._homes.lent(away, writes=False)

    @contextlib.contextmanager
    def lent_for_writing(self, update: bool) -> Iterator[None]:
        """Collective, right after `compare_writes`. Goes around an update or a restore."""
        if update and (self._homes.away or self._pending.aliases):
            self._check_no_overlap()
        self._pending.expire_blocks()
        with self._homes.lent(self._homes.away, writes=True):
            yield
        for handle in self._aliased:
            handle.update_alias()

    def _check_no_overlap(self) -> None:
        """PyTorch would apply both parameters' updates to the one memory."""
        aliases = self._pending.aliases
        trained = {
            handle: aliases[handle.index].tensor if handle.index in aliases else handle.local
            for handle in self._handles
            if handle.param.requires_grad and (owner := handle.owner()) and owner.trains(handle)
        }
        if pair := find_overlap(trained):
            raise shared_memory_error(pair[0].name, pair[1].name)

    def accept_versions(self) -> None:
        """After the engine's own update."""
        self._versions = [handle.version for handle in self._wholes]

    def _find_places(self) -> tuple[list[Any], list[str], list[nn.Parameter]]:
        """For each parameter of each module: its dictionary, its key there, and itself."""
        places = [
            (module._parameters, key, param)
            for module in self._model.modules()
            for key, param in module._parameters.items()
            if param is not None
        ]
        in_model = {id(param) for _, _, param in places}
        for handle in self._handles:
            if handle.param.requires_grad and id(handle.param) not in in_model:
                raise _replaced(handle)
        return [p[0] for p in places], [p[1] for p in places], [p[2] for p in places]


def _follow_swap(handle: ParamHandle) -> None:
    """For a DTensor that may have been given another local tensor."""
    distribution, local = handle.distribution, handle.local
    if distribution and local_of(handle.param) is not local and not distribution.take_back(local):
        raise _replaced(handle)


def _is_own(handle: ParamHandle) -> bool:
    """Whether the parameter stands for all of its sharded weight, in the engine's order."""
    param = handle.local
    bound = isinstance(param, ShardedTensor) and param._binding is handle.binding
    return bound and param.is_contiguous()


def _rewrite(handle: ParamHandle) -> None:
    """Collective. A write starts from the alias's values."""
    handle.begin_write()
    handle.end_write(written=True)


def _check_fit(handle: ParamHandle) -> None:
    param = handle.local
    if (param.shape, param.dtype, param.device) != (handle.shape, handle.dtype, handle.device):
        raise _replaced(handle)


def _replaced(handle: ParamHandle) -> RuntimeError:
    return RuntimeError(
        f"{handle.name!r} was replaced, or given another shape, dtype or device, after initialize. "
        "Change the model before initialize or after destroy(), or write into the parameter with "
        "`copy_`"
    )
