"""Turns a session's options into the planner's, and lets it choose the stage and the shard size."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from shardline import _native
from shardline._job.gpu import Gpu
from shardline._job.mesh import Mesh
from shardline._job.rendezvous import Rendezvous
from shardline._options import Options, Tier
from shardline._runtime.engine_options import offload_options
from shardline._util.bridge import text_proto

# The parts of a rank's memory that the planner spends when it is given no budget.
_HOST_SHARE = 0.5
_GPU_SHARE = 0.85
# The part of the budget that is left to activations before any step has run.
_ACTIVATIONS_SHARE = 0.25
# The part of the memory outside the budget that replicas may put at risk.
_MARGIN_SHARE = 0.5


class StartPlanner:
    """Makes the choices that come before the engine. They are collective, and all ranks agree."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        options: Options,
        gpu: Gpu | None,
        ranks_on_host: int,
        model_bytes: int,
    ) -> None:
        """`model_bytes` is what the GPU has of the model."""
        self._rendezvous, self._options, self._on_gpu = rendezvous, options, gpu is not None
        host = _native.usable_memory() // ranks_on_host
        capacities = self._exchange(
            "limits", [gpu.usable_bytes() + model_bytes if gpu else host, host, ranks_on_host]
        )
        least = map(min, zip(*capacities, strict=True))
        self._device_bytes, self._host_bytes, self._ranks_on_host = least

    def _exchange(self, topic: str, own: list[int]) -> list[list[int]]:
        return self._rendezvous.exchange(topic, own, self._options.timeout_s)

    def _forecast(self, engine: dict[str, Any], mesh: Mesh, trace: dict[str, int] | None) -> Any:
        """With no trace, it also chooses the stage."""
        request = {
            "options": engine | {"ranks_on_host": self._ranks_on_host},
            "world_size": mesh.data_ranks,
            "machine": _native.assumed_machine(not self._on_gpu),
            "trace": trace or {},
            "without_timeline": True,
        }
        return _native.forecast(text_proto(request), trace is None)

    def planner_options(self) -> dict[str, Any]:
        """The engine's PlannerOptions."""
        options, on_gpu = self._options, self._on_gpu
        given, host = dict(options.memory_budget), int(_HOST_SHARE * self._host_bytes)
        limit = {"device": int(_GPU_SHARE * self._device_bytes), "host": host} | given
        if not on_gpu:
            limit = {"device": given.get("host", given.get("device", host))}
        disabled = options.disabled_passes
        # Timings must not decide whether the GPU or the host does an update.
        moves = not on_gpu or not options.reproducible
        return {
            "limit": limit,
            "prefetches": "prefetch" not in disabled,
            "keeps": "keep" not in disabled,
            "defers": "defer" not in disabled,
            "moves_state": moves and options.offload_state.on_demand,
            "moves_weights": moves and options.offload_weights.on_demand,
            "offload_activations": offload_options(options.activation_offload(on_gpu)),
        }

    def choose_stage(self, farthest: dict[str, Any], mesh: Mesh) -> Options:
        """The options with the stage and the tiers that the planner chooses.

        `farthest` is the EngineOptions for stage 3, with all the offload that the options allow.
        """
        options, choice = self._options, self._forecast(farthest, mesh, None)
        own = [choice["stage"], *(Tier[choice[f]].value for f in ("state_tier", "weight_tier"))]
        # Parts differ in size, and all take what the largest needs.
        chosen = self._exchange("stage", own) if mesh.parts > 1 else [own]
        stage, state, weights = map(max, zip(*chosen, strict=True))
        self._options = dataclasses.replace(
            options,
            stage=stage,
            offload_state=dataclasses.replace(options.offload_state, tier=Tier(state)),
            offload_weights=dataclasses.replace(options.offload_weights, tier=Tier(weights)),
        )
        return self._options

    def choose_shard_size(self, engine: dict[str, Any], mesh: Mesh, hosts: Sequence[int]) -> Mesh:
        """`mesh` with the smallest groups of whole hosts that suit all parts, if it is to choose.

        `engine` is the EngineOptions so far, and `hosts` has a number for each of the mesh's ranks.
        """
        options = self._options
        is_asked = (options.memory_budget or options.auto_stage) and not mesh.has_shard_size
        is_refused = options.reproducible or options.secondary_size > 1
        # Replicas would multiply the state on a host or a disk, and the work of updating it there.
        offloads = {options.offload_state.tier, options.offload_weights.tier} != {Tier.DEVICE}
        if not is_asked or is_refused or offloads or not (sizes := _whole_hosts(mesh, hosts)):
            return mesh
        if engine["moments"]:  # Any layer may be unfrozen later.
            engine = engine | {"params": [p | {"trainable": True} for p in engine["params"]]}
        elif any(param["trainable"] for param in engine["params"]):
            sizes = []  # They would also multiply an optimizer's own state, whose size is unknown.
        own = self._sizes_that_fit(sizes, engine, mesh)
        common = set(own).intersection(*self._exchange("shard size", own))
        return mesh.with_shard_size(min(common)) if common else mesh

    def _sizes_that_fit(self, sizes: list[int], engine: dict[str, Any], mesh: Mesh) -> list[int]:
        """The activations are not known yet, and the shard size cannot change later.

        So besides leaving them their usual part of the budget, a size must be safe if they take all
        that they could have had without replicas. What replicas add then lies outside the budget.
        """
        limit, given = engine["planner"]["limit"]["device"], engine.get("mesh", {})
        trace = {"activation_bytes": int(_ACTIVATIONS_SHARE * limit)}

        def least_bytes(size: int) -> int:
            """With no events in the trace, the plan keeps and defers nothing."""
            forecast = self._forecast(engine | {"mesh": given | {"shard_size": size}}, mesh, trace)
            return sum(use["bytes"] for use in forecast["memory"] if use["tier"] == "DEVICE")

        margin = _MARGIN_SHARE * (self._device_bytes - limit)
        most = min(limit, least_bytes(mesh.data_ranks) + margin)
        domains = [domain["pieces"] for domain in given.get("domains", ())]
        even = (size for size in sizes if all(_has_equal_runs(pieces, size) for pieces in domains))
        return [size for size in even if least_bytes(size) <= most]


def _whole_hosts(mesh: Mesh, hosts: Sequence[int]) -> list[int]:
    """The shard sizes, between 1 and all data ranks, that put no host in two groups of a part."""
    ranks = mesh.data_ranks
    homes = [(rank // ranks, host) for rank, host in enumerate(hosts)]

    def splits_no_host(size: int) -> bool:
        return len({(home, rank // size) for rank, home in enumerate(homes)}) == len(set(homes))

    return [size for size in range(2, ranks) if ranks % size == 0 and splits_no_host(size)]


def _has_equal_runs(pieces: list[int], size: int) -> bool:
    """Whether each run of `size` ranks has the same experts."""
    return len({tuple(sorted(pieces[at : at + size])) for at in range(0, len(pieces), size)}) == 1
