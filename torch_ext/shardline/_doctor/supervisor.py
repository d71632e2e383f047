"""Runs the scenarios on a job of ranks, and starts a new job after each failure.

For each scenario:
1. Supervisor 0 decides whether it runs and how long it may take, and tells the others.
2. Each supervisor passes it on to its ranks, and waits for their answers.
3. One whose rank fails or exits raises the alarm. All then wait only a little longer, since their
   own ranks may be waiting for that one.
4. Supervisor 0 gathers the ranks' endings, and tells the others the row that it makes of them.
"""

import contextlib
import dataclasses
import importlib.util
import os
import re
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from shardline._doctor import machine
from shardline._doctor.catalog import KILLED_RANK, START, Scenario
from shardline._doctor.rank_process import RankProcess
from shardline._doctor.report import Report, Row, by_ranks, shorten
from shardline._doctor.team import Team, is_launched

# How long the other ranks get after one has failed, and after one has exited on purpose.
_AFTER_FAILURE_S = 2.0
_AFTER_EXIT_S = 30.0
# For a network file system to show a new directory on another host.
_VISIBLE_S = 5.0
# For a supervisor that has nothing else to wait for.
_ANSWER_S = 60.0
_LAUNCH_S = 300.0
_LAUNCH_REMEDY = (
    "the launcher's tasks did not meet, or lost each other. Read the other tasks' output, and "
    "check that all hosts reach MASTER_ADDR at MASTER_PORT"
)


@dataclasses.dataclass(frozen=True)
class _Ending:
    """How a scenario ended on one rank. One that is "stopped" was running when another failed."""

    rank: int
    kind: Literal["pass", "error", "exit", "late", "importing", "stopped"]
    text: str
    # Its place among the job's failures, of which the first is the likely cause.
    order: int = 0
    exit_code: int | None = None
    names_last_rank: bool = False
    seconds_after_alarm: float = 0.0


@dataclasses.dataclass(frozen=True)
class Options:
    scenarios: Sequence[Scenario]
    directory: Path
    # None stands for the defaults.
    ranks: int | None = None
    timeout_s: float | None = None


def check(
    options: Options, on_row: Callable[[Row], None], on_report: Callable[[Report], None]
) -> bool:
    """Returns whether all passed. Of a launcher's tasks, only the first makes the two calls,
    unless they do not reach each other."""
    if not options.directory.is_dir():
        raise ValueError(f"--directory: {str(options.directory)!r} is no directory")
    if is_launched() and options.ranks:
        raise ValueError("--ranks cannot be used under a launcher, whose tasks are the ranks")
    gpus = machine.count_gpus()
    report, team = Report(gpus > 0, machine.describe()), None
    try:
        with _ends_cleanly(), contextlib.ExitStack() as cleanup:
            if is_launched():
                team = Team.of_launcher(options.timeout_s or _LAUNCH_S)
            else:
                team = Team.alone(options.ranks or gpus or 2)
            supervisor = _Supervisor(options, team, gpus, cleanup)
            report.machine |= supervisor.describe_job()
            for row in supervisor.rows():
                report.rows.append(row)
                if team.index == 0:
                    on_row(row)
    except RuntimeError as error:  # No other task may be left to tell.
        details = shorten(str(error).partition("\nException raised from")[0])
        report.rows.append(row := Row("launch", "FAIL", _LAUNCH_REMEDY, details))
        on_row(row)
        on_report(report)
        return False
    except (KeyboardInterrupt, SystemExit):
        done = {row.name for row in report.rows}
        left = [one.name for one in (START, *options.scenarios) if one.name not in done]
        report.rows += [Row(name, "not run", "the command was stopped") for name in left]
        if team is None or team.index == 0:
            on_report(report)
        raise
    # A launcher ends all tasks when one fails, so none leaves before the report is out. The first
    # may serve the store, so it leaves last.
    team.gather(None, _ANSWER_S)
    if team.index == 0:
        on_report(report)
    team.broadcast(None, _ANSWER_S)
    team.gather(None, _ANSWER_S)
    return report.passed()


