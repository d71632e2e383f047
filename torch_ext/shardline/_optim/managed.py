"""The user's optimizer while an engine has its parameters."""

import collections
import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from shardline._native import Algorithm, Hyperparameters, StepState
from shardline._optim import lost_state
from shardline._optim.adafactor import FactoredUpdate, is_factored
from shardline._optim.classes import Classes
from shardline._optim.copies import OptimizerCopies
from shardline._optim.disk_state import DiskState, WholeStateOnDisk
from shardline._optim.holdings import Holdings, with_wrapped
from shardline._optim.masters import masters_shown
from shardline._optim.object_graph import belongs_on
from shardline._optim.optimizers import count_moments, hyperparameters_of, is_fused, state_keys
from shardline._optim.parked_state import ParkedState
from shardline._optim.replication import broadcast_bytes
from shardline._optim.settings import Settings
from shardline._optim.stand_in import Call, StandIn
from shardline._optim.state_stores import EngineStore, OwnerStore, OwnStore, ShardStore, widened
from shardline._optim.state_view import StateStore, StateView
from shardline._optim.step_call import (
    around_step,
    calls_hooks,
    has_hooks,
    has_wrapper,
)
from shardline._optim.torch_update import TorchUpdate
from shardline._options import Tier
from shardline._params.handle import ParamHandle
from shardline._params.partitioned_tensor import PartitionedTensor
from shardline._params.tensors import data_of
from shardline._runtime.runtime import Runtime
from shardline._util.bridge import from_capsule, to_capsule
from shardline._util.freed_memory import return_freed_memory

# The settings and the parameters of each group.
Groups = list[tuple[Hyperparameters, list[ParamHandle]]]


class Pending(NamedTuple):
    """An update that is about to be made."""

    members: list[list[ParamHandle]]  # Of each group.
    present: list[int]  # The indices of the parameters that have a gradient.


class Updater(Protocol):
    """The session, which documents these."""

    @property
    def scales_loss(self) -> bool: ...
    def preview(self) -> StepState: ...
    def updating(self, reads_weights: bool) -> contextlib.AbstractContextManager[Pending]: ...
    def apply(self, groups: Groups) -> StepState: ...
    def show_kept_gradients(self) -> None: ...


class _SkippedError(Exception):
    """Leaves the optimizer's `step` before its body runs."""


def refuse_step() -> NoReturn:
    raise RuntimeError("the engine holds the gradients: call engine.step(), not optimizer.step()")


