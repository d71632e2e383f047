"""Keeps one job's training state the same as that of the other replicas, which come and go.

The replicas meet in rounds. A replica enters one when it has gradients to average, and also between
two steps if it has just started or knows that some replica needs state.

1. torchft's lighthouse says who is alive. Those exchange a `Member` each, and so agree on a leader
   and on who is current, which is to have the leader's state.
2. If any current replica has gradients, those are averaged. The rest add zeros, and everyone notes
   that a round between steps is due. So a newcomer never costs the others a step.
3. If all are between steps, the leader sends an image of its checkpoint to each that is not
   current. Only there is the state whole, with the loop's scheduler and scaler stepped.
4. The ranks of each replica vote. After a failure the replica enters another round with the
   gradients that it has, so no step is dropped, and the loop and its counters notice nothing.

A failure can let one replica commit and not another. The latter then finds that it is not current,
finishes its step alone, since the loop cannot be told otherwise, and takes the leader's state next.
"""

import contextlib
import math
import secrets
import time
import weakref
from collections.abc import Iterator

import torch

from shardline._checkpoint.source import CheckpointSource, Stateful
from shardline._replicas.averaging import Averager, Gradients
from shardline._replicas.checks import facts_of
from shardline._replicas.handover import Handover
from shardline._replicas.quorum import Quorum
from shardline._replicas.roll import Member, Roll, digest
from shardline._util import interrupts
from shardline._util.bridge import from_capsule
from shardline._util.checksum import checksum
from shardline._util.fail_together import fail_together
from shardline._util.logging import logger
from shardline._util.profiling import in_range

_PAUSE_S = 0.05  # Between rounds that wait for more replicas.
# A newcomer that cannot be reached gives up first, so that those who train go on.
_MOST_FAILURES, _MOST_FAILURES_TO_JOIN = 10, 3


