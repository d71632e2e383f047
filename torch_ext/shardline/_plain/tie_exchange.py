"""Keeps a weight that several pipeline stages have the same on all of them."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from shardline import _native
from shardline._optim.optimizers import numeric_settings
from shardline._params.handle import ParamHandle
from shardline._params.partition import Computed
from shardline._params.partitioned_tensor import PartitionedTensor, own_elements
from shardline._plain.lost_ranks import naming_lost_ranks
from shardline._plain.stage_ties import Tie
from shardline._runtime.edits import digest_of
from shardline._session.gradient_values import EngineGradient
from shardline._session.session import Session
from shardline._util.bridge import from_capsule

# How many of a weight's elements the stages compare in each step.
_SAMPLES = 64


class TieExchange:
    """The first stage that has a tied weight has its gradient, as one process would have it once.

    1. At the start the other stages take its values.
    2. After the backward passes they `hand_in` their gradients, and their `.grad` is None. So any
       norm over the stages counts the weight once, and the loop changes one gradient only.
    3. For the update it lends them that gradient, and all compute the same step.

    The stages cut the weight alike, so a rank sends only its shard, in fp32, to the ranks with its
    place in the other stages. These are torch's blocking sends, on the default group. All stages
    take the ties in one order, and none has a send or a receive of its schedule open.
    """

    def __init__(self, session: Session[Any], ties: list[Tie]) -> None:
        """Collective over the stages of each tie."""
        self._session, self._passes, mesh = session, session.passes, session.runtime.mesh
        # The ties with this rank's peers: the copies if it has the first, and else the first.
        self._ties: list[tuple[ParamHandle, bool, list[int]]] = []
        self._is_due = False
        for tie in ties:
            is_first = tie.stages[0] == mesh.stage
            stages = tie.stages[1:] if is_first else tie.stages[:1]
            peers = [mesh.stage_job_ranks[stage] for stage in stages]
            self._ties.append((session.handles[tie.index], is_first, peers))
        for handle, is_first, peers in self._ties:
            self._share_values(handle, is_first, peers)
        if ties:  # The passes outlive the session, and must not keep it.
            self._passes.before_reads = weakref.WeakMethod(self._before_read)

    def _share_values(self, handle: ParamHandle, is_first: bool, peers: list[int]) -> None:
        values = handle.local.detach().clone(memory_format=torch.contiguous_format)
        for peer in peers:
            _move(dist.send if is_first else dist.recv, handle, peer, values.view(-1))
        if not is_first:
            with torch.no_grad():
                handle.local.copy_(values)

    def _trained(self) -> list[tuple[ParamHandle, bool, list[int]]]:
        """A frozen weight may be in the optimizers of only some stages."""
        trains = self._session.trains
        return [tie for tie in self._ties if tie[0].param.requires_grad and trains(tie[0])]

    def expect_gradients(self) -> None:
        """Before backward passes, on every stage."""
        self._is_due = True

    def _before_read(self) -> None:
        # A hook of a backward pass sees only its own stage's share.
        if self._is_due and torch._C._current_graph_task_id() == -1:
            given = [handle.gradient for handle, is_first, _ in self._trained() if not is_first]
            self.hand_in()
            for gradient in given:  # The reader may have it in a list, as for a norm.
                if gradient is not None:
                    gradient.zero_()

    def hand_in(self) -> None:
        """Collective over the stages of each tie, unless no backward pass has run since."""
        if not self._is_due:
            return
        self._is_due = False
        for handle, is_first, peers in self._trained():
            for peer in peers:
                if is_first:
                    self._add_from(handle, peer)
                else:
                    self._give_to(handle, peer)

    def _give_to(self, handle: ParamHandle, peer: int) -> None:
        gradient, like = handle.gradient, self._values(handle)
        _move(dist.send, handle, peer, _numbers(handle, [gradient is not None]))
        if gradient is not None:
            found = own_elements(gradient, like)
            _move(dist.send, handle, peer, (found[0] if found else like.own_part(gradient)).float())
            handle.gradient = None

    def _add_from(self, handle: ParamHandle, peer: int) -> None:
        has_gradient = _numbers(handle, [0])
        _move(dist.recv, handle, peer, has_gradient)
        if not has_gradient.item():
            return
        theirs = self._receive(handle, peer)
        if (gradient := handle.gradient) is None:
            self._assign(handle, theirs)
        else:
            gradient.add_(theirs)

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Collective over the stages of each tie. Goes around the update."""
        ties = self._trained()
        if ties:
            self._passes.complete()
        try:
            for handle, is_first, peers in ties:
                if is_first:
                    self._lend(handle, peers)
                else:
                    self._borrow(handle, peers[0])
            yield
        finally:
            for handle, is_first, _ in ties:
                if not is_first:
                    handle.gradient = None

    def _lend(self, handle: ParamHandle, peers: list[int]) -> None:
        """The factor that is put off travels apart, so that it can be put off there too."""
        header, own = self._header(handle), self._values(handle).none()
        if (capsule := handle.native.read_gradient(handle.index, False)) is not None:
            own = from_capsule(capsule, torch.float32)
        for peer in peers:
            _move(dist.send, handle, peer, header)
            if handle.gradient is not None:
                _move(dist.send, handle, peer, own)

    def _borrow(self, handle: ParamHandle, peer: int) -> None:
        own = self._header(handle)
        header = torch.empty_like(own)
        _move(dist.recv, handle, peer, header)
        header, own = header.cpu(), own.cpu()
        handle.gradient = None
        if header[0]:
            self._assign(handle, self._receive(handle, peer))
            self._passes.pending.multiply(handle.index, header[1].item())
        tied = f"{handle.label} is tied to {handle.tied_to!r} on {_native.name_ranks([peer])}"
        if header[2] != own[2]:
            raise RuntimeError(
                f"{tied}, but the optimizer there has other settings for it than "
                f"{self._settings(handle)}. Give it the same on all pipeline stages"
            )
        # The stages may compute their updates on different devices, which round differently.
        slack = 1e-3 * own[3:].nan_to_num().abs().max().item()
        if not torch.allclose(header[3:], own[3:], rtol=1e-2, atol=slack, equal_nan=True):
            raise RuntimeError(
                f"{tied}, but has other values. Write the same to it on all pipeline stages, "
                "or write before shard()"
            )

    def _header(self, handle: ParamHandle) -> torch.Tensor:
        """Whether there is a gradient, its factor, and what else the update depends on."""
        factor, settings = self._passes.pending[handle.index], digest_of(self._settings(handle))
        flat = handle.local.detach().reshape(-1)
        samples = flat[:: -(-len(flat) // _SAMPLES)].double()
        return torch.cat(
            [_numbers(handle, [handle.gradient is not None, factor, settings]), samples]
        )

    def _settings(self, handle: ParamHandle) -> str:
        optimizer = self._session.optimizer
        assert optimizer is not None
        groups = (g for g in optimizer.param_groups if any(p is handle.param for p in g["params"]))
        return f"{type(optimizer).__name__} {numeric_settings(optimizer, next(groups, {}))}"

    def _values(self, handle: ParamHandle) -> EngineGradient:
        return EngineGradient(handle, self._passes, keeps_overflow=False)

    def _receive(self, handle: ParamHandle, peer: int) -> torch.Tensor:
        like = self._values(handle)
        own = like.none().new_empty(like.count)
        _move(dist.recv, handle, peer, own)
        return PartitionedTensor.of(Computed(like, own, 0), handle.dtype)

    def _assign(self, handle: ParamHandle, gradient: torch.Tensor) -> None:
        handle.gradient = gradient
        self._passes.take_assigned(handle)


def _numbers(handle: ParamHandle, values: list[float]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64, device=handle.device)


def _move(
    call: Callable[..., object], handle: ParamHandle, peer: int, tensor: torch.Tensor
) -> None:
    try:
        with naming_lost_ranks(handle.runtime, f"the exchange for the tied weight {handle.label}"):
            if tensor.numel() > 0:
                call(tensor, peer)
    except RuntimeError as error:
        error.add_note(
            f"{handle.label} is tied to a weight of {_native.name_ranks([peer])}. "
            "All pipeline stages must make the same calls"
        )
        raise
