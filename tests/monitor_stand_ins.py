"""Stand-ins for the packages wandb and comet_ml, which count steps as the real ones do."""

import sys
from types import SimpleNamespace


class Run:
    def __init__(self, **arguments):
        self.arguments = arguments
        self.settings = SimpleNamespace(mode="online")
        self.step = 0
        self.rows = {}
        self.axes = {}
        self.dropped = []

    def define_metric(self, name, step_metric):
        self.axes[name] = step_metric

    def log(self, data, step=None, commit=None):
        if step is not None and step < self.step:
            self.dropped.append(data)
            return
        self.step = self.step if step is None else step
        self.rows.setdefault(self.step, {}).update(data)
        self.step += step is None if commit is None else commit

    def series(self, name):
        rows = [row for row in self.rows.values() if name in row]
        return [(row[self.axes[name]], row[name]) for row in rows]


class Wandb:
    def __init__(self):
        self.run = None
        sys.modules["wandb"] = self

    def init(self, **arguments):
        self.run = Run(**arguments)
        return self.run

    def log(self, data, step=None, commit=None):
        self.run.log(data, step, commit)


class Experiment:
    def __init__(self, **arguments):
        self.arguments = arguments
        self.name = self.curr_step = None
        self.metrics = []

    def get_key(self):
        return self.arguments.get("experiment_key") or "made up"

    def set_name(self, name):
        self.name = name

    def log_metric(self, name, value, step=None):
        self.curr_step = self.curr_step if step is None else step
        self.metrics.append((name, self.curr_step, value))

    def end(self):
        print("ended with", len(self.metrics))

    def series(self, name):
        return [(step, value) for own, step, value in self.metrics if own == name]


class Comet:
    def __init__(self):
        self.running = None
        sys.modules["comet_ml"] = self

    def get_running_experiment(self):
        return self.running

    def start(self, **arguments):
        self.running = Experiment(**arguments)
        return self.running
