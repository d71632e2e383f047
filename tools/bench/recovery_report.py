"""Turns the logs of the recovery benchmark into figures and a plot."""

import dataclasses
import itertools
import random
import statistics

from curves_report import label, round_ticks

_COLOURS = ("#0072b2", "#d55e00")
_LEFT, _WIDTH, _TOP, _BOTTOM = 60, 690, 40, 300

Curves = dict[str, list[tuple[float, float]]]  # Times and steps, by name.


@dataclasses.dataclass(frozen=True)
class Event:
    kind: str  # "start" once the state is restored, the end of a "step" or "save", or a "snapshot".
    time: float
    step: int
    loss: float = 0


@dataclasses.dataclass
class Run:
    launched: float
    events: list[Event] = dataclasses.field(default_factory=list)
    kills: list[float] = dataclasses.field(default_factory=list)

    def steps(self) -> list[Event]:
        return [event for event in self.events if event.kind == "step"]

    def cold_start_s(self) -> float:
        return self.steps()[0].time - self.launched

    def _before_kills(self) -> list[Event]:
        """From the end of the third step: the first three warm up, and take the memory."""
        end = min(self.kills, default=float("inf"))
        return [event for event in self.events if event.step >= 3 and event.time < end]

    def step_s(self) -> float:
        """The mean, with whatever happens between the steps."""
        first, *_, last = (event for event in self._before_kills() if event.kind == "step")
        return (last.time - first.time) / (last.step - first.step)

    def snapshot_share(self) -> tuple[int, float]:
        """The number of whole intervals between snapshots, and the share of them that those took.

        That is all by which the two steps after each are slower than the median step. Two runs
        differ by more than it.
        """
        ends = {event.step: event.time for event in self.steps()}
        *begun, last = (event.step for event in self.events if event.kind == "snapshot")
        usual = statistics.median(b - a for a, b in itertools.pairwise(ends.values()))
        excess = sum(ends[min(step + 2, last)] - ends[step] - 2 * usual for step in begun)
        return len(begun), excess / (ends[last] - ends[begun[0]])

    def save_s(self) -> float:
        pairs = itertools.pairwise(self._before_kills())
        return statistics.mean(b.time - a.time for a, b in pairs if b.kind == "save")

    def recoveries(self) -> list[tuple[int, float]]:
        """For each kill that training followed, the finished steps lost and the time to a step."""
        found = []
        for kill, next_kill in itertools.pairwise([*self.kills, float("inf")]):
            starts = [e for e in self.events if e.kind == "start" and kill < e.time < next_kill]
            later = [e for e in self.steps() if starts and starts[0].time < e.time < next_kill]
            if later:
                reached = [e for e in self.events if e.time < starts[0].time][-1].step
                found.append((max(reached - later[0].step + 1, 0), later[0].time - kill))
        return found

    def progress(self, seconds: float) -> list[tuple[float, int]]:
        """Times and steps, both counted from the end of the first step."""
        first = self.steps()[0]
        points = [(event.time - first.time, event.step - first.step) for event in self.events]
        return [(time, step) for time, step in points if 0 <= time <= seconds]

    def useful_steps(self, seconds: float) -> int:
        return self.progress(seconds)[-1][1]


def kill_times(period_s: float, seconds: float, seed: int = 0) -> list[float]:
    """One in the middle half of each period, so that no interval can be timed to the kills."""
    generator = random.Random(seed)
    return [(n + generator.uniform(0.25, 0.75)) * period_s for n in range(int(seconds / period_s))]


def best_interval(
    step_s: float, save_s: float, restart_s: float, period_s: float, seconds: float
) -> int:
    """The steps between saves that keep the most steps, over many other draws of the kills."""
    draws = [kill_times(period_s, seconds, seed) for seed in range(1, 201)]
    gaps = [b - a for kills in draws for a, b in itertools.pairwise([-restart_s, *kills])]

    def kept(every: int) -> float:
        return sum(every * (max(gap - restart_s, 0) // (every * step_s + save_s)) for gap in gaps)

    return max(range(1, int(period_s / step_s) + 2), key=kept)


def plot(runs: dict[str, Run], unbroken_step_s: float, seconds: float) -> str:
    """An SVG of steps against time. The runs had the same kills."""
    run = next(iter(runs.values()))
    return plot_progress(
        "Steps trained. At each dashed line, one of the two hosts is killed",
        {name: list(run.progress(seconds)) for name, run in runs.items()},
        [kill - run.steps()[0].time for kill in run.kills],
        seconds,
        {"Shardline, never killed (its rate)": [(0, 0), (seconds, seconds / unbroken_step_s)]},
    )


def plot_progress(
    title: str, runs: Curves, kills: list[float], seconds: float, straight: Curves
) -> str:
    """An SVG of two `runs`, and of at most one `straight` line to compare them with."""
    curves = straight | runs
    ticks = round_ticks([step for curve in curves.values() for _, step in curve])

    def x(time: float) -> float:
        return _LEFT + _WIDTH * time / seconds

    def y(step: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (step - ticks[0]) / (ticks[-1] - ticks[0])

    size = 'width="780" height="360"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="white"/>',
        label(_LEFT, 24, title),
        label(_LEFT + _WIDTH / 2, _BOTTOM + 40, "Seconds", "middle"),
    ]
    for tick in ticks:
        parts.append(f'<path d="M{_LEFT},{y(tick):.1f}h{_WIDTH}" stroke="#0002"/>')
        parts.append(label(_LEFT - 6, y(tick) + 4, f"{tick:g}", "end"))
    times = [time for time in round_ticks([0, seconds]) if time <= seconds]
    parts += [label(x(time), _BOTTOM + 18, f"{time:g}", "middle") for time in times]
    for kill in kills:
        line = f"M{x(kill):.1f},{_TOP}V{_BOTTOM}"
        parts.append(f'<path d="{line}" stroke="#0004" stroke-dasharray="4"/>')
    parts.append(f'<rect x="{_LEFT + 4}" y="{_TOP + 4}" width="340" height="66" fill="white"/>')
    colours = ("#6b7280",) * len(straight) + _COLOURS
    for row, ((name, curve), colour) in enumerate(zip(curves.items(), colours, strict=True)):
        # A killed run stands still until it goes back to its last save.
        held = [p for a, b in itertools.pairwise(curve) for p in (a, (b[0], a[1]))]
        drawn = [*held, curve[-1], (seconds, curve[-1][1])] if name in runs else curve
        points = " ".join(f"{x(time):.1f},{y(step):.1f}" for time, step in drawn)
        parts.append(
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        )
        top = _TOP + 22 + 20 * row
        parts.append(
            f'<rect x="{_LEFT + 10}" y="{top - 8}" width="18" height="7" fill="{colour}"/>'
        )
        parts.append(label(_LEFT + 34, top, name))
    return "\n".join([*parts, "</svg>", ""])
