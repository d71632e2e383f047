"""Takes the gradients from autograd to the engine, pass by pass, until the window ends."""

import contextlib
import enum
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from shardline._params.handle import ParamHandle
from shardline._params.partitioned_tensor import PartitionedTensor
from shardline._params.tied_rows import TiedRows, only_we_watch
from shardline._runtime.runtime import Runtime
from shardline._session.budget import ActivationBudget
from shardline._session.gradient_factors import GradientFactors
from shardline._session.gradient_hooks import GradientHooks, plain_gradient
from shardline._session.gradient_values import averaged_on_use
from shardline._session.loss_scaling import LossScaler
from shardline._session.replica_gradients import ReplicaGradients
from shardline._session.shown_gradients import ShownGradients, set_grad
from shardline._session.tensor_ranks import DistributedGradients
from shardline._session.untrained_gradients import UntrainedGradients
from shardline._util.autograd_graph import after_each_node
from shardline._util.profiling import range_until_graph_ends


class _Pass(enum.Enum):
    """The backward pass of the present micro-batch."""

    NONE = enum.auto()
    OPEN = enum.auto()  # The engine takes gradients.
    ENDED = enum.auto()  # A further gradient opens another.


class BackwardPasses:
    """A pass starts with `run`, or with the first gradient of a `backward()` from elsewhere.

    1. Before the pass opens, the engine takes over what the user has done to `.grad`.
    2. For each gradient, `.grad` is set aside, so that autograd does not add to it. The engine
       takes what autograd has put there, and `.grad` becomes a tensor over the engine's shards.
    3. When the pass ends, so does `.grad` where only other ranks had a gradient. Then the user's
       post-accumulate hooks run.
    """

    def __init__(
        self,
        runtime: Runtime,
        handles: list[ParamHandle],
        distributed: DistributedGradients,
        scaler: LossScaler,
        budget: ActivationBudget,
        is_last_pass: Callable[[], bool],
    ) -> None:
        self.has_gradients = False
        self._runtime = runtime
        self._native = runtime.native
        self._handles = handles
        self._scaler = scaler
        self._budget = budget
        self._is_last_pass = is_last_pass
        # A weak reference to what completes the gradients, before they are read or used.
        self.before_reads: Callable[[], Callable[[], None] | None] = lambda: None
        self._shown = ShownGradients(runtime.edits, distributed, keeps_overflow=scaler.enabled)
        self.pending = GradientFactors(runtime.native)
        self.replicas = ReplicaGradients(self._shown)
        self._untrained = UntrainedGradients(runtime, handles)
        self._tied_rows = TiedRows([handle for handle in handles if handle.tied])
        self._hooks: dict[int, GradientHooks] = {}
        self._pass = _Pass.NONE
        self._in_run = False
        self._run_conversion = 1.0  # As `LossScaler.conversion` gives it within `run`.
        self.is_settled = True  # As ValueAccess::SettleGradients leaves them.
        self._is_released = False
        self._last_present: list[int] = []
        self._zeroed: list[int] = []
        self._callback_task = -1
        self._followed_task = -1
        self._followed = contextlib.ExitStack()  # Undoes `_watching` for that task of autograd.
        # All by the parameter's index.
        self._aside: dict[int, torch.Tensor] = {}
        self._assigned: dict[int, torch.Tensor] = {}  # With the factor that the engine wants.
        self._arrived: list[int] = []  # In this pass, on any rank as far as this one knows.

    def install_hooks(self) -> None:
        """They keep this object alive until `remove_hooks`."""
        self._shown.distributed.install_hooks()
        self._hooks = {
            handle.index: GradientHooks(
                handle.param,
                functools.partial(self._before_gradient, handle),
                functools.partial(self._after_gradient, handle),
            )
            for handle in self._handles
            if not handle.opaque
        }

    def remove_hooks(self) -> None:
        """Also takes the engine's gradients off the parameters. No other rank takes part."""
        for hooks in self._hooks.values():
            hooks.remove()
        self._followed.close()
        self.replicas.close()
        self._put_back()
        self._shown.abandon()
        if self._hooks:
            self._untrained.drop()
        self._hooks = {}

    def train(self, handle: ParamHandle) -> None:
        """From now on the parameter's gradients go to the engine."""
        self._shown.add(handle)
        self._untrained.remove(handle)

    def trains(self, handle: ParamHandle) -> bool:
        return handle.index in self._shown.entries

    @property
    def saw_backward(self) -> bool:
        """Whether the present micro-batch has had a backward pass."""
        return self._pass is not _Pass.NONE

    @property
    def factor(self) -> float:
        """What the engine's gradients are, over the window's average."""
        options = self._runtime.options
        summed = options.passes * self._runtime.mesh.divisor if options.reproducible else 1
        return self._scaler.loss_scale * summed

    def run(self, loss: torch.Tensor, retain_graph: bool, averaged: bool, compiled: bool) -> None:
        """Collective. `compiled` graphs may hand gradients to the engine themselves."""
        self._begin(absorb=True)
        self._in_run = True
        try:
            with self._scaler.backward(loss, averaged) as scaled:
                self._run_conversion = self._scaler.conversion()
                with (
                    self._watching(loss.grad_fn, compiled, self._run_conversion),
                    # On torch's own thread for a GPU, Ctrl-C could not end the engine's waits.
                    torch.autograd.set_multithreading_enabled(False),
                ):
                    torch.autograd.backward(scaled, retain_graph=retain_graph)
                    self._take_waiting_rows()
        finally:
            self._in_run = False
            self._put_back()
        self.end()

    def can_follow(self) -> bool:
        """Within a backward pass of the user's: whether it is new, and gives `.grad` gradients."""
        is_new = self._followed_task != torch._C._current_graph_task_id()
        # `torch.autograd.grad` and `backward(inputs=...)` fail that test.
        return is_new and not self._in_run and torch.autograd._is_checkpoint_valid()

    def follow(self, compiled: bool) -> None:
        """Collective. Takes the rest of that pass, from the node that is running, as `run` does."""
        self._followed_task = torch._C._current_graph_task_id()
        if self._pass is _Pass.OPEN:  # A reentrant checkpoint runs the model in an inner graph.
            self._take_waiting_rows()
        self._followed.close()
        self._absorb(adding=True)
        if self.begin_with_graph():
            node = torch._C._current_autograd_node()
            self._followed.enter_context(self._watching(node, compiled, self._scaler.conversion()))

    @contextlib.contextmanager
    def _watching(self, root: Any, compiled: bool, conversion: float) -> Iterator[None]:
        """Around the graph below `root`. Its gradients are yet to be multiplied by `conversion`."""
        if compiled:
            plain = self._handles if conversion == 1 else []
            direct = [h.index for h in plain if self.trains(h) and only_we_watch(h)]
            self._runtime.port.open_pass(direct)
        profiled = root if self._native.profiling() else None
        try:
            with (
                self._tied_rows.diverted(root, is_loss=self._in_run),
                after_each_node(profiled, self._native.sample_memory),
            ):
                yield
        finally:
            self.has_gradients |= compiled and self._runtime.port.close_pass()

    def _take_waiting_rows(self) -> None:
        self._put_back()
        for handle in self._tied_rows.waiting():  # The other layer was idle.
            self._take(handle, None)

    def _begin(self, absorb: bool = False, adding: bool = True) -> None:
        """Without `adding`, no gradient of autograd's will follow."""
        if absorb or self._pass is not _Pass.OPEN:
            self._absorb(adding=adding)
            self.pending.apply()
        self._native.begin_backward(self._is_last_pass())
        self._pass, self.is_settled = _Pass.OPEN, False
        self.replicas.note_pass()

    def note_assigned(self, handle: ParamHandle) -> None:
        """Has a plain tensor in `.grad` stand for the average of the ranks' tensors."""
        # While the gradients are released, it is the optimizer that assigns, to its own copies.
        if not self._hooks or self._is_released or self._runtime.ranks == 1:
            return
        if (value := handle.param.grad) is not None and not isinstance(value, PartitionedTensor):
            plain = value.detach() if type(value) is torch.Tensor else value.detach().clone()
            set_grad(handle.param, averaged_on_use(handle, plain.to_dense()))

    def take_assigned(self, handle: ParamHandle) -> None:
        """Gives the engine at once what has been assigned to the parameter's `.grad`."""
        self._absorb(only=handle)

    def _absorb(self, only: ParamHandle | None = None, adding: bool = False) -> None:
        self._put_back()
        if changed := self._shown.changed(only):
            if adding:
                self._shown.refuse_buffers(changed)
            factor = self._scaler.loss_scale * self._scaler.weight(averaged=False)
            for index in changed:
                self._assigned.pop(index, None)
            for index, value in self._shown.absorb(changed, self).items():
                self._assigned[index] = value.mul_(factor)

    def end(self) -> None:
        """Collective. Also ends a pass that `loss.backward()` began, or would have on this rank."""
        self._followed.close()
        if self._pass is _Pass.ENDED:
            return
        self._begin(adding=False)
        only_assigned = set(self._assigned)
        while self._assigned:
            self._reduce(*self._assigned.popitem())
        if self._scaler.overflowed:
            self._pass_on_overflow()
        self._native.end_backward()
        self._pass = _Pass.ENDED
        hooked = [i for i, hooks in self._hooks.items() if len(hooks.after_hooks) > 1]
        if hooked:  # All ranks must call the same hooks.
            self._native.settle_gradients()
        self._note_arrivals(of_a_pass=True)
        if self.is_settled and self._is_last_pass():  # `.grad` may be None only in this replica.
            self.replicas.average(self, self._zeroed)
        arrived, self._arrived = self._arrived, []
        if self.is_settled:
            arrived += self._untrained.take_arrivals()
        for index in sorted(set(hooked).intersection(arrived) - only_assigned, reverse=True):
            self._hooks[index].run_users()

    def _note_arrivals(self, of_a_pass: bool) -> None:
        arrivals, self.is_settled = self._native.take_arrivals()
        self.has_gradients |= bool(arrivals)
        self._shown.show(arrivals, self, common=self.is_settled)
        if of_a_pass:
            self._arrived += arrivals

    @contextlib.contextmanager
    def settled(self) -> Iterator[None]:
        """Collective, unless all is reduced. Inside it the shards hold the whole window."""
        if complete := self.before_reads():
            complete()
        if self.is_settled:
            self.replicas.average(self, self._zeroed)
            yield
            return
        is_open = self._pass is _Pass.OPEN
        self._native.settle_gradients()
        self._note_arrivals(of_a_pass=is_open)
        if not is_open:  # No pass of the window has told the ranks of each other's.
            self._untrained.take_arrivals()
        try:
            self.replicas.average(self, self._zeroed)
            yield
        finally:
            if is_open:  # A hook looks at a gradient in the middle of the pass.
                self._native.begin_backward(self._is_last_pass())
                self.is_settled = False
                self.replicas.note_pass()

    @contextlib.contextmanager
    def coalesced(self) -> Iterator[None]:
        """Collective. The passes inside it add up on this rank, and its end reduces the sums."""
        if self._pass is _Pass.OPEN:
            self.end()
        self._native.set_coalescing(True)
        try:
            yield
            if self._pass is _Pass.ENDED:
                self._pass = _Pass.NONE  # One more, empty, since a rank may have had none.
            self.end()
        finally:
            self._native.set_coalescing(False)
        with self.settled():
            pass

    def complete(self) -> None:
        """Collective. Ends the pass, and gives the engine all that the user has done to `.grad`."""
        self.end()
        self._absorb()
        self._shown.check_given()
        if self._assigned:
            self._pass = _Pass.OPEN
            self.end()
        with self.settled():
            for index in self._zeroed:
                if self._shown.entries[index].expected is None:
                    handle = self._handles[index]
                    self._shown.overwrite(
                        index, torch.zeros(handle.shape, device=handle.device), self
                    )
        self._zeroed = []
        self.pending.leave_to_update(self._shown.present())

    def keep_zeros(self, keep: bool, present: list[int] | None = None) -> None:
        """Whether the parameters of the last update have a gradient in the next, if only zeros."""
        self._zeroed = self._last_present = (present or self._last_present) if keep else []
        for index in self._zeroed:
            self._shown.entries[index].reuse_kept(self)

    def end_micro_batch(self) -> None:
        """Collective. For a micro-batch that no update follows."""
        self.end()
        self._pass = _Pass.NONE

    def hidden(self) -> contextlib.AbstractContextManager[None]:
        """As `ShownGradients.hidden`."""
        return self._shown.hidden()

    def overwrite(self, handle: ParamHandle, whole: torch.Tensor) -> None:
        """Replaces a gradient by fp32 values, which must be the same on all ranks."""
        with self.settled():
            self._absorb(only=handle)
            self._assigned.pop(handle.index, None)
            self._shown.overwrite(handle.index, whole, self)
        self.has_gradients = True

    @contextlib.contextmanager
    def released(self, keep: bool = False) -> Iterator[list[int]]:
        """Around the call by which the engine uses up or forgets its gradients, which it lists.

        With `keep` the engine still has them afterwards, for `show_kept`.
        """
        self._followed.close()
        self._put_back()
        shown = self._shown.hide_all() if keep else self._shown.withdraw_all()
        self._is_released = True
        try:
            yield shown
        except BaseException:
            self._shown.show(shown, self, common=self.is_settled)
            self._shown.reveal()
            raise
        finally:
            self._is_released = False
        self._last_present = shown
        if not keep:
            self.pending.forget_all()
        self._assigned.clear()
        self._scaler.overflowed = False
        self._arrived.clear()
        self.replicas.note_window_end()
        self.has_gradients, self.is_settled, self._pass = False, True, _Pass.NONE

    def show_kept(self) -> None:
        """`.grad` is again what it was before the update, until a `zero_grad`."""
        if self._shown.reveal():
            self._pass = _Pass.ENDED

    def has_none_but(self, params: Iterable[object]) -> bool:
        """Whether the engine has gradients only for these."""
        ids = set(map(id, params))
        return all(id(self._handles[index].param) in ids for index in self._shown.present())

    def discard(self) -> None:
        """Drops all gradients of the window. Collective if a backward pass is under way."""
        with self.released():
            self._native.discard_gradients()
        self._shown.forget_edits()
        self._last_present = []

    def _before_gradient(self, handle: ParamHandle, _: torch.Tensor) -> None:
        """`torch.autograd.grad` comes here too, and never to `_after_gradient`."""
        hooks = self._hooks[handle.index]
        if len(hooks.before_hooks) + len(hooks.after_hooks) > 2:
            hooks.put_ours_last()
            hooks.postpone_users()
        if (old := handle.param.grad) is not None:
            self._aside[handle.index] = old
            set_grad(handle.param, None)
            if not self._in_run:
                self._call_after_graph()

    def _put_back(self) -> None:
        while self._aside:
            index, old = self._aside.popitem()
            set_grad(self._handles[index].param, old)

    def _after_gradient(self, handle: ParamHandle, param: torch.Tensor) -> None:
        self._hooks[handle.index].run_reducers()
        gradient = param.grad
        set_grad(param, self._aside.pop(handle.index, None))
        self._take(handle, gradient)

    def _take(self, handle: ParamHandle, gradient: torch.Tensor | None) -> None:
        index, in_run = handle.index, self._in_run
        scale = self._run_conversion if in_run else self._scaler.conversion()
        if handle.tied:
            gradient = self._tied_rows.add_to(handle, gradient)
        if (gradient := plain_gradient(handle, gradient)) is None:
            return
        if not in_run:
            self._call_after_graph()
        entry = self._shown.entries.get(index)
        changed = entry is not None and handle.param.grad is not entry.expected
        if changed or not in_run:
            self._begin(absorb=changed)
        if entry is None:
            plain = gradient * self._scaler.plain_factor()
            self._untrained.add(handle, self._scaler.without_overflow(plain))
            return
        gradient = gradient if scale == 1 else gradient * scale
        if index in self._assigned:
            gradient = gradient + self._assigned.pop(index)
        self._reduce(index, gradient)
        if entry.expected is None:
            entry.show(self)

    def _pass_on_overflow(self) -> None:
        """Only the engine's own gradients can make it skip the update and lower the scale."""
        self._scaler.overflowed = False
        if entry := next(iter(self._shown.entries.values()), None):
            infinite = torch.full_like(entry.handle.local, math.inf, requires_grad=False)
            self._reduce(entry.handle.index, infinite)

    def after_overflow(self) -> None:
        """A second optimizer then skips the step too."""
        self._untrained.drop()

    def _reduce(self, index: int, gradient: torch.Tensor) -> None:
        self.has_gradients = True
        self._native.reduce(index, to_dlpack(gradient.contiguous()))
        self._budget.after_gradient(gradient.nbytes)

    def end_with_graph(self) -> None:
        """Within a backward pass of autograd: has the pass end when autograd is done."""
        if not self._in_run:
            self._begin()
            self._call_after_graph()

    def begin_with_graph(self) -> bool:
        """The same before any gradient has come. Returns False if none can."""
        entries = self._shown.entries.values()
        if not (self._in_run or any(entry.param.requires_grad for entry in entries)):
            return False
        self.end_with_graph()
        return True

    def _call_after_graph(self) -> None:
        if self._callback_task != (task := torch._C._current_graph_task_id()):
            self._callback_task = task
            torch.autograd.Variable._execution_engine.queue_callback(self._after_graph)
            range_until_graph_ends("backward", self._native)

    def _after_graph(self) -> None:
        """Ends a plain `loss.backward()`, or a rank could go on to wait for one that needs it."""
        self._take_waiting_rows()
        if self._followed_task == torch._C._current_graph_task_id():
            self._followed.close()
        if torch._C._current_autograd_node() is not None:  # A reentrant checkpoint's inner graph.
            return
        if self._pass is _Pass.OPEN:
            self.end()
