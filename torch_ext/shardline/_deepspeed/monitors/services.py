"""Writes series of numbers to Weights & Biases and to Comet.

The script or a Trainer may log to the same run, with steps of its own. So these monitors leave the
run's count of steps usable, and the run open until the script ends it or exits.
"""

import itertools
from collections.abc import Mapping
from typing import Any

from shardline._deepspeed.monitors.base import Event, SectionMonitor
from shardline._deepspeed.monitors.worker import at_exit

_SAMPLES = "Train/Samples/samples"


class WandbMonitor(SectionMonitor):
    """Writes to the current run, and starts one if there is none.

    wandb drops values whose step is below the run's, and each finished row raises that. So the
    samples are a series of their own, which is the others' x-axis. Values join the open row, and
    that is finished here only if nobody else has done so by the next step.
    """

    _section = "wandb"
    project: str
    team: str | None
    group: str | None

    def log(
        self, data: Mapping[str, Any], step: int | None = None, commit: bool | None = None
    ) -> None:
        """`wandb.log`, on rank 0."""
        if self._worker is not None and self._wandb.run is not None:
            self._wandb.log(data, step=step, commit=commit)

    def _check(self) -> None:
        self._wandb = self._require("wandb")
        self._run: Any = None
        self._defined: set[str] = set()
        self._open: tuple[int | None, int] | None = None  # Our last row, and its samples.

    def _start(self) -> None:
        if self._wandb.run is None:
            self._wandb.init(project=self.project, group=self.group, entity=self.team)

    def _value(self, value: Any) -> Any:
        """wandb also takes text and media."""
        return float(value) if hasattr(value, "__float__") else value

    def _write(self, events: list[Event]) -> None:
        if (run := self._wandb.run) is None:
            raise RuntimeError("there is no wandb run, so values are lost until one is started")
        if run is not self._run:
            self._run, self._defined, self._open = run, set(), None
        for samples, group in itertools.groupby(events, lambda event: event[2]):
            values = {name: value for name, value, _ in group}
            for name in values.keys() - self._defined:
                run.define_metric(name, step_metric=_SAMPLES)
                self._defined.add(name)
            if self._open and self._open[1] != samples and self._open[0] == _row_of(run):
                run.log({}, commit=True)
            run.log(values | {_SAMPLES: samples}, commit=False)
            self._open = _row_of(run), samples


def _row_of(run: Any) -> int | None:
    """A run that several processes share has no steps."""
    return None if run.settings.mode == "shared" else int(run.step)


class CometMonitor(SectionMonitor):
    """Writes to the running experiment, unless there is none or the config asks for another."""

    _section = "comet"
    samples_log_interval: int
    project: str | None
    workspace: str | None
    api_key: str | None
    experiment_name: str | None
    experiment_key: str | None
    online: bool | None
    mode: str | None
    experiment: Any = None  # Only rank 0 has one.

    def _check(self) -> None:
        self._comet = self._require("comet_ml")
        if not hasattr(self._comet, "start"):
            raise ValueError("config key 'comet.enabled' needs comet_ml 3.41 or later")
        self._last_samples: dict[str, int] = {}

    def _start(self) -> None:
        running = self._comet.get_running_experiment()
        if running and self.mode != "create" and self.experiment_key in (None, running.get_key()):
            self.experiment = running
        else:
            names = ("api_key", "project", "workspace", "experiment_key", "mode", "online")
            try:
                self.experiment = self._comet.start(**{name: getattr(self, name) for name in names})
            except Exception as error:  # Its message may quote the key.
                text = str(error).replace(self.api_key, "***") if self.api_key else str(error)
                raise RuntimeError(f"the experiment could not start: {text}") from None
            # Comet does that only for one that the main thread starts.
            at_exit(self.experiment.end)
        if self.experiment_name is not None:
            self.experiment.set_name(self.experiment_name)

    def _write(self, events: list[Event]) -> None:
        # Starting another experiment, as a Trainer may, ends the one before.
        self.experiment = experiment = self._comet.get_running_experiment() or self.experiment
        if experiment is None:
            raise RuntimeError("there is no experiment, so values are lost until one is started")
        own_step = experiment.curr_step  # That of the script's values which name none.
        try:
            for name, value, samples in events:
                last = self._last_samples.get(name)
                if last is None or not 0 <= samples - last < self.samples_log_interval:
                    experiment.log_metric(name, value, step=samples)
                    self._last_samples[name] = samples
        finally:
            experiment.curr_step = own_step