@contextlib.contextmanager
def _ends_cleanly() -> Iterator[None]:
    """Makes a launcher's SIGTERM, or a closed terminal, unwind the stack as Ctrl-C does."""

    def leave(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    before = {number: signal.signal(number, leave) for number in (signal.SIGTERM, signal.SIGHUP)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class _Supervisor:
    def __init__(
        self, options: Options, team: Team, gpus: int, cleanup: contextlib.ExitStack
    ) -> None:
        self._options, self._team, self._gpus = options, team, gpus
        timeout_s = options.timeout_s or min(105 + 15 * team.world_size, 600)
        self._deadline = time.monotonic() + timeout_s
        # So one that hangs leaves time for the others.
        self._scenario_s = timeout_s / 2
        self._ranks: dict[int, RankProcess] = {}
        self._started = 0
        self._hosts: list[str] = []
        self._obstacles: dict[str, str] = {}

        def directory(parent: Path | None, prefix: str) -> Path:
            made = tempfile.TemporaryDirectory("", prefix, parent, ignore_cleanup_errors=True)
            return Path(cleanup.enter_context(made))

        self._scratch = directory(None, "doctor")
        try:
            name = None if team.index else directory(options.directory, "shardline-doctor-").name
        except OSError as error:
            raise ValueError(f"--directory must be one that can be written: {error}") from None
        self._shared: Path = options.directory.absolute() / team.broadcast(name, _ANSWER_S)
        cleanup.callback(self._stop_ranks)

    def describe_job(self) -> dict[str, str]:
        """Collective. Supervisor 0 also learns what the job cannot run."""
        team = self._team
        own = (socket.gethostname(), machine.describe(), self._find_obstacles())
        if not (found := team.gather(own, _ANSWER_S)):
            return {}
        names, machines, obstacles = zip(*found, strict=True)
        self._hosts = [name for name in names for _ in team.ranks]
        for each in reversed(obstacles):
            self._obstacles |= each
        facts = {}
        for key, first in machines[0].items():
            values = [each[key] for each in machines]
            facts[key] = by_ranks(enumerate(values), "; ") if len(set(values)) > 1 else first
        job = f"{team.world_size} rank(s) on {len(set(names))} host(s)"
        if self._shares_gpus():
            job += f", sharing {self._gpus} GPU(s) through NCCL's sockets"
        return facts | {"Job": job}

    def _find_obstacles(self) -> dict[str, str]:
        """Why scenarios cannot run here, by their names."""
        deadline = time.monotonic() + _VISIBLE_S
        while not (shared := self._shared.exists()) and time.monotonic() < deadline:
            time.sleep(0.2)
        obstacles = {}
        for scenario in self._options.scenarios:
            if missing := [p for p in scenario.packages if not importlib.util.find_spec(p)]:
                reason = f"not installed: {', '.join(missing)}"
            elif scenario.needs_shared_directory and not shared:
                reason = "it needs a --directory that all hosts share"
            elif scenario == KILLED_RANK and self._team.world_size == 1:
                reason = "it needs two ranks; try --ranks 2"
            else:
                continue
            obstacles[scenario.name] = reason
        return obstacles

    def rows(self) -> Iterator[Row]:
        """Collective."""
        yield (start := self._run(START))
        for scenario in self._options.scenarios:
            if reason := self._team.broadcast(self._obstacles.get(scenario.name), _ANSWER_S):
                yield Row(scenario.name, "skip", reason)
                continue
            if start.outcome == "pass" and not self._ranks:
                start = self._run(START)
                if start.outcome == "FAIL":
                    yield dataclasses.replace(start, name="restart")
            if start.outcome == "pass":
                yield self._run(scenario)
            else:
                reason = "the ranks did not start" if start.outcome == "FAIL" else start.result
                yield Row(scenario.name, "not run", reason)

    def _run(self, scenario: Scenario) -> Row:
        team, began = self._team, time.monotonic()
        limit_s = team.broadcast(min(self._scenario_s, self._deadline - began), _ANSWER_S)
        if limit_s <= 0:
            return Row(scenario.name, "not run", "no time was left")
        if scenario == START:
            self._start_ranks()
        own = [dataclasses.asdict(ending) for ending in self._await(scenario, limit_s)]
        fields: Any = None
        if found := team.gather(own, limit_s + _ANSWER_S):
            endings = [_Ending(**ending) for each in found for ending in each]
            row = self._judge(scenario, endings, limit_s)
            fields = dataclasses.asdict(row) | {"seconds": round(time.monotonic() - began, 1)}
        row = Row(**team.broadcast(fields, limit_s + 2 * _ANSWER_S))
        if row.outcome != "pass" or scenario.ends_job:
            self._stop_ranks()
        return row

    def _shares_gpus(self) -> bool:
        return 0 < self._gpus < len(self._team.ranks)

    def _start_ranks(self) -> None:
        team = self._team
        for rank in team.ranks:
            variables = {"OMP_NUM_THREADS": "1", **os.environ, **team.variables, "RANK": str(rank)}
            # On a GPU, transformers would fetch kernels from its hub.
            variables |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
            if team.size == 1:
                variables["LOCAL_RANK"] = str(rank % self._gpus if self._gpus else rank)
                variables["LOCAL_WORLD_SIZE"] = str(team.world_size)
            if not self._gpus:
                variables["TRITON_INTERPRET"] = "1"
            if self._shares_gpus():  # NCCL allows that only to ranks that seem to be on two hosts.
                variables |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo"}
                variables["NCCL_IB_DISABLE"] = "1"
            self._started += 1
            directory = self._scratch / str(self._started)
            # The engine's own deadline comes first, because its error says more.
            timeout_s = 0.8 * self._scenario_s
            self._ranks[rank] = RankProcess(variables, directory, self._shared, timeout_s)

    def _stop_ranks(self) -> None:
        while self._ranks:
            self._ranks.popitem()[1].kill()

    def _await(self, scenario: Scenario, limit_s: float) -> Iterator[_Ending]:
        waiting = dict(self._ranks)
        for process in waiting.values():
            process.begin(scenario.name)
        patience_s = _AFTER_EXIT_S if scenario.ends_job else _AFTER_FAILURE_S
        deadline, alarm = time.monotonic() + limit_s, None
        while waiting and (now := time.monotonic()) < deadline:
            if alarm is None and self._team.has_alarm():
                alarm, deadline = now, now + patience_s
            for rank, process in list(waiting.items()):
                if ending := self._ending(rank, process):
                    yield dataclasses.replace(ending, seconds_after_alarm=now - (alarm or now))
                    del waiting[rank]
            time.sleep(self._team.poll_s)
        for rank, process in waiting.items():
            if alarm is None or scenario.ends_job:
                process.print_stack()
                if process.was_importing():
                    yield _Ending(rank, "importing", "was still importing packages")
                else:
                    yield _Ending(rank, "late", f"was still running\n{process.last_words()}")
            else:
                yield _Ending(rank, "stopped", "")

    def _ending(self, rank: int, process: RankProcess) -> _Ending | None:
        if answer := process.answer():
            passed, text = answer
            if passed:
                return _Ending(rank, "pass", text)
            warnings = [line for line in process.output() if "NCCL WARN" in line]
            text = "\n".join(["failed", *warnings[:2], text])
            return _Ending(rank, "error", text, self._team.raise_alarm())
        if (code := process.exit_code()) is None:
            return None
        how = f"exited with code {code}" if code >= 0 else f"died: {signal.strsignal(-code)}"
        text = f"{how}\n{process.last_words()}"
        # NCCL's own lines name every rank, whatever has happened.
        ours = [line for line in process.output() if not re.search("NCCL (WARN|INFO)", line)]
        named = any(re.search(rf"\brank {self._team.world_size - 1}\b", line) for line in ours)
        return _Ending(rank, "exit", text, self._team.raise_alarm(), code, named)

    def _judge(self, scenario: Scenario, endings: list[_Ending], limit_s: float) -> Row:
        if scenario.ends_job:
            bad = [ending for ending in endings if not self._exited_rightly(scenario, ending)]
            seconds = max(ending.seconds_after_alarm for ending in endings)
            result = f"all gone {seconds:.1f} s after the first"
        else:
            bad = [ending for ending in endings if ending.kind not in ("pass", "stopped")]
            result = min(endings, key=lambda ending: ending.rank).text
        if not bad:
            return Row(scenario.name, "pass", f"{scenario.title}: {result}")
        bad.sort(key=lambda ending: ending.order)
        details = by_ranks(((ending.rank, shorten(ending.text)) for ending in bad), "\n")
        if len(set(self._hosts)) > 1:
            details += f"\nRank {bad[0].rank} is on {self._hosts[bad[0].rank]}."
        if any(ending.kind in ("error", "exit") for ending in bad):
            return Row(scenario.name, "FAIL", scenario.title, details)
        if any(ending.kind == "exit" for ending in endings):
            result = (
                f"{scenario.title}: some still ran {_AFTER_EXIT_S:g} s after the first had gone"
            )
            return Row(scenario.name, "FAIL", result, details)
        # A slow disk is no fault of the training.
        if limit_s < self._scenario_s or any(ending.kind == "importing" for ending in endings):
            return Row(scenario.name, "not run", "the time ran out", details)
        return Row(scenario.name, "FAIL", f"{scenario.title}: no end in {limit_s:.0f} s", details)

    def _exited_rightly(self, scenario: Scenario, ending: _Ending) -> bool:
        if scenario != KILLED_RANK:
            return ending.exit_code == 0
        if ending.rank == self._team.world_size - 1:
            return ending.exit_code == -signal.SIGKILL
        return (ending.exit_code or 0) > 0 and ending.names_last_rank