class Replica:
    """Every call that may enter a round is collective over this job's ranks."""

    def __init__(self, source: CheckpointSource, progress: Stateful) -> None:
        runtime = source.runtime
        assert runtime.options.torchft is not None
        self.live: tuple[int, ...] = ()  # Those known to have this one's state, with this one.
        self._source: CheckpointSource = weakref.proxy(source)
        self._runtime, self._settings = runtime, runtime.options.torchft
        self._handover = Handover(self._source, progress)
        self._progress = progress
        self._averager = Averager(runtime)
        self._quorum: Quorum | None = None
        self._lineage = _nonce()
        self._norm = 0.0
        self._is_stale = False
        self._is_due = True  # A round between steps.
        self._is_between_steps = True
        self._missed_round = False  # This window began although one was due.
        self._has_joined = False
        self._failures = 0  # Of rounds, in a row.
        self._furthest = 0  # The most steps that any leader has had.

    def before_forward(self) -> None:
        """Evaluation and recomputation are each replica's own business."""
        if self._is_due and torch.is_grad_enabled() and torch._C._current_graph_task_id() < 0:
            self._catch_up_if_due()

    def note_pass(self) -> None:
        if self._is_between_steps:
            self._is_between_steps, self._missed_round = False, self._is_due
            self._handover.forget()

    def note_window_end(self) -> None:
        self._is_between_steps = True

    def note_update(self, norm: float) -> None:
        if self._is_due:
            self._handover.note_position()
        self._norm = norm if math.isfinite(norm) else 0.0

    def note_restore(self) -> None:
        """The state has come from a checkpoint, which the others may not have loaded."""
        self._lineage, self._is_due, self.live = _nonce(), True, ()
        self._handover.forget()

    def resume(self) -> None:
        """The script may have registered objects of its own."""
        self._handover.load_followed()
        self._catch_up_if_due()

    @interrupts.atomic
    def _catch_up_if_due(self) -> None:
        """Between steps, and if a round is due: gives the state to others, or takes theirs."""
        if not (self._is_due and self._is_between_steps):
            return
        with self._leaving_on_error():
            self._catch_up(time.monotonic() + self._runtime.options.timeout_s)

    def _catch_up(self, deadline: float) -> None:
        while True:
            quorum, roll, own = self._begin(deadline, has_gradients=False)
            if any(member.has_gradients for member in roll.members):
                if roll.contributors:
                    self._averager.run(quorum, None, len(roll.contributors))
                self._commit(quorum)
            elif self._share_state(quorum, roll, own):
                self._lineage, self._norm = roll.leader.lineage, 0.0
                self._is_due, self._is_stale, self._has_joined = False, False, True
                self._note_live(roll.members, roll)
                return

    def _share_state(self, quorum: Quorum, roll: Roll, own: Member) -> bool:
        leader = roll.leader
        if not self._has_joined and leader.steps < self._furthest:
            raise RuntimeError(
                f"replica {own.replica} was to take the state of step {self._furthest}, but every "
                "replica that had it has gone. Start again from a checkpoint"
            )
        behind = [place for place, member in enumerate(roll.members) if not roll.is_current(member)]
        if own is leader and behind:
            self._handover.send(quorum, behind)
        if roll.is_current(own):
            return self._commit(quorum)
        parcel = self._handover.receive(quorum, roll.members.index(leader))
        if not self._commit(quorum):
            return False
        self._handover.load(parcel)
        self._log("took the state of step %d from replica %d", leader.steps, leader.replica)
        return True

    @interrupts.atomic
    @in_range("average over replicas")
    def average(self, gradients: Gradients) -> None:
        """The engine's gradients are settled."""
        with self._leaving_on_error():
            self._average(gradients, time.monotonic() + self._runtime.options.timeout_s)

    def _average(self, gradients: Gradients, deadline: float) -> None:
        while not self._is_stale:
            quorum, roll, own = self._begin(deadline, has_gradients=True)
            contributes = roll.is_current(own)
            if roll.contributors and len(roll.members) > 1:
                given = gradients if contributes else None
                self._averager.run(quorum, given, len(roll.contributors))
            if not self._commit(quorum):
                continue
            self._is_due = len(roll.contributors) < len(roll.members)
            if contributes:
                self._lineage = digest([member.nonce for member in roll.members])
                self._note_live(roll.contributors, roll)
                return
            self._is_stale, self._lineage, self.live = True, _nonce(), ()
            self._log("has fallen behind replica %d, and will take its state", roll.leader.replica)
        if self._missed_round:
            raise RuntimeError(
                f"replica {self._settings.replica} must take another's state before a step, but "
                "this step did not begin with a call of the model with gradients enabled. Call "
                "shardline.resume at the start of each step"
            )

    def _begin(self, deadline: float, has_gradients: bool) -> tuple[Quorum, Roll, Member]:
        """Enters rounds until one has enough replicas, and none that must leave."""
        if self._quorum is None:
            self._quorum = Quorum(self._runtime)
        quorum, settings, options = self._quorum, self._settings, self._runtime.options
        obstacle = "the others have not come to the end of their step"
        while quorum.everywhere(time.monotonic() < deadline):
            own = self._describe(has_gradients)
            quorum.begin(own.steps)
            place = 0 if quorum.error else quorum.place
            rows = quorum.gather(own.pack())
            roll = Roll([Member.unpack(row) for row in rows]) if rows else None
            with fail_together(self._runtime.native, "the comparison of the replicas"):
                if roll and (objection := roll.objection(roll.members[place])):
                    raise ValueError(objection)
            if not quorum.everywhere(bool(roll and not any(map(roll.objection, roll.members)))):
                obstacle = "one that does not fit has not left"
                self._commit(quorum)
                continue
            assert roll is not None
            self._furthest = max(self._furthest, roll.leader.steps)
            if len(roll.members) >= settings.min_replicas:
                return quorum, roll, roll.members[place]
            obstacle = (
                f"only {len(roll.members)} of the {settings.min_replicas} that "
                f"{options.name('torchft.min_replicas')} asks for are alive"
            )
            self._commit(quorum)
            time.sleep(_PAUSE_S)
        raise RuntimeError(
            f"replica {settings.replica} has waited for other replicas for the "
            f"{options.timeout_s:g} s of {options.name('timeout_s')}: {obstacle}"
        )

    @contextlib.contextmanager
    def _leaving_on_error(self) -> Iterator[None]:
        """Or the others would wait for this replica for as long as its process lives."""
        try:
            yield
        except BaseException:
            self.note_restore()  # A loop that catches it may go on to update by itself.
            self.close()
            raise

    def _describe(self, has_gradients: bool) -> Member:
        optimizer = self._source.optimizer
        assert optimizer is not None
        steps = self._progress.state_dict()["global_steps"]
        return Member(
            replica=self._settings.replica,
            steps=steps,
            lineage=self._lineage,
            is_stale=self._is_stale,
            has_gradients=has_gradients,
            nonce=_nonce(),
            weights=self._sample_weights(steps),
            rates=digest([float(group.get("lr") or 0) for group in optimizer.param_groups]),
            norm=self._norm,
            facts=tuple(map(digest, facts_of(self._source))),
        )

    def _sample_weights(self, steps: int) -> int:
        """Collective. A script may write weights or gradients differently in each replica."""
        source, native = self._source, self._runtime.native
        trained = [handle.index for handle in source.handles if source.trains(handle)]
        shard = native.read_master(trained[steps % len(trained)], False) if trained else None
        own = 0 if shard is None else checksum(from_capsule(shard, torch.float32))
        return digest(native.exchange([own], "the comparison of the replicas' weights"))

    def _commit(self, quorum: Quorum) -> bool:
        if quorum.commit():
            self._failures = 0
            return True
        self._failures += 1
        cause = quorum.error or "the error is on another of its ranks"
        if self._failures >= (_MOST_FAILURES if self._has_joined else _MOST_FAILURES_TO_JOIN):
            raise RuntimeError(
                f"replica {self._settings.replica} gives up, since transfers between the replicas "
                f"have failed {self._failures} times in a row: {cause}"
            )
        self._log("tries again, since a transfer has failed: %s", cause)
        return False

    def _note_live(self, members: list[Member], roll: Roll) -> None:
        if (live := tuple(sorted(member.replica for member in members))) != self.live:
            self.live = live
            self._log("goes on from step %d among the replicas %s", roll.leader.steps, list(live))

    def _log(self, message: str, *arguments: object) -> None:
        if self._runtime.mesh.rank == 0:
            logger.info(f"replica %d {message}", self._settings.replica, *arguments)

    def close(self) -> None:
        """Leaves the others, who go on without this one."""
        if (quorum := self._quorum) is not None:
            self._quorum = None
            quorum.close()


def _nonce() -> int:
    """Not from a generator that a script can seed, or whose numbers it counts on."""
    return secrets.randbits(62)