class ManagedOptimizer:
    """Does the optimizer's updates, and keeps its `state` and its own methods true."""

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        handles: list[ParamHandle],
        runtime: Runtime,
        origins: set[torch.device],
    ) -> None:
        """Collective. Rank 0's state wins. Call `add` for each parameter, and then `settle`.

        `origins` are the devices that the parameters were on before the engine took them.
        """
        self.optimizer = optimizer
        # It, and those that it wraps.
        self.optimizers = with_wrapped(optimizer)
        self.classes = Classes(self.optimizers)
        self.settings = Settings(self.optimizers, self.classes)
        self.update: TorchUpdate | None = None
        is_split = any(handle.distribution or handle.region for handle in handles)
        if is_fused(optimizer):
            self._hyperparameters = hyperparameters_of(optimizer)
        elif len(self.optimizers) == 1 and is_factored(optimizer, runtime):
            self.update = FactoredUpdate(optimizer, runtime, is_split)
        else:
            self.update = TorchUpdate(optimizer, runtime, len(self.optimizers) > 1, is_split)
        self.device = self.update.device if self.update else runtime.device
        # Otherwise kernels do the update, and the body of `step` finds no gradients.
        self._runs_own_step = not isinstance(self.update, FactoredUpdate | None)
        self._runtime = runtime
        store = self._make_store()
        self.view = None if store is None else StateView(optimizer, store)
        self.disk: DiskState | None = None
        self._whole_on_disk: WholeStateOnDisk | None = None
        if runtime.options.offload_state.tier is Tier.DISK:
            self._use_disk(store)
        self._handles = {id(handle.param): handle for handle in handles}
        self._step_type = type(optimizer).step
        self._stepping = False  # `step` is being called by us.
        self._inside = False  # The optimizer's own code is running.
        self.in_update = False  # The parameters have gradients that are the update's alone.
        self.parked = ParkedState()
        self._may_rest = False  # State may have come into memory since `rest`.
        self._take_over(model, origins)
        self._copies = None
        if self.update is not None and self.view is None and runtime.ranks > 1:
            self._copies = OptimizerCopies(self.optimizers, self.classes, runtime)
            self.update.unify = self._copies.unify
        guard = functools.partial(_guard_step, weakref.ref(self))
        hooked = [member for member in self.optimizers if calls_hooks(member)]
        self._guards = [member.register_step_pre_hook(guard) for member in hooked]
        self._methods = [
            StandIn(member, name, self.call)
            for member in self.optimizers
            for name in _own_methods(member)
        ]

    def _make_store(self) -> StateStore | None:
        if self.update is None:
            return EngineStore(state_keys(self.optimizer))
        if isinstance(self.update, FactoredUpdate):
            return self.update.store
        if self.update.needs == "tensors":
            return OwnerStore(self._runtime, self.device, self.classes, self.update.parts)
        return ShardStore(self.device) if self.update.needs == "elements" else None

    def _use_disk(self, store: StateStore | None) -> None:
        if self.update is None:
            return
        self.disk = DiskState(self._runtime, self.classes)  # It also takes gradients that are kept.
        if isinstance(store, ShardStore):
            store.disk = self.disk
        elif store is None:
            self._whole_on_disk = WholeStateOnDisk(self.optimizers, self.disk)

    def _take_over(self, model: nn.Module, origins: set[torch.device]) -> None:
        """State that it has made from the weights or at random may differ between ranks."""
        holdings = Holdings(self.optimizer, model)
        for raw in holdings.graph.storages if self._runtime.ranks > 1 else ():
            broadcast_bytes(self._runtime, raw, 0, "the optimizer's first state")
        if self.view is None:
            self._fit_whole_state()
            for tensor in holdings.tensors:
                follows = tensor.device in origins and belongs_on(tensor, tensor.device)
                if follows and tensor.device != self.device:
                    tensor.data = tensor.data.to(self.device)

    def _fit_whole_state(self, widen: bool = True) -> None:
        for member in self.optimizers:
            for param, entry in getattr(member, "state", {}).items():
                if (handle := self._handles.get(id(param))) and isinstance(entry, dict):
                    for key, value in entry.items():
                        if isinstance(value, PartitionedTensor):  # It is another engine's.
                            entry[key] = value.clone().to(self.device)
                        elif widen and torch.is_tensor(value) and value.shape == handle.shape:
                            entry[key] = widened(value, handle)

    def add(self, handle: ParamHandle) -> None:
        """For a parameter that is new to the optimizer."""
        if self.update is not None:
            self.update.add(handle)
        if self.view is not None:
            self.view.add(handle)

    def settle(self) -> None:
        """Collective. Takes in the user's changes to `optimizer.state`."""
        self.parked.unpark()
        self._may_rest = self.disk is not None
        if self._whole_on_disk is not None:
            self._whole_on_disk.load()
        if self.view is not None:
            self.view.settle()
        elif self._copies is not None:
            self._copies.note_writes()

    def rest(self) -> None:
        """Writes to the disk, if it belongs there, what a step, a save or a load has brought in."""
        if not self._may_rest or self._inside:
            return
        self._may_rest = False
        if self._whole_on_disk is not None:
            self._whole_on_disk.store()
        elif self.view is not None and isinstance(store := self.view.store, ShardStore):
            store.rest(list(store.entries), store.entries)
        return_freed_memory(torch.device("cpu"))

    def park(self, pinned: bool) -> None:
        """Moves the state of an optimizer that runs its own step to the host, until it is used."""
        if self.view is None:
            states = [getattr(member, "state", {}) for member in self.optimizers]
        else:
            states = [self.view.store.entries] if isinstance(self.view.store, OwnStore) else []
        self.parked.park([list(state.values()) for state in states], pinned)

    def accept_restored(self) -> None:
        """The state has come from a checkpoint, and so not from the user."""
        if self._copies is not None:
            self._copies.accept()

    def refresh(self) -> None:
        """Collective. Shows the present state in the entries that the user holds."""
        if self.view is not None:
            self.view.refresh()

    def step(self, session: Updater) -> StepState:
        """Collective. One update, within the user's hooks on `step` and wrappers around it."""
        optimizer, results = self.optimizer, list[StepState]()
        lost_state.check(optimizer)
        self.settings.given()
        region = functools.partial(self._region, session, results)
        customised = has_hooks(optimizer) or has_wrapper(optimizer)
        customised |= type(optimizer).step is not self._step_type
        if not customised or (self._runs_own_step and not calls_hooks(optimizer)):
            with self._calling_step(), region([]):
                if self._runs_own_step:
                    optimizer.step()
            return results[0]

        looks = session.scales_loss or self._runtime.options.max_norm
        decision = session.preview() if looks else None
        if decision and decision.skipped and session.scales_loss:  # As under torch's GradScaler.
            return self.drop_step(session)
        with self._clipped_first(decision):
            with self._calling_step(), around_step(optimizer, region, not self._runs_own_step):
                optimizer.step()
            state = results[0] if results else self.drop_step(session)
        if decision and not decision.skipped:
            state.gradient_norm = decision.gradient_norm
        return state

    @contextlib.contextmanager
    def _calling_step(self) -> Iterator[None]:
        self._stepping = True
        try:
            yield
        except _SkippedError:
            pass
        finally:
            self._stepping = False

    @contextlib.contextmanager
    def _clipped_first(self, decision: StepState | None) -> Iterator[None]:
        """A loop clips before it calls `step`. So hooks see that, and have the last word."""
        limit, native = self._runtime.options.max_norm, self._runtime.native
        if not limit or decision is None or decision.skipped:
            yield
            return
        if (factor := limit / (decision.gradient_norm + 1e-6)) < 1:  # As in `DecideStep`.
            for group in self.optimizer.param_groups:
                for param in (param for param in group["params"] if param.grad is not None):
                    param.grad.mul_(factor)
        native.set_clipping(False)
        try:
            yield
        finally:
            with contextlib.suppress(RuntimeError):  # The engine has failed.
                native.set_clipping(True)

    @contextlib.contextmanager
    def gradients_restored(self, handles: list[ParamHandle]) -> Iterator[None]:
        """Keeps copies of their gradients meanwhile, in the tier of the optimizer's state."""
        runtime, copies = self._runtime, dict[int, torch.Tensor]()
        offloads = runtime.options.offload_state.tier is not Tier.DEVICE
        for handle in handles:
            if (own := runtime.native.read_gradient(handle.index, False)) is not None:
                copy = data_of(from_capsule(own, torch.float32))
                copies[handle.index] = copy = copy.cpu() if offloads else copy
                if self.disk is not None:
                    self.disk.store(handle.index, f"the gradient of {handle.label}", [copy])
        yield
        while copies:
            index, copy = copies.popitem()
            if self.disk is not None:
                self.disk.load(index)
            runtime.native.write_gradient(index, to_capsule(copy.to(runtime.device)))

    def drop_step(self, session: Updater) -> StepState:
        """Collective. Ends the window without an update, since `step` has not been called."""
        with session.updating(reads_weights=False):
            return session.apply([])

    @contextlib.contextmanager
    def _region(
        self, session: Updater, results: list[StepState], arguments: list[Any]
    ) -> Iterator[None]:
        """Goes around the body of `step`, which for a fused update then finds no gradients."""
        if results:
            raise RuntimeError("optimizer.step() was called twice for one window's gradients")
        if not self._runs_own_step and any(map(callable, arguments)):
            raise RuntimeError("the fused update cannot call a closure that `step` is given")
        with session.updating(reads_weights=self.update is not None) as pending:
            if (update := self.update) is None:
                settings = [self._hyperparameters(group) for group in self.optimizer.param_groups]
            else:
                update.compare_settings()
                decision = self._runtime.native.preview_step()
                if isinstance(update, FactoredUpdate) and not decision.skipped:
                    update.run(pending.members, set(pending.present), decision.gradient_scale)
                elif not decision.skipped:
                    with self._own_step(update, pending, decision.gradient_scale, arguments):
                        yield
                assign = Hyperparameters()
                assign.algorithm = Algorithm.ASSIGN
                settings = [assign] * len(pending.members)
            results.append(session.apply(list(zip(settings, pending.members, strict=True))))
        self.refresh()
        if not self._runs_own_step:
            yield
        session.show_kept_gradients()
        if self._runs_own_step and decision.skipped:
            raise _SkippedError

    @contextlib.contextmanager
    def _own_step(
        self, update: TorchUpdate, pending: Pending, scale: float, arguments: list[Any]
    ) -> Iterator[None]:
        handles = [handle for group in pending.members for handle in group]
        present = set(pending.present)
        if self.view is not None and isinstance(self.view.store, OwnStore):
            self.view.store.note_used([h for h in handles if h.index in present])
        with update.stepping(handles, present, scale, self._call, self.classes, bool(arguments)):
            yield

    @contextlib.contextmanager
    def _call(self, own: list[ParamHandle]) -> Iterator[None]:
        """Goes around a call of the step, which finds the state of these parameters in memory."""
        with contextlib.ExitStack() as stack:
            if self.view is not None and isinstance(store := self.view.store, ShardStore):
                stack.enter_context(store.in_memory(own))
                stack.enter_context(self.view.replaced(store.entries, own))
            stack.enter_context(self._entered())
            self.in_update = True
            stack.callback(setattr, self, "in_update", False)
            yield

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        self._inside = True
        try:
            yield
        finally:
            self._inside = False

    def call(self, name: str, method: Call) -> Any:
        """Runs one of the optimizer's own methods, which sees the masters as `step` does."""
        if self._inside:
            return method()
        if name != "zero_grad":
            self.parked.unpark()
        loading = self._loading() if name == "load_state_dict" else contextlib.nullcontext()
        with loading, self._entered(), masters_shown(self._handles.values(), self.device):
            return method()

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        if self.view is None:
            yield
            self._fit_whole_state(widen=False)
            return
        before = self.optimizer.state, self.optimizer.param_groups
        yield
        try:
            self.view.check()
        except ValueError:
            self.optimizer.state, self.optimizer.param_groups = before
            raise
        del before  # Or its tensors would be copied, for the sake of whoever holds them.
        self.view.settle()

    def remove(self) -> None:
        """Gives the optimizer its own methods back. Its state can still be read."""
        for guard in self._guards:
            guard.remove()
        for method in self._methods:
            method.remove()

    def close(self) -> None:
        """Frees the state that is sharded, or would be on more ranks, and marks it as lost."""
        self.settings.hand_on()
        optimizer, is_lost = self.optimizer, True
        self.disk, self._may_rest = None, False
        if (whole := self._whole_on_disk) is not None:  # The optimizer keeps its state.
            self._whole_on_disk = None
            with contextlib.suppress(RuntimeError):  # A look at a damaged entry raises again.
                whole.load()
        if self.view is not None:
            with contextlib.suppress(RuntimeError):  # The engine has failed.
                is_lost = self.view.has_state()
                self.view.close()
            is_lost &= self.update is not None or count_moments(optimizer) > 0
        elif self.update is not None and self.update.can_shard:
            state = optimizer.state
            is_lost = any(entry for key, entry in state.items() if id(key) in self._handles)
            others = {key: entry for key, entry in state.items() if id(key) not in self._handles}
            optimizer.state = collections.defaultdict(dict, others)
        else:
            is_lost = False
        if is_lost:
            lost_state.mark(optimizer)


def _guard_step(managed: Callable[[], ManagedOptimizer | None], *_: Any) -> None:
    if (alive := managed()) is not None and not alive._stepping:
        refuse_step()


def _own_methods(optimizer: Optimizer) -> list[str]:
    """Those that may use the parameters' values or dtype."""
    names = {
        name
        for kind in type(optimizer).__mro__
        if not kind.__module__.startswith("torch.")
        for name in vars(kind)
        if inspect.isfunction(inspect.getattr_static(optimizer, name)) and name[0] != "_"
    }
    return sorted((names | {"load_state_dict"}) - {"step", "zero_grad"} - vars(optimizer).keys())
