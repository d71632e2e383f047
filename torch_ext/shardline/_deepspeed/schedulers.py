"""DeepSpeed's learning-rate schedules, and the choice of the engine's scheduler."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from shardline._config import value_types
from shardline._config.classes import build, classes_of, find_class
from shardline._config.config import Config
from shardline._config.value_types import checked
from shardline._deepspeed.errors import ArgumentError
from shardline._util.logging import logger

PerGroup = float | Sequence[float]


def _steps(name: str, value: Any, least: int = 0) -> int:
    return int(checked(name, value_types.whole(least, value_types.MAX_SIZE), value))


def _number(name: str, value: Any) -> float:
    return float(checked(name, value_types.number(), value))


class _Schedule(abc.ABC):
    """The rates are a function of `last_batch_iteration`, which is -1 until the first `step`."""

    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"a scheduler needs an Optimizer, not {type(optimizer).__name__}")
        self.optimizer = optimizer
        self.last_batch_iteration = _steps("last_batch_iteration", last_batch_iteration, -1)

    @abc.abstractmethod
    def get_lr(self) -> list[float]: ...

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self, last_batch_iteration: int | None = None) -> None:
        given = last_batch_iteration
        self.last_batch_iteration = self.last_batch_iteration + 1 if given is None else given
        self._apply()

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, sd: dict[str, int]) -> None:
        self.step(sd["last_batch_iteration"])

    def _apply(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=False):
            if torch.is_tensor(group["lr"]):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def _for_each_group(self, name: str, value: PerGroup) -> list[float]:
        count = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, list | tuple) else [value] * count
        if len(values) != count:
            raise ValueError(f"{name} has {len(values)} values, for {count} parameter group(s)")
        return [_number(name, item) for item in values]


class _WarmupSchedule(_Schedule):
    """Scripts may read and assign the warm-up's settings."""

    def _set_warmup(self, steps: float, kind: str) -> None:
        """Scripts compute `steps` as a share of the run, so it need not be whole."""
        steps = max(2.0, _number("warmup_num_steps", steps))
        self.warmup_num_steps = int(steps) if steps.is_integer() else steps
        self.warmup_type = checked("warmup_type", value_types.one_of("log", "linear"), kind)

    def _warmup_progress(self) -> float:
        done, steps = max(self.last_batch_iteration, 0), self.warmup_num_steps
        return min(1.0, done / steps if self.warmup_type == "linear" else math.log(done + 1, steps))


class WarmupLR(_WarmupSchedule):
    """Rises from the least rate to the greatest, which by default is the optimizer's, and stays."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: float = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        most = list(map(float, self.get_last_lr())) if warmup_max_lr is None else warmup_max_lr
        self.min_lrs = self._for_each_group("warmup_min_lr", warmup_min_lr)
        self.max_lrs = self._for_each_group("warmup_max_lr", most)
        self._set_warmup(warmup_num_steps, warmup_type)
        self._apply()

    def get_lr(self) -> list[float]:
        return _between(self.min_lrs, self.max_lrs, self._height())

    def _height(self) -> float:
        return self._warmup_progress()


class WarmupDecayLR(WarmupLR):
    """After the warm-up, falls in a line to the least rate at `total_num_steps`."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: float,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup = 0.001,
        warmup_num_steps: float = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = _number("total_num_steps", total_num_steps)
        warmup = (warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type)
        super().__init__(optimizer, *warmup, last_batch_iteration)

    def _height(self) -> float:
        if self.last_batch_iteration < self.warmup_num_steps:
            return super()._height()
        left = max(0, self.total_num_steps - self.last_batch_iteration)
        return left / max(1, self.total_num_steps - self.warmup_num_steps)


