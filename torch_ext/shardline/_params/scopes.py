"""Holds each unit while its modules run, forward, backward or recomputed.

Forward, a `_Scope` goes around each call of a module that has sharded weights. It takes the place
that `Module.compile` uses, which is faster than a pair of hooks, goes around the user's own hooks,
and is left out of a copy of the module.

Backward, a hook on the nodes that made a module's results takes the hold again. Autograd runs nodes
in the reverse order of their making, so that is also where the layer before is done. What is left
is released when the graph is. An operator that finds its weight not held gathers it by itself, so
no result depends on this.

The root stays held after a pass, for a loss that reads the head, until the next pass or the step.
"""

import dataclasses
import enum
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from shardline._params.handle import ParamHandle
from shardline._params.held_unit import HeldUnit
from shardline._params.model_call import Around, ModelCall
from shardline._params.units import ROOT, UnitMap
from shardline._util import interrupts
from shardline._util.dynamo import hide_from_dynamo

_PLACE = "_compiled_call_impl"
_graph_task = torch._C._current_graph_task_id
_current_node: Callable[[], Any] = torch._C._current_autograd_node
_next_node_number = torch._C._autograd._get_sequence_nr
_is_autocast_on = torch._C._is_any_autocast_enabled
_Units = tuple[HeldUnit, ...]


class _Extent(enum.Enum):
    """What a call of a module is, if no other is running."""

    WHOLE = enum.auto()  # A forward pass, which trains unless gradients are off.
    PART = enum.auto()  # A pass through some layers.
    LOOSE = enum.auto()  # A use of the root, such as a call of the head. It needs no pass.


