"""Gathers a step's figures, and reports them to the log and the monitors."""

import contextlib
import struct
import time
from collections.abc import Iterator

import torch

from shardline._config.config import Config
from shardline._deepspeed.monitors.master import MonitorMaster
from shardline._runtime.runtime import Runtime
from shardline._util import report as _report
from shardline._util.logging import logger

_PHASES = ("forward", "backward", "step")


class _Rate:
    """Samples per second of wall time, since it was last taken."""

    def __init__(self) -> None:
        self.samples = 0
        self._since = time.perf_counter()

    def take(self) -> float:
        now = time.perf_counter()
        rate = self.samples / (now - self._since)
        self.samples, self._since = 0, now
        return rate


class StepLog:
    """A step is reported if a monitor is enabled or `steps_per_print` divides its number.

    That takes one wait for the GPU and one exchange between the ranks. Other steps have neither.
    """

    def __init__(
        self, config: Config, monitor: MonitorMaster, device: torch.device, rank: int
    ) -> None:
        self._monitor = monitor
        self._monitors = monitor.enabled  # As it is now, when all ranks agree on it.
        self._device = device
        self._speaks = rank == 0
        self._every: int | None = config["steps_per_print"]
        self._times = config["wall_clock_breakdown"]
        self._seconds = dict.fromkeys(_PHASES, 0.0)
        self._losses: list[torch.Tensor] = []
        self._rates: tuple[_Rate, _Rate] | None = None  # For the monitors, and for the log.

    def timed(self, phase: str) -> contextlib.AbstractContextManager[None]:
        self._rates = self._rates or (_Rate(), _Rate())  # Training starts with the first pass.
        return self._timed(phase) if self._times else contextlib.nullcontext()

    @contextlib.contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = self._now()
        yield
        self._seconds[phase] += self._now() - start

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        return time.perf_counter()

    def _prints(self, step: int) -> bool:
        return bool(self._every and step % self._every == 0)

    def add_loss(self, share: torch.Tensor, step: int, is_first: bool) -> None:
        """`share` counts towards that step. Unless it `is_first`, so do those before it."""
        if is_first:
            self._losses.clear()
        if self._monitors or self._prints(step):
            # A copy, since scripts go on to scale or all-reduce their loss in place.
            self._losses.append(share.detach().to(torch.float32, copy=True).reshape(()))

    def add_samples(self, count: int) -> None:
        for rate in self._rates or ():
            rate.samples += count

    def end_step(
        self,
        runtime: Runtime,
        step: int,
        samples: int,
        skipped: int,
        rates: list[float],
        norm: float,
        loss_scale: float | None,
    ) -> None:
        """Collective, if the step is reported. The counts include this step."""
        losses, self._losses = self._losses, []
        seconds, self._seconds = self._seconds, dict.fromkeys(_PHASES, 0.0)
        if self._times and self._speaks:
            text = ", ".join(f"{phase} {1000 * seconds[phase]:.1f} ms" for phase in _PHASES)
            logger.info("step %d took: %s", step, text)
        assert self._rates is not None  # The update was `timed`.
        of_monitors, of_log = self._rates
        if not (self._monitors or self._prints(step)):
            return
        loss, peak = _combine(runtime, float(sum(losses)) if losses else None)
        if not self._speaks:
            return

        if self._prints(step):
            text = "" if loss is None else f", loss={loss:.6g}"
            text += f", grad_norm={norm:.6g}, samples_per_second={of_log.take():.6g}"
            text += f", peak_memory={_report.size(peak)}"
            logger.info("step=%d, skipped=%d, lr=%s%s", step, skipped, rates, text)
        values = {
            "lr": rates[0],
            "train_loss": loss,
            "grad_norm": norm,
            "samples_per_second": of_monitors.take(),
            "peak_memory_gib": peak / 2**30,
            "loss_scale": loss_scale,
        }
        if self._times:
            values |= {f"elapsed_time_ms_{phase}": 1000 * seconds[phase] for phase in _PHASES}
        self._monitor.write_events(
            (f"Train/Samples/{name}", value, samples)
            for name, value in values.items()
            if value is not None
        )


def _combine(runtime: Runtime, loss: float | None) -> tuple[float | None, int]:
    """Collective. The mean loss of the ranks that have one, and the highest peak of memory."""
    (bits,) = struct.unpack("q", struct.pack("d", loss or 0))
    own = [int(loss is not None), bits, runtime.peak_bytes()]
    words = runtime.native.exchange(own, "the figures of a step")
    losses = struct.unpack(f"{runtime.ranks}d", struct.pack(f"{runtime.ranks}q", *words[1::3]))
    count = sum(words[::3])
    return sum(losses) / count if count else None, max(words[2::3])