class WarmupCosineLR(_WarmupSchedule):
    """Scales the optimizer's rates: up to 1 in the warm-up, then down along a cosine."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: float,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: float = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        self.total_num_steps = _number("total_num_steps", total_num_steps)
        self.warmup_min_ratio = _number("warmup_min_ratio", warmup_min_ratio)
        self.cos_min_ratio = _number("cos_min_ratio", cos_min_ratio)
        self.org_lrs = list(map(float, self.get_last_lr()))
        self._set_warmup(warmup_num_steps, warmup_type)
        self._apply()

    def get_lr_ratio(self) -> float:
        iteration, warmup = self.last_batch_iteration, self.warmup_num_steps
        if iteration < 0:
            return 0.0
        if iteration < warmup:
            least, height = self.warmup_min_ratio, self._warmup_progress()
        else:
            part = (iteration + 1 - warmup) / max(1, self.total_num_steps - warmup)
            least, height = self.cos_min_ratio, math.cos(math.pi / 2 * min(part, 1)) ** 2
        return least + (1 - least) * height

    def get_lr(self) -> list[float]:
        return [rate * self.get_lr_ratio() for rate in self.org_lrs]


class OneCycle(_Schedule):
    """The rate goes up and down once, and then decays. Adam's first beta moves the other way."""

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: PerGroup = 0.8,
        cycle_max_mom: PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        self.min_lrs = self._for_each_group("cycle_min_lr", cycle_min_lr)
        self.max_lrs = self._for_each_group("cycle_max_lr", cycle_max_lr)
        self._up = self._down = _steps("cycle_first_step_size", cycle_first_step_size, 1)
        if cycle_second_step_size is not None:
            self._down = _steps("cycle_second_step_size", cycle_second_step_size)
        self._stairs = [_steps("cycle_first_stair_count", cycle_first_stair_count)] * 2
        if cycle_second_stair_count is not None:
            self._stairs[1] = _steps("cycle_second_stair_count", cycle_second_stair_count)
        self._decay_steps = _steps("decay_step_size", decay_step_size)
        self._decay_lr = _number("decay_lr_rate", decay_lr_rate)
        self._decay_beta = _number("decay_mom_rate", decay_mom_rate)
        self._least_betas = self._for_each_group("cycle_min_mom", cycle_min_mom)
        self._most_betas = self._for_each_group("cycle_max_mom", cycle_max_mom)
        cycle_momentum = checked("cycle_momentum", value_types.flag, cycle_momentum)
        self.cycle_momentum = cycle_momentum and "betas" in optimizer.defaults
        if cycle_momentum and not self.cycle_momentum:
            logger.warning("cycle_momentum has no effect: the optimizer has no betas")
        self._apply()

    @property
    def step_ratio(self) -> float:
        """The share of the cycle in which the rate rises."""
        return self._up / (self._up + self._down)

    def _height(self) -> float:
        place = self.last_batch_iteration + 1
        if place >= self._up + self._down:
            return 0.0
        falls = place > self._up
        steps, length = (self._up + self._down - place, self._down) if falls else (place, self._up)
        stairs = self._stairs[falls]
        return steps * stairs // length / stairs if stairs else steps / length

    def _decays(self) -> float:
        beyond = max(0, self.last_batch_iteration + 1 - self._up - self._down)
        return beyond / self._decay_steps if self._decay_steps else 0.0

    def get_lr(self) -> list[float]:
        rates = _between(self.min_lrs, self.max_lrs, self._height())
        return [rate / (1 + self._decay_lr * self._decays()) for rate in rates]

    def get_mom(self) -> list[tuple[float, float]] | None:
        return self._betas(self._height()) if self.cycle_momentum else None

    def _betas(self, height: float) -> list[tuple[float, float]]:
        """In DeepSpeed the second is always 0.99."""
        betas = _between(self._most_betas, self._least_betas, height)
        return [(beta * (1 + self._decay_beta * self._decays()), 0.99) for beta in betas]

    def step(self, batch_iteration: int | None = None) -> None:
        super().step(batch_iteration)

    def _apply(self) -> None:
        super()._apply()
        if self.cycle_momentum:
            # DeepSpeed's first update has the least beta, though its `get_mom` gives the greatest.
            all_betas = self._betas(self._height() if self.last_batch_iteration >= 0 else 1.0)
            for group, betas in zip(self.optimizer.param_groups, all_betas, strict=False):
                group["betas"] = betas


class LRRangeTest(_Schedule):
    """The rate grows without end, to find the greatest that works."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: PerGroup = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        self.min_lr = self._for_each_group("lr_range_test_min_lr", lr_range_test_min_lr)
        self.step_size = _steps("lr_range_test_step_size", lr_range_test_step_size, 1)
        self.step_rate = _number("lr_range_test_step_rate", lr_range_test_step_rate)
        self.staircase = checked(
            "lr_range_test_staircase", value_types.flag, lr_range_test_staircase
        )
        self._apply()

    def get_lr(self) -> list[float]:
        intervals = (self.last_batch_iteration + 1) / self.step_size
        growth = self.step_rate * (math.floor(intervals) if self.staircase else intervals)
        return [rate * (1 + growth) for rate in self.min_lr]

    def step(self, batch_iteration: int | None = None) -> None:
        super().step(batch_iteration)


def _between(starts: list[float], ends: list[float], part: float) -> list[float]:
    return [start + (end - start) * part for start, end in zip(starts, ends, strict=True)]


SCHEDULES: dict[str, type] = {
    kind.__name__: kind for kind in (WarmupLR, WarmupDecayLR, WarmupCosineLR, OneCycle, LRRangeTest)
}


def make_scheduler(given: Any, optimizer: Optimizer | None, config: Config) -> Any:
    if given is None and (optimizer is None or not config["scheduler.type"]):
        return None
    if optimizer is None:
        raise ValueError("`lr_scheduler` needs an optimizer")
    if given is None:
        classes = SCHEDULES | classes_of(lr_scheduler, lr_scheduler.LRScheduler)
        remedy = "pass any other to initialize as `lr_scheduler`"
        kind = find_class("scheduler", config["scheduler.type"], classes, remedy)
        return build("scheduler", kind, optimizer, config.section("scheduler.params"), config.auto)
    scheduler = given(optimizer) if callable(given) else given
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ArgumentError("`lr_scheduler` belongs to another optimizer than the engine's")
    return scheduler
