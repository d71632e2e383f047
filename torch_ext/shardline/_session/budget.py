"""Watches what `memory_budget` covers beyond the engine's own memory: the activations."""

from shardline._runtime import savings
from shardline._runtime.runtime import Runtime
from shardline._util import report as _report
from shardline._util.freed_memory import Trimmer
from shardline._util.logging import logger

_TRIM_BYTES = 32 << 20


class ActivationBudget:
    """Gradients spread over the gaps that activations leave, which can double what those take.

    So on the CPU the gaps go back to the system, unless the plan has left room for that.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        given = runtime.options.memory_budget
        self._budget: int | None = given.get("host", given.get("device"))
        self._trimmer = Trimmer(_TRIM_BYTES)
        self.restart()

    def restart(self) -> None:
        self._on_heap = self._budget is not None and self._runtime.device.type == "cpu"
        self._tight = self._on_heap
        self._profiled = True
        self._warned = False
        self._judges_link = self._runtime.options.plans() and self._runtime.mesh.rank == 0

    def before_backward(self) -> None:
        self.after_gradient(_TRIM_BYTES)

    def after_gradient(self, size: int) -> None:
        if self._tight:
            self._trimmer.note(size)

    def after_step(self) -> None:
        if self._judges_link and not self._runtime.native.profiling():
            self._judges_link = False
            _say_if_link_limits(self._runtime)
        if self._budget is None or self._warned:
            return
        native = self._runtime.native
        overspends = native.exceeds_limits()
        if not (overspends or self._profiled):
            return
        self._profiled = native.profiling()
        if not (forecast := native.report()["forecast"]):
            return
        memory = _report.by_tier(forecast["memory"])
        worst = sum(memory["device"].values()) + memory["device"].get("activations", 0)
        self._tight = self._on_heap and worst > self._budget
        self._warned = overspends
        if overspends and self._runtime.mesh.rank == 0:
            _warn(memory, self._runtime)


def _say_if_link_limits(runtime: Runtime) -> None:
    """Once the planner has measured the link, and has spent all the memory that it may."""
    report = runtime.native.report()
    if runtime.shares_memory or not (forecast := report["forecast"]):
        return
    busy = (forecast["gathered_bytes"] + forecast["reduced_bytes"]) / report["machine"]["link_rate"]
    is_limit = busy > forecast["compute_seconds"]
    if is_limit and (offers := savings.describe(runtime.lossy_savings, ("traffic",))):
        logger.info(
            "the link is the limit: it is busy for %.3g s of a step that computes for %.3g s%s",
            busy,
            forecast["compute_seconds"],
            offers,
        )


def _warn(memory: dict[str, dict[str, int]], runtime: Runtime) -> None:
    needs = [
        f"{_report.size(sum(uses.values()))} on the {tier}, of which "
        f"{_report.size(uses.get('activations', 0))} are activations"
        for tier, uses in memory.items()
        if uses and tier != "disk"
    ]
    logger.warning(
        "the memory budget cannot be met: training needs %s. "
        "Use %sa smaller micro-batch, activation checkpointing or offload%s",
        ", and ".join(needs),
        "a larger shard_size, " * (runtime.mesh.replicas > 1),
        savings.describe(runtime.lossy_savings, ("device", "host")),
    )