class Scopes:
    """Those of one model. They last as long as its weights are sharded, even without a session."""

    def __init__(self, model: nn.Module, units: UnitMap, handles: list[ParamHandle]) -> None:
        sharded = [handle for handle in handles if handle.sharded]
        members: dict[int, list[ParamHandle]] = {}
        for handle in sharded:
            members.setdefault(units.of_params[id(handle.param)], []).append(handle)
        held = {number: HeldUnit(own) for number, own in members.items()}
        self.is_empty = not held
        self._handles = {id(handle.param): handle for handle in sharded}
        self._root = held.get(ROOT)
        self.running: list[_Scope] = []
        self._resting: list[HeldUnit] = []  # Held by no running scope.
        self._in_backward = False
        self._nodes = range(0)  # The numbers of those whose scope `before_backward` saw last.
        self._ends_call = False
        self.is_served = False  # A rank may run the model alone, as `Serving` allows.
        self._model_scope: _Scope | None = None
        self._model_call: ModelCall | None = None
        for module in model.modules():
            _remove_scope(module)
            numbers = units.of_modules.get(id(module), ())
            own = tuple(held[number] for number in numbers if number in held)
            extent = _Extent.LOOSE if id(module) in units.loose else _Extent.PART
            extent = _Extent.WHOLE if id(module) in units.whole else extent
            has_sharded = any(id(param) in self._handles for param in module.parameters())
            if has_sharded and not isinstance(module, torch.jit.ScriptModule):
                scope = vars(module)[_PLACE] = _Scope(self, module, own, extent)
                self._model_scope = scope if module is model else self._model_scope
        for handle in handles:
            handle.running = self.running
        if held:
            self._any = sharded[0]
            self._native = self._any.native
        for unit in held.values():
            unit.on_demand = weakref.WeakMethod(self._hold_in_backward)

    def cover_compiled(self, model: nn.Module) -> None:
        """Puts what goes around a call of the model back, if `compile` has taken its place."""
        outermost = self._model_call or self._model_scope
        if outermost is not None and (inner := vars(model).get(_PLACE)) is not outermost:
            (self._model_scope or outermost).inner, vars(model)[_PLACE] = inner, outermost

    def surround(self, model: nn.Module, around: Around | None) -> None:
        """Has `around` go around each call of the model, outside its scope. None ends that."""
        self.cover_compiled(model)
        inner = self._model_call.inner if self._model_call else vars(model).get(_PLACE)
        self._model_call = ModelCall(model, around, inner) if around else None
        vars(model)[_PLACE] = self._model_call or inner

    def enter(self, scope: "_Scope") -> bool:
        """Collective. Returns whether the scope is the outermost of a forward pass."""
        outermost = False
        if not self.running:
            if owner := self._any.owner():  # The script may call only parts of the model.
                owner.find_swaps()
            if _graph_task() != -1:
                self._enter_backward()
                self._before_recomputation(scope.units)
            elif scope.extent is not _Extent.LOOSE:
                outermost = True
                self._begin_forward(scope)
        elif self._in_backward:
            self._before_recomputation(scope.units)
        taken = 0
        try:
            for unit in scope.units:
                unit.hold()
                unit.runs += 1
                taken += 1
        except BaseException:
            for unit in scope.units[:taken]:
                unit.runs -= 1
                unit.release()
            raise
        scope.records, scope.task = torch.is_grad_enabled(), _graph_task()
        self.running.append(scope)
        return outermost

    def _before_recomputation(self, units: _Units) -> None:
        """A layer stays held if one of its own nodes has asked for the recomputation."""
        node = _current_node()
        if node is None or node._sequence_nr() not in self._nodes:
            self._release_resting(units)

    def _begin_forward(self, scope: "_Scope") -> None:
        self.release() if scope.extent is _Extent.WHOLE else self.release_layers()
        self._any.pending.decoded_reads.clear()
        try:
            if scope.extent is _Extent.WHOLE and torch.is_grad_enabled() and not self.is_served:
                self._native.begin_forward()
            else:
                self._native.begin_call(False)
        except RuntimeError as error:
            self._any.explain(error)
            raise

    def leave(self) -> None:
        for unit in self.running.pop().units:
            unit.runs -= 1
            unit.awaits_loss = unit is self._root and not self._in_backward
            if unit is self._root and unit not in self._resting:
                self._resting.append(unit)
            else:
                unit.release()
            if not (unit.runs or self._in_backward):
                unit.drop_casts()

    def end_forward(self) -> None:
        """Collective. After an exception it is left out, and the next pass or step does it."""
        try:
            self._native.end_call()
        except RuntimeError as error:
            self._any.explain(error)
            raise

    def before_backward(self, units: _Units, nodes: range) -> None:
        """Collective. Autograd is about to run the nodes of a scope, from the last of `nodes`."""
        with interrupts.atomic:
            self._enter_backward()
            # A module that ends with a call of another has its last node in common with that.
            resting = self._resting
            if nodes.stop != self._nodes.stop:
                self._nodes = nodes
                self._release_resting(units)
            for unit in units:
                if unit not in resting:
                    unit.hold()
                    resting.append(unit)
                unit.restore_casts(nodes)

    def _hold_in_backward(self, unit: HeldUnit) -> None:
        """Collective. A gradient may enter a layer through a tensor that it has not returned."""
        with interrupts.atomic:
            self._enter_backward()
            unit.hold()
            self._resting.append(unit)

    def _enter_backward(self) -> None:
        if self._in_backward:
            return
        self._in_backward, self._nodes = True, range(0)
        if self._root is not None:
            self._root.awaits_loss = False
        torch.autograd.Variable._execution_engine.queue_callback(self._after_graph)
        if self.running or self._any.reads_alone:  # A forward pass may take gradients itself.
            return
        owner = self._any.owner()
        # `torch.autograd.grad` and `backward(inputs=...)` fail that test.
        if not (owner and torch.autograd._is_checkpoint_valid() and owner.begin_with_graph()):
            self._native.begin_call(True)
            self._ends_call = True

    def _after_graph(self) -> None:
        ends_call = self._ends_call
        if self.running:
            self._in_backward = False
            self._release_resting(())
        else:
            self.release_layers()
        if ends_call:
            self.end_forward()

    def _release_resting(self, wanted: _Units) -> list[HeldUnit]:
        resting = self._resting
        for unit in resting[:]:
            if unit is not self._root and unit not in wanted:
                resting.remove(unit)
                unit.release()
        return resting

    def release_layers(self) -> None:
        """As `release`, but the root stays for any other loss that reads the head."""
        self._in_backward = self._ends_call = False
        with interrupts.atomic:
            for root in self._release_resting(()):
                root.drop_casts()

    def release(self) -> None:
        """Ends all holds that have outlasted their pass. It needs no other rank."""
        self._in_backward = self._ends_call = False
        if self._resting:
            with interrupts.atomic:
                while self._resting:
                    self._resting.pop().release()

    @property
    def is_idle(self) -> bool:
        """Whether it has sharded weights, and no module is running."""
        return not self.is_empty and not self.running and _graph_task() == -1

    def needs_no_gather(self, module: nn.Module) -> bool:
        """Whether its sharded weights are all inside GatheredParameters, or swapped out."""
        if self.running and not self._any.pending.in_blocks:
            return False
        handles = (self._handles.get(id(param)) for param in module.parameters())
        return all(handle.contexts for handle in handles if handle is not None)


