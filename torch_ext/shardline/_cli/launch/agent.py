"""Runs torchrun's agent in this process, which keeps the ranks' snapshots meanwhile."""

import contextlib
import os
import signal
import sys
import tempfile
import uuid
from collections.abc import Sequence
from typing import Any

from torch.distributed import run as torchrun
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.agent.server.api import RunResult, Worker, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

from shardline._cli.launch.guard import Guard
from shardline._cli.launch.rounds import End, Job, Rounds
from shardline._cli.launch.settings import DEFAULT_NAME, Settings, split_endpoint
from shardline._job import elastic
from shardline._job.launcher import LOOPBACK

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (
    *("local_addr", "numa_options", "monitor_interval", "event_log_handler"),
    *("virtual_local_rank", "duplicate_stdout_filters", "duplicate_stderr_filters"),
)


def run(flags: Sequence[str]) -> int:
    """Does what torchrun does with `flags`, and returns the exit status."""
    args = torchrun.parse_args(flags)
    if args.standalone:
        args.rdzv_backend, args.rdzv_endpoint = "c10d", "localhost:0"
        args.rdzv_id = uuid.uuid4().hex
        args.local_addr = args.local_addr or LOOPBACK  # The host's own name may not resolve.
        if args.max_restarts:  # Or new ranks would read their predecessors' addresses.
            os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    try:
        for number in _SIGNALS:  # torch does this only once it has started ranks.
            signal.signal(number, _interrupt)
        # torchrun would leave a directory for the ranks' errors.
        directory = tempfile.mkdtemp(prefix="shardline-run-")
        args.log_dir = args.log_dir or directory
        with contextlib.closing(Guard(directory)) as guard:
            signal.signal(signal.SIGUSR1, lambda number, _: guard.signal_ranks(number))
            return _run_agent(args, guard)
    except SignalException as error:
        return 128 + error.sigval


def _run_agent(args: Any, guard: Guard) -> int:
    config, program, arguments = torchrun.config_from_args(args)
    handler = _handler(args, config)
    try:
        spec = WorkerSpec(
            role=config.role,
            local_world_size=config.nproc_per_node,
            rdzv_handler=handler,
            entrypoint=program,
            args=tuple(arguments),
            max_restarts=config.max_restarts,
            **{name: getattr(config, name) for name in _PASSED_ON},
        )
        kind = _ElasticAgent if isinstance(handler, Rounds) else _Agent
        result = kind(spec, config, guard).run()
        if result is None or not result.is_failed():  # A spare has no result.
            return 0
        handler.set_closed()
        print(ChildFailedError(args.training_script, result.failures), file=sys.stderr)
        return 1
    finally:
        handler.shutdown()


def _interrupt(number: int, _: Any) -> None:
    raise SignalException(f"got signal {number}", signal.Signals(number))


def _handler(args: Any, config: Any) -> rendezvous.RendezvousHandler:
    """torch's own serves a job on one host, and one that never restarts."""
    is_static = config.rdzv_backend == "static"
    if args.standalone or (is_static and not config.max_restarts):
        nodes = config.min_nodes, config.max_nodes
        return get_rendezvous_handler(
            rendezvous.RendezvousParameters(
                config.rdzv_backend,
                config.rdzv_endpoint,
                config.run_id,
                *nodes,
                config.local_addr,
                **config.rdzv_configs,
            )
        )
    host, port = (
        (args.master_addr.strip("[]"), args.master_port)
        if is_static
        else split_endpoint(config.rdzv_endpoint)
    )
    given = {key: v for key, v in config.rdzv_configs.items() if key not in ("rank", "timeout")}
    node_rank = args.node_rank if is_static else None
    words = [os.path.basename(args.training_script), *args.training_script_args]
    return Rounds(
        Job(
            host,
            port,
            name=config.run_id,
            counts=elastic.host_counts() or [config.max_nodes],
            ranks=config.nproc_per_node,
            node_rank=node_rank,
            local_address=config.local_addr or (host if node_rank == 0 else None),
            settings=Settings.read(given),
            command="" if is_static or config.run_id != DEFAULT_NAME else " ".join(words),
        )
    )


class _Agent(LocalElasticAgent):
    """Leaves no process behind."""

    def __init__(self, spec: WorkerSpec, config: Any, guard: Guard) -> None:
        newer = ("shutdown_timeout", "exit_barrier_timeout")  # Variables set them in a newer torch.
        times = {name: getattr(config, name) for name in newer if hasattr(config, name)}
        prefix = config.log_line_prefix_template
        super().__init__(spec, config.logs_specs, log_line_prefix_template=prefix, **times)
        self._guard = guard

    def _start_workers(self, worker_group: Any) -> Any:
        self._guard.expect_ranks()
        ranks = super()._start_workers(worker_group)
        self._guard.watch(ranks.values())
        return ranks

    def _stop_workers(self, worker_group: Any) -> None:
        super()._stop_workers(worker_group)
        self._guard.kill_ranks()

    def _monitor_workers(self, worker_group: Any) -> Any:
        result = super()._monitor_workers(worker_group)
        if result.state == WorkerState.SUCCEEDED:  # What they have left running is meant to.
            self._guard.watch([])
        return result


class _ElasticAgent(_Agent):
    """Never waits for one particular host, which may be dead."""

    def __init__(self, spec: WorkerSpec, config: Any, guard: Guard) -> None:
        super().__init__(spec, config, guard)
        assert isinstance(spec.rdzv_handler, Rounds)
        self._rounds = spec.rdzv_handler
        self._success: RunResult | None = None

    def _assign_worker_ranks(
        self, store: Any, group_rank: int, group_world_size: int, spec: WorkerSpec
    ) -> Any:
        sizes = [host.ranks for host in self._rounds.members]
        first, size = sum(sizes[:group_rank]), sum(sizes)
        return [Worker(n, first + n, first + n, size, size) for n in range(spec.local_world_size)]

    def _monitor_workers(self, worker_group: Any) -> Any:
        result = self._success or super()._monitor_workers(worker_group)
        if result.state == WorkerState.SUCCEEDED:
            self._success = result
            if not self._rounds.have_all_finished():
                return RunResult(WorkerState.HEALTHY)
        return result

    def _exit_barrier(self) -> None:
        """`_monitor_workers` has waited for the other hosts."""

    def _restart_workers(self, worker_group: Any) -> None:
        if self._rounds.end is End.LOST_HOST:  # They could not act on SIGTERM by saving.
            self._guard.kill_ranks()
        self._stop_workers(worker_group)
        was_counted = worker_group.state != WorkerState.HEALTHY
        worker_group.state, self._success = WorkerState.STOPPED, None
        before = {host.name for host in self._rounds.members}
        self._initialize_workers(worker_group)
        if was_counted and before != {host.name for host in self._rounds.members}:
            self._remaining_restarts += 1  # The script was not at fault.
