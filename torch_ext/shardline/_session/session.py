"""Training on a sharded model: passes, updates and their state, in no framework's terms."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, Protocol, TypeVar

import torch

from shardline import _native
from shardline._checkpoint.followed import Followed
from shardline._checkpoint.save_pretrained import take_over_saving
from shardline._checkpoint.snapshots import Snapshots
from shardline._compile.model import compile_model
from shardline._compile.port import open_port
from shardline._optim.managed import Groups, ManagedOptimizer, Pending
from shardline._optim.optimizers import foreign_parameter
from shardline._optim.stand_in import Call, StandIn, sets_to_none
from shardline._params.adoption import adopt
from shardline._params.generation import take_over_generate
from shardline._params.handle import ParamHandle, increment_versions
from shardline._params.scopes import Scopes
from shardline._params.serving import Serving
from shardline._params.status import mark_whole_parameters
from shardline._params.tensors import local_of
from shardline._params.trained import Trained
from shardline._params.units import mark_leaves
from shardline._params.write_guard import WriteGuard
from shardline._runtime.runtime import Runtime
from shardline._session.backward_passes import BackwardPasses
from shardline._session.budget import ActivationBudget
from shardline._session.inputs import Inputs
from shardline._session.loss_scaling import LossScaler
from shardline._session.retirement import close_emptied, earlier_runtimes
from shardline._session.tensor_ranks import DistributedGradients, DriftCheck
from shardline._util import interrupts
from shardline._util.logging import logger
from shardline._util.profiling import in_range, named_range

# Skipped steps in a row, with no smaller loss scale left to try, that end the run.
_MAX_FUTILE_SKIPS = 10


class Window(Protocol):
    """The adapter's account of the micro-batches between two updates."""

    def is_last_pass(self) -> bool:
        """Whether an update follows the present backward pass, which may then reduce it all."""

    def restart(self) -> None:
        """The window's gradients are gone, and it begins again."""


_W = TypeVar("_W", bound=Window)