class _Scope:
    def __init__(self, scopes: Scopes, module: nn.Module, units: _Units, extent: _Extent) -> None:
        self.units = units
        self.extent = extent
        # What `compile` has put in this place, if anything.
        self.inner: Callable[..., Any] | None = vars(module).get(_PLACE)
        self.records, self.task = False, -1  # As in `Call`.
        self._scopes = scopes
        self._module: Callable[[], Any] = weakref.ref(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if torch.compiler.is_dynamo_compiling():
            return module._call_impl(*args, **kwargs)
        call = self.inner or module._call_impl
        depth = len(self._scopes.running)
        try:
            if (entered := self._enter(module)) is None:
                return call(*args, **kwargs)
            result = call(*args, **kwargs)
            self._leave(depth)
        except BaseException:  # Ctrl-C could come between the start of a `finally` and its call.
            self._leave(depth)
            raise
        self._finish(result, *entered)
        return result

    def _enter(self, module: nn.Module) -> tuple[bool, int] | None:
        """Returns nothing if there is nothing to hold, and else what `_finish` needs."""
        scopes, autocast = self._scopes, _is_autocast_on()
        is_inner = bool(scopes.running)
        for unit in self.units:
            unit.autocast = autocast
            is_inner = is_inner and unit.runs > 0
        if is_inner:
            return None
        with interrupts.atomic:
            if scopes.needs_no_gather(module):
                return None
            return scopes.enter(self), _next_node_number()

    def _leave(self, depth: int) -> None:
        with interrupts.atomic:
            while len(self._scopes.running) > depth:
                self._scopes.leave()

    def _finish(self, result: Any, outermost: bool, first_node: int) -> None:
        if torch.is_grad_enabled():
            for tensor in (result,) if type(result) is torch.Tensor else tensors_in(result):
                # A later write in place cuts a view's own node out of the graph.
                for made in (tensor,) if tensor._base is None else (tensor, tensor._base):
                    # An older node belongs to an input that the module has only passed on.
                    node: Any = made.grad_fn
                    if node and (nodes := range(first_node, node._sequence_nr() + 1)):
                        node.register_prehook(functools.partial(self._before_backward, nodes))
        if outermost:
            self._scopes.end_forward()

    def _before_backward(self, nodes: range, _: object) -> None:
        self._scopes.before_backward(self.units, nodes)

    def __reduce__(self) -> tuple[Any, ...]:
        """Some modules copy all their attributes. A copy of the model is not sharded."""
        return {}.get, (None,)


def _remove_scope(module: nn.Module) -> None:
    if isinstance(scope := vars(module).get(_PLACE), _Scope):
        scope._scopes.release()
        vars(module)[_PLACE] = scope.inner


def release_scopes(model: nn.Module) -> None:
    """Ends the holds that an earlier engine has left on the model's weights."""
    for module in model.modules():
        if isinstance(scope := vars(module).get(_PLACE), _Scope):
            scope._scopes.release()


def tensors_in(value: Any, seen: set[int] | None = None) -> Iterator[torch.Tensor]:
    """Those of a module's result."""
    seen = set() if seen is None else seen
    if isinstance(value, torch.Tensor):
        yield value
    elif value is not None and id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, Mapping):
            value = list(value.values())
        elif dataclasses.is_dataclass(value):
            value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        elif not isinstance(value, list | tuple):  # Such as a namespace, but not a whole cache.
            value = [v for v in getattr(value, "__dict__", {}).values() if torch.is_tensor(v)]
        for item in value:
            yield from tensors_in(item, seen)


# Dynamo still compiles the frames that the scope calls, which are the module's.
hide_from_dynamo(_Scope.__call__, with_callees=False)
for _function in (_Scope._enter, _Scope._leave, _Scope._finish, _Scope._before_backward):
    hide_from_dynamo(_function)
