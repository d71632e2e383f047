"""Has the gradients averaged with the other replicas' before anything sees them."""

from shardline._checkpoint.source import CheckpointSource, Stateful
from shardline._replicas.averaging import Gradients
from shardline._replicas.replica import Replica
from shardline._session.gradient_values import GradientStore
from shardline._session.shown_gradients import ShownGradients


class ReplicaGradients:
    """Tells the `replica` where training stands. Without torchft there is none, and nothing to do.

    A pass may add to gradients that are averaged already. They are the same in all replicas, so
    averaging the sum again gives the window's average.
    """

    def __init__(self, shown: ShownGradients) -> None:
        self.replica: Replica | None = None
        self._shown = shown
        self._is_averaged = True

    def start(self, source: CheckpointSource, progress: Stateful) -> None:
        """For the adapter. `progress` must refer to it only weakly."""
        if source.runtime.options.torchft:
            self.replica = Replica(source, progress)

    def resume(self) -> None:
        if self.replica:
            self.replica.resume()

    def before_forward(self) -> None:
        if self.replica:
            self.replica.before_forward()

    def note_pass(self) -> None:
        if self.replica:
            self._is_averaged = False
            self.replica.note_pass()

    def average(self, store: GradientStore, zeroed: list[int]) -> None:
        """Collective after a pass, when all is reduced. `zeroed` count as having a gradient."""
        if self._is_averaged or not self.replica:
            return
        self._is_averaged = True
        store.pending.apply()

        def show(indices: list[int]) -> None:
            self._shown.show(indices, store, common=True)

        self.replica.average(Gradients(self._shown.present, zeroed, show))

    def note_window_end(self) -> None:
        if self.replica:
            self._is_averaged = True
            self.replica.note_window_end()

    def note_update(self, norm: float) -> None:
        if self.replica:
            self.replica.note_update(norm)

    def note_restore(self) -> None:
        if self.replica:
            self.replica.note_restore()

    def close(self) -> None:
        if self.replica:
            self.replica.close()
