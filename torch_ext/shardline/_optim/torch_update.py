"""Runs the `step` of an optimizer that has no fused update.

The engine still sums, clips and publishes. During the step, each parameter has this rank's part of
its fp32 master weight and gradient, and the engine then takes the values that the step has left.
Where that changes no number, the step is called for a batch of parameters at a time, so that only
one batch's copies and state need memory.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from shardline._optim.classes import Classes
from shardline._optim.counters import Counters
from shardline._optim.masters import Loan, masters_shown
from shardline._optim.optimizers import known_needs, needs_whole_error
from shardline._optim.parts import Part, in_batches, matrix_cost, spread
from shardline._optim.replication import common_random_numbers
from shardline._optim.step_call import body_of_step
from shardline._optim.transfers import Transfers
from shardline._options import Tier
from shardline._params.handle import ParamHandle, find_handle
from shardline._params.weight_aliases import count_users
from shardline._runtime.edits import digest_of
from shardline._runtime.runtime import Runtime
from shardline._util.bridge import to_capsule
from shardline._util.fail_together import fail_together
from shardline._util.logging import logger

# It goes around a call of the step, and is given the parameters that this rank updates in that.
Around = Callable[[list[ParamHandle]], contextlib.AbstractContextManager[None]]
_Values = dict[ParamHandle, torch.Tensor]


class TorchUpdate:
    """By its `needs`, a rank gets its shards, its share of whole tensors, or all of them."""

    def __init__(
        self, optimizer: Optimizer, runtime: Runtime, wraps_others: bool, is_split: bool
    ) -> None:
        """`is_split` is for a model with DTensors or regions."""
        options = runtime.options
        self.needs: str = options.optimizer_needs or known_needs(optimizer) or "model"
        if self.needs == "elements" and options.reproducible:
            self.needs = "tensors"  # torch's rounding may depend on where a tensor is cut.
        # Whether its state is sharded wherever there are ranks to share it.
        self.can_shard = self.needs != "model" and not wraps_others and "state" in vars(optimizer)
        on_disk = options.offload_state.tier is Tier.DISK
        # Only its code tells where a foreign step counts, so that is divided only for the disk.
        self._divides = self.can_shard and (on_disk or known_needs(optimizer) is not None)
        is_alone = runtime.ranks == 1 and not (on_disk and self.can_shard)
        is_whole = is_alone or (self.needs == "elements" and options.stage == 0)
        # A store shows the state of a DTensor as one, and saves it by its region.
        if is_whole and not (is_split and self.needs == "elements"):
            self.needs = "model"  # Nothing is cut.
        if self.needs != "model" and not self.can_shard:
            self.needs = "model"
            if runtime.rank == 0:
                name = type(optimizer).__name__
                logger.warning("%s wraps another optimizer, so its state stays whole", name)
        # Each run of this many ranks makes the same update, and so needs the same random numbers.
        self._run = runtime.ranks
        if self.needs == "model":
            self._run = 1
        elif self.needs == "elements" and not known_needs(optimizer):  # Known ones draw none.
            self._run = runtime.mesh.shard_size if options.stage > 0 else 1
        offloads = options.offload_state.tier is not Tier.DEVICE
        self.device = torch.device("cpu") if offloads else runtime.device
        self.parts: dict[ParamHandle, Part] = {}
        # Values of an earlier step of which the optimizer has kept a view. In PyTorch that would
        # follow the parameter, so the next step has its values in the same memory.
        self.shared: dict[ParamHandle, torch.Tensor] = {}
        # Given all of a step's new weights before they are used, if every rank has computed them.
        self.unify: Callable[[list[torch.Tensor]], None] | None = None
        self._compared = ["lr", "weight_decay", "betas", "eps"]  # Before each step.
        self._optimizer = optimizer
        self._runtime = runtime
        self._native = runtime.native
        self._transfers = Transfers(runtime, self.parts, self.device)
        # The rank of each parameter that is updated whole, and what each rank's cost.
        self._owners: dict[ParamHandle, int] = {}
        self._loads = [0] * runtime.ranks
        self._cut: set[ParamHandle] = set()  # Those that stay on their shards all the same.

    def add(self, handle: ParamHandle) -> None:
        numel, shape, rank = handle.shape.numel(), list(handle.shape), self._runtime.rank
        if self.needs != "elements" and (handle.distribution or handle.region):
            raise needs_whole_error(self._optimizer, handle.name, self._runtime.options)
        if self.needs == "tensors" and handle not in self._owners and handle not in self._cut:
            self._place_new_parameters()
        if handle in self._owners:
            owner, travels = self._owners[handle], self._runtime.ranks > 1
            self.parts[handle] = Part(False, 0, numel * (owner == rank), shape, owner, travels)
        elif (self.needs == "elements" or handle in self._cut) and shape:
            first, count = self._native.own_elements(handle.index)
            self.parts[handle] = Part(True, first, count, [count], 0)
        else:
            self.parts[handle] = Part(False, 0, numel, shape, 0)

    def _place_new_parameters(self) -> None:
        """All of the groups' at once, since the dearest must be placed first."""
        options, new = self._runtime.options, list[ParamHandle]()
        may_cut = options.stage > 0 and not options.reproducible
        for group in self._optimizer.param_groups:
            for handle in filter(None, (find_handle(id(param)) for param in group["params"])):
                if handle in self._owners or handle in self._cut:
                    continue
                is_cut = may_cut and handle.shape and self._takes_elements(group)
                self._cut.add(handle) if is_cut else new.append(handle)
        for trains in (True, False):  # Frozen ones cost nothing yet, and must not take a turn.
            costs = {h: self._cost(h) for h in new if h.param.requires_grad == trains}
            self._owners |= spread(costs, self._loads)

    def _takes_elements(self, group: dict[str, Any]) -> bool:
        """One of our optimizers that needs whole tensors may say that a group's do not."""
        says = getattr(self._optimizer, "_shardline_is_elementwise", None)
        return bool(says and known_needs(self._optimizer) and says(group))

    def _cost(self, handle: ParamHandle) -> int:
        """Adafactor needs only sums. What else needs whole matrices, as a rule multiplies them."""
        is_linear = any(kind.__name__ == "Adafactor" for kind in type(self._optimizer).__mro__)
        return handle.shape.numel() if is_linear else matrix_cost(handle.shape)

    def compare_settings(self) -> None:
        """Collective."""
        groups = self._optimizer.param_groups
        digest = digest_of([[group.get(key) for key in self._compared] for group in groups])
        sums = self._native.exchange([digest], "the comparison of optimizers")
        if ranks := [rank for rank, value in enumerate(sums) if value != sums[0]]:
            name = self._runtime.mesh.name
            raise RuntimeError(
                f"the learning rates or other optimizer settings of {name(ranks[:1])} differ from "
                f"those of {name([0])}"
            )

    @contextlib.contextmanager
    def stepping(
        self,
        handles: list[ParamHandle],
        present: set[int],
        scale: float,
        around: Around,
        classes: Classes,
        has_arguments: bool,
    ) -> Iterator[None]:
        """Collective. Goes around the step, and replaces the gradients by the new weights.

        `present` has the indices of those with a gradient, and `scale` unscales and clips that. The
        caller's step gets the last batch. For the others, this calls the step without its hooks.
        A rank whose step fails still does its part in the exchanges, so all agree only once.
        """
        self._check_groups()
        batches = self._batches([handle for handle in handles if handle.index in present])
        divides = self._divides and self.unify is None and not has_arguments
        body = body_of_step(self._optimizer) if divides else None
        earlier, last = (batches[:-1], batches[-1:]) if body else ([], batches)
        is_foreign = earlier and not known_needs(self._optimizer)
        counters = Counters(self._optimizer, classes) if is_foreign else None

        @contextlib.contextmanager
        def call(values: _Values, gradients: _Values, is_last: bool) -> Iterator[None]:
            own = [handle for handle in handles if handle in values]
            with (
                self._lent(values, gradients, scale),
                self._setting(handles, own, bool(earlier)),
                around(own),
                self._new_tensors_here(),
                counters.around_call(is_last) if counters else contextlib.nullcontext(),
            ):
                yield

        torch.clear_autocast_cache()  # Its weak references to tensors would prevent a loan.
        failure: Exception | None = None
        with self._same_random_numbers(), self._spoiled_by_failure() as replaced:
            for batch in earlier:
                values, gradients = self._fetch([batch])
                try:
                    if failure is None and body is not None:
                        with call(values, gradients, False):
                            body(self._optimizer)
                except Exception as error:
                    failure = error
                replaced.extend(batch)
                self._transfers.hand_over(batch, values)
                del values, gradients
            values, gradients = self._fetch(last)
            with fail_together(self._native, "the optimizer's step"):
                if failure is not None:
                    raise failure
                with call(values, gradients, True):
                    yield
            if self.unify is not None:
                self.unify(list(values.values()))
            for batch in last:
                replaced.extend(batch)
                self._transfers.hand_over(batch, {h: values.pop(h) for h in batch if h in values})

    def _check_groups(self) -> None:
        for group in self._optimizer.param_groups if self._cut else ():
            for param in () if self._takes_elements(group) else group["params"]:
                if (handle := find_handle(id(param))) is not None and handle in self._cut:
                    raise RuntimeError(
                        f"the group of {handle.label} now needs whole tensors, but the parameter's "
                        "state has been sharded for an element-wise update. Build a new engine"
                    )

    def _batches(self, handles: list[ParamHandle]) -> list[list[ParamHandle]]:
        def place(handle: ParamHandle) -> tuple[int | None, int]:
            if (part := self.parts[handle]).cut:
                return None, self._transfers.shard_lengths[handle.index]
            return part.owner if part.travels else None, handle.shape.numel()

        # The ranks wait for each other after a batch, so its matrices should be of like cost.
        travelling = [handle for handle in handles if self.parts[handle].travels]
        travelling.sort(key=self._cost, reverse=True)
        others = [handle for handle in handles if not self.parts[handle].travels]
        return in_batches(travelling + others, self._runtime.ranks, place)

    def _fetch(self, batches: list[list[ParamHandle]]) -> tuple[_Values, _Values]:
        """A rank whose shard is empty still steps, so that all ranks' state has the same keys."""
        values, gradients = {}, {}
        for batch in batches:
            for handle, pair in self._transfers.fetch(batch).items():
                values[handle], gradients[handle] = pair
        return values, gradients

    def _new_tensors_here(self) -> contextlib.AbstractContextManager[object]:
        """State that is offloaded must not follow the program's default device to the GPU."""
        is_elsewhere = self.device.type == "cpu" and torch.get_default_device().type != "cpu"
        return self.device if is_elsewhere else contextlib.nullcontext()

    def _same_random_numbers(self) -> contextlib.AbstractContextManager[None]:
        if self._run < self._runtime.ranks:
            return common_random_numbers(self._runtime, self._run)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _spoiled_by_failure(self) -> Iterator[list[ParamHandle]]:
        """The block lists those that have a weight in the gradient's place. No step may take it."""
        replaced: list[ParamHandle] = []
        try:
            yield replaced
        except BaseException as error:
            with contextlib.suppress(RuntimeError):  # The engine has failed.
                for handle in replaced:
                    if count := self._native.own_elements(handle.index)[1]:
                        like = torch.empty(count, dtype=torch.float32, device=handle.device)
                        self._native.write_gradient(handle.index, to_capsule(like.fill_(math.nan)))
            if replaced:
                error.add_note(
                    "No weight has changed, but the optimizer's state may have advanced for some "
                    "parameters and not for others. The step has used up gradients, which are NaN "
                    "now, so a second try is skipped. To go on exactly, load a checkpoint."
                )
            raise

    @contextlib.contextmanager
    def _lent(self, values: _Values, gradients: _Values, scale: float) -> Iterator[None]:
        """Inside it the parameters have both. Then `values` has what the block has left in them."""
        loans: dict[ParamHandle, Loan] = {}
        try:
            for handle in values:
                if handle in self.shared:
                    values[handle] = self.shared.pop(handle).copy_(values[handle])
                loans[handle] = Loan(handle, values[handle], gradients.pop(handle).mul_(scale))
            yield
        finally:
            results = {handle: loan.end() for handle, loan in loans.items()}
        for handle, new in results.items():
            if list(new.shape) != self.parts[handle].shape:
                raise RuntimeError(f"the optimizer's step has changed the shape of {handle.label}")
            values[handle] = new
            if count_users(new) > 1:
                self.shared[handle] = new

    @contextlib.contextmanager
    def _setting(
        self, handles: list[ParamHandle], own: list[ParamHandle], is_divided: bool
    ) -> Iterator[None]:
        """What the step finds besides its own parameters."""
        lent = {id(handle.param): handle.local for handle in own}
        if self.needs == "model" and not is_divided:
            idle = [handle for handle in handles if id(handle.param) not in lent]
            with masters_shown(idle, self.device):
                yield
            return
        groups = self._optimizer.param_groups
        members = [group["params"] for group in groups]
        try:
            for group in groups:
                group["params"] = [lent[id(p)] for p in group["params"] if id(p) in lent]
            yield
        finally:
            for group, params in zip(groups, members, strict=True):
                group["params"] = params