class Session(Generic[_W]):
    """Trains one model. `Inputs` says how it starts, and parameters refer to it only weakly.

    For each micro-batch an adapter runs the model in `forward_pass` and calls `backward`. Then it
    calls `update` if the window is over, and else `end_micro_batch`. docs/routes.md
    has a table of who accumulates, scales, clips and schedules on each route.
    """

    def __init__(
        self, inputs: Inputs, runtime: Runtime, window: _W, keeps_gradients: bool = False
    ) -> None:
        """Collective. Moves the model's weights into the engine. Rank 0's values win.

        With `keeps_gradients` they outlast an update until `zero_grad`, as in PyTorch.
        """
        model, optimizer, options = inputs.model, inputs.optimizer, runtime.options
        earlier = earlier_runtimes(model.parameters())
        handles = adopt(model, inputs.inventory, runtime)
        runtime.port = open_port(runtime.native, handles)
        runtime.report_fallbacks()
        mark_whole_parameters(handles, options.stage)
        mark_leaves(model, options.leaves)
        self.scopes = Scopes(model, inputs.units, handles)
        self.serving = Serving(self.scopes, handles)
        take_over_generate(model, self.scopes, self.serving, runtime)
        take_over_saving()
        close_emptied(earlier)
        self.model = model
        self.optimizer = optimizer
        self.options = options
        self.runtime = runtime
        self.window = window
        self.handles = handles
        self.write_guard = WriteGuard(model, handles, runtime)
        self.trained = Trained(handles)
        self.budget = ActivationBudget(runtime)
        self.scaler = LossScaler(options, runtime.on_gpu, runtime.mesh.divisor)
        distributed = DistributedGradients(inputs.inventory, handles)
        self.passes = BackwardPasses(
            runtime, handles, distributed, self.scaler, self.budget, window.is_last_pass
        )
        self._drift = DriftCheck(runtime, model, handles, optimizer)
        self.managed = None
        if optimizer is not None:
            origins = inputs.inventory.devices
            self.managed = ManagedOptimizer(optimizer, model, handles, runtime, origins)
        self.followed = Followed()
        self.snapshots: Snapshots | None = None  # The adapter starts them.
        self.skipped = False  # The last update.
        self.compiled = False  # With our passes.
        self._native = runtime.native
        self._autocast = options.autocast_to(runtime.on_gpu)
        self._handles = {id(handle.param): handle for handle in handles if not handle.opaque}
        self._group_count = 0
        self._compiled_graphs = _count_compiled_graphs()
        self._updates = 0
        self._survey: dict[int, int] = {}  # The write guard's, until the ranks have compared it.
        self._keeps_gradients = keeps_gradients
        # Its `set_to_none`, if the optimizer's `step` has called `zero_grad`.
        self._step_set_to_none: bool | None = None

        for handle in handles:
            handle.owner = weakref.ref(self)
        guards: list[ManagedOptimizer | StandIn] = []
        if (managed := self.managed) is not None:
            owners = (managed.optimizer, model)
            guards = [managed, *(StandIn(owner, "zero_grad", self.zero_grad) for owner in owners)]
            self.passes.install_hooks()
            self._groups()
            managed.settle()
        self._detach = weakref.finalize(self, _detach, handles, self.passes, guards)

    @property
    def saw_backward(self) -> bool:
        """Whether the present micro-batch has had a backward pass."""
        return self.passes.saw_backward

    @property
    def has_gradients(self) -> bool:
        return self.passes.has_gradients

    @property
    def scales_loss(self) -> bool:
        return self.scaler.enabled

    @property
    def loss_scale(self) -> float:
        return self.scaler.loss_scale

    def trains(self, handle: ParamHandle) -> bool:
        return self.passes.trains(handle)

    def take_in(self, handle: ParamHandle) -> None:
        self.write_guard.take_in(handle)

    def find_swaps(self) -> None:
        self.write_guard.find_swaps()

    def lent(self, handle: ParamHandle) -> contextlib.AbstractContextManager[None]:
        return self.write_guard.lent(handle)

    def compile(
        self, arguments: dict[str, Any], passes: list[Callable[[torch.fx.Graph, str], None]]
    ) -> None:
        """As `compile_model`."""
        compile_model(self.model, self.runtime, arguments, passes)
        self.compiled = self.options.graph_passes
        self.scopes.cover_compiled(self.model)

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """The autocast that the options ask for. Dynamo can trace it."""
        if self._autocast is None:
            return contextlib.nullcontext()
        return torch.autocast(self.runtime.device.type, self._autocast)

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Goes around a call of the model, and includes `precision`."""
        self.passes.replicas.before_forward()
        self.take_new_groups()
        if self.managed is not None:
            self.managed.rest()
        if self.scopes.is_idle or self.scopes.is_empty:  # It may be a part that is recomputed.
            self.release_holds()
        self.write_guard.before_forward(self.compiled)
        if self.snapshots is not None:
            self.snapshots.before_forward(self)
        self.scopes.cover_compiled(self.model)
        if self.scopes.is_empty:  # Otherwise the model's scope does, also in a direct call.
            self._native.begin_forward()
        try:
            with interrupts.patient, named_range("forward"), self.precision():
                yield
                self.runtime.stop_points.after_pass()
        except torch.OutOfMemoryError as error:
            self._explain(error, "forward")
            raise

    def _explain(self, error: BaseException, direction: str) -> None:
        if not isinstance(error, _native.OutOfMemoryError):  # The engine's own has said it all.
            error.add_note(
                f"The {direction} pass ran out of memory. For fewer activations, lower "
                f"{self.options.name('micro_batch_size')} or use activation checkpointing. "
                + self._native.describe_memory()
            )

    def release_holds(self) -> None:
        """Ends those that have outlasted a pass."""
        self.scopes.release()
        if self.compiled:
            self.runtime.port.release_all()

    @interrupts.patient
    @in_range("backward")
    def backward(self, loss: torch.Tensor, retain_graph: bool, averaged: bool) -> torch.Tensor:
        """Collective. Returns the loss as it counts: if `averaged`, over `options.passes`."""
        self._param_groups()  # Raises without an optimizer.
        self._before_backward()
        try:
            self.passes.run(loss, retain_graph, averaged, self.compiled)
        except torch.OutOfMemoryError as error:
            self._explain(error, "backward")
            raise
        finally:
            self.scopes.release_layers()
        self.runtime.stop_points.after_pass()
        return loss / self.options.passes if averaged and self.options.passes > 1 else loss

    def follow_backward(self) -> None:
        """Within the user's `loss.backward()`, at a result of the model: goes on as `backward`."""
        if self.passes.can_follow():
            self._before_backward()
            self.passes.follow(self.compiled)

    def _before_backward(self) -> None:
        self.write_guard.check()
        self.take_new_groups()
        self.budget.before_backward()
        if self.snapshots is not None:
            self.snapshots.before_backward(self)

    def note_assigned_gradient(self, handle: ParamHandle) -> None:
        self.passes.note_assigned(handle)

    def end_pass(self) -> None:
        self.passes.end()

    def end_with_graph(self) -> None:
        self.passes.end_with_graph()

    def begin_with_graph(self) -> bool:
        return self.passes.begin_with_graph()

    def _end_window(self) -> None:
        self.write_guard.check()
        self.release_holds()
        self.take_new_groups()
        self.passes.complete()
        self.serving.serve_readers()

    def preview(self) -> _native.StepState:
        """Collective. What `update` would decide now."""
        self._end_window()
        return self._native.preview_step()

    @in_range("update")
    def update(self, drop: bool = False) -> _native.StepState:
        """Collective. Applies the window's gradients, or skips them if one is not finite.

        With `drop` it applies none, and does all the rest. No save may be under way.
        """
        had_gradients = self.has_gradients
        self._param_groups()  # Raises without an optimizer.
        assert self.managed is not None
        if self.snapshots is not None:
            self.snapshots.before_update(self)
        state = self.managed.drop_step(self) if drop else self.managed.step(self)
        self.managed.rest()
        self.passes.replicas.note_update(state.gradient_norm)
        self.show_kept_gradients()
        if not had_gradients and state.gradient_norm == 0:
            logger.warning("step() changed nothing: there were no gradients")
        self._updates += 1
        if self._updates <= 2:  # A file system may refuse only a transfer.
            self.runtime.report_fallbacks()
        self.budget.after_step()
        return state

    @contextlib.contextmanager
    def updating(self, reads_weights: bool) -> Iterator[Pending]:
        """Collective. Ends the window, for a block that calls `apply`.

        Unless the block `reads_weights` first, the ranks' writes are compared only in `apply`.
        """
        members = self._groups()
        self._end_window()
        assert self.managed is not None
        self.managed.settle()
        self._survey = self.write_guard.survey()
        if reads_weights:
            self._compare_survey()
        keep = self._keeps_gradients
        with self.passes.released(keep) as present:
            self._drift.before_update(self.trains, present)
            self.trained.add(self.handles[index] for index in present)
            # The engine takes the weights from such a block in the gradients' place.
            kept = [self.handles[index] for index in present] if keep and reads_weights else []
            with self.managed.gradients_restored(kept):
                yield Pending(members, present)
        if (set_to_none := self._step_set_to_none) is not None:
            self._step_set_to_none = None
            if keep:
                self.passes.discard()
            self.passes.keep_zeros(not set_to_none, present)

    def show_kept_gradients(self) -> None:
        """After the body of the optimizer's `step`, which must not find them."""
        self.passes.show_kept()

    def apply(self, groups: Groups) -> _native.StepState:
        """Collective. The engine's update of these parameters."""
        if (graphs := _count_compiled_graphs()) != self._compiled_graphs:
            self._compiled_graphs = graphs
            self._native.mark_atypical_step()
        indices = [(hyper, [handle.index for handle in own]) for hyper, own in groups]
        while (state := self._try_step(indices)) is None:
            self._compare_survey()
        self.scaler.loss_scale, self.skipped = state.loss_scale, bool(state.skipped)
        if self.skipped and self.scales_loss:
            self.passes.after_overflow()
        if not self.skipped:
            increment_versions(h for _, own in groups for h in own if h.param.requires_grad)
        self.write_guard.accept_versions()
        return state

    def _try_step(
        self, groups: list[tuple[_native.Hyperparameters, list[int]]]
    ) -> _native.StepState | None:
        """Collective. The engine declines if any rank has writes that have yet to be compared."""
        edits = self.runtime.edits
        if self._survey:
            return self._native.step(groups, True, edits.summary(), self._keeps_gradients)
        with self.write_guard.lent_for_writing(update=True):
            state = self._native.step(groups, False, edits.summary(), self._keeps_gradients)
        if state is not None:
            edits.forget()
        return state

    def _compare_survey(self) -> None:
        survey, self._survey = self._survey, {}
        self.write_guard.compare(survey)

    def report_skip(self, step: int, futile_skips: int) -> None:
        """Logs the skip of the adapter's step number `step`, and raises if it is one too many."""
        scale = f"; the loss scale is now {self.loss_scale:g}" if self.scales_loss else ""
        rank = self.runtime.mesh.name([self.runtime.rank])
        logger.warning("%s skipped step %d: a gradient is not finite%s", rank, step, scale)
        if futile_skips >= _MAX_FUTILE_SKIPS:
            raise RuntimeError(
                f"the gradient was not finite in {futile_skips} steps in a row{scale}. "
                "Check the data and the learning rate"
            )

    def close(self) -> None:
        """Frees gradients and optimizer state. The model keeps its weights."""
        try:
            self._native.finish_update()  # First, since what follows puts up with a failed engine.
        finally:
            self._detach()
            self.snapshots = None
            self.scopes.release()
            if self.managed is not None:
                self.managed.close()
            self._native.stop_training()

    def settle_weights(self, saving: bool = True) -> None:
        """Collective, before the weights are saved, exported or loaded."""
        self.take_new_groups()
        self.release_holds()
        if self.managed is not None:
            self.managed.settle()
        self.write_guard.compare_writes(everything=saving)
        if saving:
            self._drift.before_save(self.trains)

    def after_restore(self) -> None:
        """The engine has new weights, and no gradients."""
        self.passes.discard()
        self.passes.replicas.note_restore()
        for handle in self.handles:
            handle.param.grad = None
        increment_versions(self.handles)
        self.write_guard.accept_versions()
        self.runtime.edits.forget()
        self.scaler.loss_scale = self._native.loss_scale()
        self.window.restart()
        self.skipped = False

    def end_micro_batch(self) -> None:
        """Collective. For a micro-batch that no update follows."""
        self.passes.end_micro_batch()

    def zero_grad(self, _name: str, own_method: Call) -> Any:
        """Runs a model's or an optimizer's own `zero_grad`.

        Between the micro-steps of a window, where scripts call it by habit, the window's gradients
        stay. It never changes the count of micro-batches.
        """
        set_to_none = sets_to_none(own_method)
        if self.managed is not None and self.managed.in_update:
            self._step_set_to_none = set_to_none
            return own_method()
        if self.saw_backward and set_to_none and self._covers_all(own_method.args[0]):
            self.passes.discard()
        self.passes.keep_zeros(not (set_to_none or self._keeps_gradients))
        with contextlib.nullcontext() if self.saw_backward else self.passes.hidden():
            return own_method()

    def _covers_all(self, owner: object) -> bool:
        """A parameter may have left the optimizer's groups for those of another."""
        members = (param for group in self._param_groups() for param in group["params"])
        return owner is self.model or self.passes.has_none_but(members)

    def take_new_groups(self) -> None:
        """Catches up with the optimizer's `add_param_group`."""
        if self.optimizer is not None and len(self.optimizer.param_groups) != self._group_count:
            self._groups()

    def _param_groups(self) -> list[dict[str, Any]]:
        if self.optimizer is None:
            raise RuntimeError(
                "training needs an optimizer: pass one to initialize, or in the config"
            )
        return self.optimizer.param_groups

    def _groups(self) -> list[list[ParamHandle]]:
        """Reads the optimizer's current groups, and trains parameters that are new to it."""
        groups: list[list[ParamHandle]] = []
        for group in self._param_groups():
            groups.append([])
            for param in group["params"]:
                if handle := self._handles.get(id(param)):
                    groups[-1].append(handle)
                    if not self.trains(handle):
                        self._train(handle)
                elif param.requires_grad and local_of(param).numel() > 0:
                    raise foreign_parameter(param)
        self._group_count = len(groups)
        return groups

    def _train(self, handle: ParamHandle) -> None:
        self.passes.train(handle)
        if self.managed is not None:
            self.managed.add(handle)


def _count_compiled_graphs() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return int(dynamo.counters["stats"]["unique_graphs"]) if dynamo else 0


def _detach(
    handles: list[ParamHandle], passes: BackwardPasses, guards: list[ManagedOptimizer | StandIn]
) -> None:
    passes.remove_hooks()
    for guard in guards:
        guard.remove()
    for handle in handles:
        handle.owner = lambda: None
