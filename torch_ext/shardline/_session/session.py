"""Feeds autograd's gradients to the C++ engine, and asks it for updates."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from shardline import _native
from shardline._config.config import Config
from shardline._optim.optimizers import foreign_parameter, hyperparameters, is_fused
from shardline._optim.torch_update import TorchUpdate
from shardline._optim.zero_grad import ZeroGrad
from shardline._params.handle import ParamHandle
from shardline._params.tied_rows import TiedRows, only_we_watch
from shardline._params.write_guard import WriteGuard
from shardline._runtime.engine_options import initial_loss_scale
from shardline._runtime.runtime import Runtime
from shardline._session.budget import ActivationBudget
from shardline._util.autograd_graph import after_each_node
from shardline._util.bridge import to_capsule


class Session:
    """The training state of one engine. Parameters refer to it only weakly."""

    def __init__(
        self,
        runtime: Runtime,
        handles: list[ParamHandle],
        model: nn.Module,
        optimizer: Optimizer | None,
        config: Config,
    ) -> None:
        self.runtime = runtime
        self.write_guard = WriteGuard(model, handles)
        self.budget = ActivationBudget(runtime, config)
        self.optimizer = optimizer
        self.loss_scale = initial_loss_scale(config, runtime.on_gpu)
        self.torch_update = None
        if optimizer is not None and not is_fused(optimizer):
            self.torch_update = TorchUpdate(optimizer, runtime, config)
        self.accumulation_steps: int = config["gradient_accumulation_steps"]
        # In reproducible mode the engine sums plain gradients, and divides only in the update.
        self.divides_late: bool = config["shardline.reproducible"]
        self.handles = handles
        self.micro_steps = 0
        self.forced_boundary: bool | None = None
        self.syncs = True
        self.skipped = False
        self.has_gradients = False
        self.compiled = False  # With our passes.
        self.scales_loss = config.scales_loss(runtime.on_gpu)
        self._native = runtime.native
        self._handles = {id(handle.param): handle for handle in handles}
        self._hooks: dict[ParamHandle, RemovableHandle] = {}
        self._tied_rows = TiedRows([handle for handle in handles if handle.tied])
        self._guards: list[RemovableHandle | ZeroGrad] = []
        self._group_count = 0
        self._in_backward = False
        self._callback_task = -1
        self._compiled_graphs = _count_compiled_graphs()
        # Since the last call of end_micro_step.
        self.saw_backward = False
        self._pass_ended = False

        for handle in handles:
            handle.session = weakref.ref(self)
        if optimizer is not None:
            self._guards = [
                optimizer.register_step_pre_hook(functools.partial(_guard_step, weakref.ref(self))),
                optimizer.register_state_dict_pre_hook(refuse_state_dict),
                optimizer.register_load_state_dict_pre_hook(refuse_state_dict),
                ZeroGrad(optimizer, self.discard_gradients),
                ZeroGrad(model, self.discard_gradients),
            ]
            self._groups()
        self.close = weakref.finalize(self, _detach, handles, self._hooks, self._guards)

    def is_boundary(self) -> bool:
        if self.forced_boundary is not None:
            return self.forced_boundary
        return (self.micro_steps + 1) % self.accumulation_steps == 0

    @property
    def gradient_scale(self) -> float:
        """What the engine's gradients are, over the window's average."""
        summed = self.accumulation_steps * self.runtime.ranks if self.divides_late else 1
        return self.loss_scale * summed

    def trains(self, handle: ParamHandle) -> bool:
        return handle in self._hooks

    def begin_forward(self) -> None:
        self.hook_new_groups()
        self._release_leftovers()
        self._native.begin_forward()

    def _release_leftovers(self) -> None:
        if self.compiled:
            self.runtime.port.release_all()

    def backward(self, loss: torch.Tensor, retain_graph: bool, averaged: bool) -> torch.Tensor:
        """Returns the loss as it counts: if `averaged`, divided by the accumulation steps."""
        window = self.accumulation_steps
        counted = loss / window if averaged and window > 1 else loss
        if self.divides_late:
            self._backward(loss if averaged else loss * window, retain_graph)
        else:
            self._backward(counted, retain_graph)
        return counted

    def _backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        self._param_groups()  # Raises without an optimizer.
        self.write_guard.check()
        self.hook_new_groups()
        self.budget.before_backward()
        self._begin_pass()
        self._in_backward = True
        if self.compiled:
            direct = [handle.index for handle in self._hooks if only_we_watch(handle)]
            self.runtime.port.open_pass(direct)
        try:
            scaled = loss.float() * self.loss_scale if self.scales_loss else loss
            profiled = loss.grad_fn if self._native.profiles() else None
            with (
                self._tied_rows.diverted(loss),
                after_each_node(profiled, self._native.sample_memory),
            ):
                torch.autograd.backward(scaled, retain_graph=retain_graph)
                for handle in self._tied_rows.waiting():  # The other layer was idle.
                    self._take_gradient(handle, 1.0)
        finally:
            self._in_backward = False
            self.has_gradients |= self.compiled and self.runtime.port.close_pass()
        self.end_pass()

    def end_pass(self) -> None:
        """Collective. Also ends a pass that `loss.backward()` began, or would have on this rank."""
        if not self._pass_ended:
            self._begin_pass()
            self._native.end_backward()
            self._pass_ended = True

    def _end_window(self) -> None:
        self.write_guard.check()
        self._release_leftovers()
        self.hook_new_groups()
        for handle in self._hooks:
            if handle.param.grad is not None:  # The user assigned it.
                self._begin_pass()
                window = self.accumulation_steps if self.divides_late else 1
                self._take_gradient(handle, self.loss_scale * window)
        self.end_pass()

    def preview(self) -> _native.StepState:
        """Collective. What `update` would decide now."""
        self._end_window()
        return self._native.preview_step()

    def update(self) -> _native.StepState:
        """Collective. No save may be under way."""
        members = self._groups()
        self._end_window()
        if self.runtime.ranks > 1:
            self.write_guard.compare_writes(self._native)
        if self.torch_update is None:
            assert self.optimizer is not None
            settings = [hyperparameters(self.optimizer, g) for g in self.optimizer.param_groups]
        else:
            settings = [self.torch_update.prepare(members)] * len(members)
        groups = [
            (h, [s.index for s in handles]) for h, handles in zip(settings, members, strict=True)
        ]
        if (graphs := _count_compiled_graphs()) != self._compiled_graphs:
            self._compiled_graphs = graphs
            self._native.distrust_step()
        state = self._native.step(groups)
        self.loss_scale, self.skipped = state.loss_scale, bool(state.skipped)
        if not self.skipped:
            # So that autograd refuses a graph from before the update, as it does in plain PyTorch.
            params = [handle.param for handle in self._hooks if handle.param.requires_grad]
            torch.autograd.graph.increment_version(params)
        self.write_guard.accept_versions()
        self.has_gradients = False
        return state

    def settle_weights(self) -> None:
        """Collective, before a checkpoint is saved or loaded."""
        self.hook_new_groups()
        self._release_leftovers()
        if self.runtime.ranks > 1:
            self.write_guard.compare_writes(self._native)

    def after_restore(self) -> None:
        """The engine has new weights, and no gradients."""
        for handle in self.handles:
            handle.param.grad = None
        torch.autograd.graph.increment_version([handle.param for handle in self.handles])
        self.write_guard.accept_versions()
        self.loss_scale = self._native.loss_scale()
        self.micro_steps -= self.micro_steps % self.accumulation_steps
        self.has_gradients = self.skipped = self.saw_backward = self._pass_ended = False

    def end_micro_step(self) -> None:
        self.micro_steps += 1
        self.saw_backward = self._pass_ended = False

    def discard_gradients(self) -> None:
        """Restarts the window, but not between its micro-steps, where scripts do it by habit."""
        for handle in self._handles.values():
            handle.param.grad = None
        if self.saw_backward:
            self._native.discard_gradients()
            self.has_gradients = False
            self.micro_steps -= self.micro_steps % self.accumulation_steps
            self.saw_backward = self._pass_ended = False

    def hook_new_groups(self) -> None:
        if self.optimizer is not None and len(self.optimizer.param_groups) != self._group_count:
            self._groups()

    def _param_groups(self) -> list[dict[str, Any]]:
        if self.optimizer is None:
            raise RuntimeError(
                "training needs an optimizer: pass one to initialize, or in the config"
            )
        return self.optimizer.param_groups

    def _groups(self) -> list[list[ParamHandle]]:
        """Reads the optimizer's current groups, and hooks parameters that are new to it."""
        groups: list[list[ParamHandle]] = []
        for group in self._param_groups():
            groups.append([])
            for param in group["params"]:
                if handle := self._handles.get(id(param)):
                    groups[-1].append(handle)
                    if handle not in self._hooks:
                        self._hook(handle)
                elif param.requires_grad and param.numel() > 0:
                    raise foreign_parameter(param)
        self._group_count = len(groups)
        return groups

    def _hook(self, handle: ParamHandle) -> None:
        # A frozen parameter takes no hook, but keeps one, ready for when it is unfrozen.
        requires_grad = handle.param.requires_grad
        hook = functools.partial(_on_gradient, weakref.ref(self))
        self._hooks[handle] = handle.param.requires_grad_().register_post_accumulate_grad_hook(hook)
        handle.param.requires_grad_(requires_grad)
        if self.torch_update is not None:
            self.torch_update.add(handle)

    def _begin_pass(self) -> None:
        self._native.begin_backward(self.syncs and self.is_boundary())
        self.saw_backward, self._pass_ended = True, False

    def on_gradient(self, param: torch.Tensor) -> None:
        handle = self._handles[id(param)]
        if self._in_backward:
            self._take_gradient(handle, 1.0)
        elif self.scales_loss:
            param.grad = None
            raise RuntimeError("fp16 needs engine.backward(loss), which applies the loss scale")
        else:
            self._begin_pass()
            self._take_gradient(handle, 1 if self.divides_late else 1 / self.accumulation_steps)
            self.end_with_graph()

    def end_with_graph(self) -> None:
        """Within a backward pass of autograd."""
        task = torch._C._current_graph_task_id()
        if not self._in_backward and self._callback_task != task:
            self._callback_task = task
            torch.autograd.Variable._execution_engine.queue_callback(self._after_graph)

    def _after_graph(self) -> None:
        """Ends a plain `loss.backward()`, or a rank could go on to wait for one that needs it."""
        if torch._C._current_autograd_node() is None:  # Not a reentrant checkpoint's inner graph.
            self.end_pass()

    def _take_gradient(self, handle: ParamHandle, scale: float) -> None:
        gradient, handle.param.grad = handle.param.grad, None
        self.has_gradients = True
        if gradient is not None and gradient.layout != torch.strided:
            gradient = gradient.to_dense()
        if (gradient := self._tied_rows.add_to(handle, gradient)) is not None:
            if scale != 1 or not self._in_backward:  # The user may still hold and change it.
                gradient = gradient * scale
            self._native.reduce(handle.index, to_capsule(gradient))
            self.budget.after_gradient(gradient.nbytes)


def _count_compiled_graphs() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return int(dynamo.counters["stats"]["unique_graphs"]) if dynamo else 0


def _on_gradient(session: Callable[[], Session | None], param: torch.Tensor) -> None:
    if (alive := session()) is not None:
        alive.on_gradient(param)


def _detach(
    handles: list[ParamHandle],
    hooks: dict[ParamHandle, RemovableHandle],
    guards: list[RemovableHandle | ZeroGrad],
) -> None:
    for hook in (*hooks.values(), *guards):
        hook.remove()
    for handle in handles:
        handle.session = lambda: None


def _guard_step(session: Callable[[], Session | None], *_: Any) -> None:
    alive = session()
    if alive is None or alive.torch_update is None or not alive.torch_update.stepping:
        refuse_step()


def refuse_step(*_: Any) -> NoReturn:
    raise RuntimeError("the engine holds the gradients: call engine.step(), not optimizer.step()")


def refuse_state_dict(*_: Any) -> NoReturn:
    raise RuntimeError(
        "the engine holds the optimizer's state: use engine.save_checkpoint and load_checkpoint, "
        "or utils.safe_get_full_optimizer_state and safe_set_full_optimizer_state"
    )
