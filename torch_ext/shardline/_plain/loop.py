"""Has the model's and the optimizer's own methods drive a session."""

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardline._checkpoint.snapshots import start_snapshots
from shardline._optim.stand_in import Call, StandIn
from shardline._params.scopes import tensors_in
from shardline._plain.stage_ties import Tie
from shardline._plain.tie_exchange import TieExchange
from shardline._runtime.runtime import Runtime
from shardline._session.inputs import Inputs
from shardline._session.retirement import retire
from shardline._session.session import Session
from shardline._util import interrupts
from shardline._util.logging import logger

_ATTRIBUTE = "_shardline_loop"


class _Window:
    """The loop ends its windows without warning. So, as under DDP, any pass may be the last."""

    syncs = True

    def is_last_pass(self) -> bool:
        return self.syncs

    def restart(self) -> None:
        """There is no count to start again."""

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        """The model's `no_sync`."""
        before, self.syncs = self.syncs, False
        try:
            yield
        finally:
            self.syncs = before

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is not sharded."""
        return functools.partial, (contextlib.nullcontext,)


class Loop:
    """It lives as long as the model, or any module of it that has parameters."""

    def __init__(self, inputs: Inputs, runtime: Runtime, ties: list[Tie]) -> None:
        """Collective. `ties` are those across pipeline stages."""
        model, optimizer = inputs.model, inputs.optimizer
        self.session = Session(inputs, runtime, _Window(), keeps_gradients=True)
        self.ties = TieExchange(self.session, ties)
        self.steps = self.skipped_steps = 0
        self.is_closed = False
        self._compile = StandIn(model, "compile", self.compile)
        self.session.scopes.surround(model, self._forward_pass)
        vars(model)["no_sync"] = self.session.window
        for module in model.modules():
            if module is model or module._parameters:
                vars(module)[_ATTRIBUTE] = self
        if optimizer is not None:
            _take_over_step(optimizer, weakref.ref(self))
        self.session.snapshots = start_snapshots(self.session, self)
        self.session.passes.replicas.start(self.session, weakref.proxy(self))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is not sharded, and may be loaded where Shardline is not."""
        return tuple, ()

    @contextlib.contextmanager
    def _forward_pass(self) -> Iterator[Callable[[Any], None]]:
        with self.session.forward_pass():
            yield self._await_backward

    def _await_backward(self, result: Any) -> None:
        if torch.is_grad_enabled() and self.session.optimizer is not None:
            for tensor in tensors_in(result):
                if tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(self._before_backward)

    def _before_backward(self, _: object) -> None:
        if not self.is_closed:
            if self.session.passes.can_follow():
                self.ties.expect_gradients()
            self.session.follow_backward()

    def compile(self, _name: str, call: Call) -> None:
        """The model's `compile`."""
        if len(call.args) > 1:
            raise TypeError("compile() takes only keyword arguments")
        self.session.compile({"backend": "inductor", **call.keywords}, [])

    @interrupts.atomic
    def update(self) -> None:
        session = self.session
        if self.steps == 0 and session.options.graph_passes and not session.compiled:
            name = session.options.name("graph_passes")
            logger.warning("%s changes no graph until you call model.compile()", name)
        if session.snapshots is not None and not session.followed.is_registered:
            raise RuntimeError(
                f"with {session.options.name('snapshot_steps')}, a restarted job has taken steps "
                "already. Call shardline.resume(model) before the loop, and go on from its result"
            )
        session.runtime.native.finish_save()  # Its error leaves the step undone.
        with self.ties.lent():
            state = session.update()
        self.steps += 1
        if state.skipped:
            self.skipped_steps += 1
            session.report_skip(self.steps, state.futile_skips)
        if session.snapshots is not None:
            session.snapshots.after_update(session, self, self.steps)
        session.runtime.stop_points.after_step()

    def state_dict(self) -> dict[str, Any]:
        """Under the names of an engine's counters, so that either can resume the other's run."""
        return {
            "global_steps": self.steps,
            "global_samples": 0,
            "skipped_steps": self.skipped_steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state.get("global_steps", 0)
        self.skipped_steps = state.get("skipped_steps", 0)

    def close(self) -> None:
        """Frees gradients and optimizer state. The model keeps its weights."""
        session, model, self.is_closed = self.session, self.session.model, True
        self._compile.remove()
        session.scopes.surround(model, None)
        del vars(model)["no_sync"]
        for module in model.modules():
            vars(module).pop(_ATTRIBUTE, None)
        try:
            session.close()
            session.runtime.native.finish_save()
        finally:
            retire(session.runtime, session.handles, model, session.optimizer)


def find_loop(model: nn.Module) -> Loop | None:
    """Also through the wrapper that `torch.compile` returns."""
    loop = getattr(model, _ATTRIBUTE, None)
    is_whole = isinstance(loop, Loop) and loop.session.model is getattr(model, "_orig_mod", model)
    return loop if is_whole else None


def loops_in(model: nn.Module) -> list[Loop]:
    """Those of all sharded modules in it."""
    found = (vars(module).get(_ATTRIBUTE) for module in model.modules())
    return list(dict.fromkeys(loop for loop in found if isinstance(loop, Loop)))


def _take_over_step(optimizer: Optimizer, loop: Callable[[], Loop | None]) -> None:
    """Wrappers that are around `step` now run inside the update, and later ones around it."""
    attributes = vars(optimizer)
    earlier = attributes.get("step")
    earlier = getattr(earlier, "_shardline_earlier", earlier)

    @functools.wraps(type(optimizer).step)
    def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if (alive := loop()) is None or alive.is_closed:
            raise RuntimeError(
                "this optimizer's model has been dropped, or given to shard() again with another. "
                "To train with two optimizers, give shard() the larger one and leave the other"
            )
        inner, loss = earlier, None
        if args or kwargs:
            call = inspect.signature(type(optimizer).step).bind(optimizer, *args, **kwargs)
            if (closure := call.arguments.pop("closure", None)) is not None:
                with torch.enable_grad():
                    loss = closure()
            if len(call.arguments) > 1:
                own = earlier or types.MethodType(type(optimizer).step, optimizer)
                inner = functools.partial(own, *call.args[1:], **call.kwargs)
        outermost = attributes.pop("step", None)
        if inner is not None:
            attributes["step"] = inner
        try:
            alive.update()
        finally:
            attributes["step"] = outermost or types.MethodType(step, optimizer)
        attributes["_opt_called"] = True
        return loss

    # torch's schedulers would wrap it only to learn of `_opt_called`.
    vars(step).update(_wrapped_by_lr_sched=True, _shardline_earlier=earlier)
    attributes["step"] = types.MethodType(step, optimizer)
    if attributes.get("_step_supports_amp_scaling"):  # GradScaler then unscales and skips itself.
        attributes["_step_supports_amp_scaling"] = False
