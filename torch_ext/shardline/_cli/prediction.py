"""Predicts a job's memory, time and traffic on a mesh, and finds the mesh that suits it best."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from shardline import _native
from shardline._cli.hardware import Hardware, Spread
from shardline._cli.mesh_shape import SHARD_GROUP, MeshShape, candidates
from shardline._cli.model_split import Part, split
from shardline._cli.model_trace import Traced
from shardline._cli.optimizer_state import OPTIMIZERS, with_own_state
from shardline._config.config import Config
from shardline._options import PLANNER_PASSES, Tier
from shardline._runtime.engine_options import engine_options
from shardline._util.bridge import text_proto

# A mesh that asks more of the model's code must be faster by this much, for each such dimension.
_WORTHWHILE = 1.02
# A network's rate is the least certain figure. So this part of its busy time counts against a mesh,
# even where the computation hides it.
_NETWORK_RISK = 0.1
_INT4_BYTES = 36 / 64  # Of an element, with its share of the block's scale.


@dataclasses.dataclass(frozen=True)
class Job:
    traced: Traced
    hardware: Hardware
    limits: dict[str, int]
    stage: int | None  # None chooses it.
    farthest: Tier  # Of offload, which only a chosen stage has.
    disabled_passes: Sequence[str]
    dtype: str
    optimizer: str  # In OPTIMIZERS.
    lossy: frozenset[str]  # The fields of Options that are on, out of LOSSY.


@dataclasses.dataclass(frozen=True)
class Prediction:
    """For one step. Traffic is the mean of a rank, by the mesh's dimension."""

    mesh: MeshShape
    passes: int
    forecast: dict[str, Any]  # The Forecast message of the pipeline's stage that is fullest.
    names: list[str]  # Of that stage's parameters.
    step_seconds: float
    compute_seconds: float
    waiting_seconds: float  # For torch's collectives.
    bubble_seconds: float
    model_traffic: dict[str, int]
    bytes_between_hosts: int  # Of all ranks together.
    network_seconds: float  # For which those keep a host's network busy.
    link_seconds: float  # For which gathers and reductions keep a rank's links busy.

    @property
    def fits(self) -> bool:
        return bool(self.forecast["fits"])

    @property
    def offloads(self) -> bool:
        return {self.forecast["state_tier"], self.forecast["weight_tier"]} != {Tier.DEVICE.name}

    @property
    def device_bytes(self) -> int:
        return _device_bytes(self.forecast)

    def cost(self) -> tuple[bool, float]:
        """The lower, the better. Of those that do not fit, the smallest is the best."""
        if not self.fits:
            return True, sum(use["bytes"] for use in self.forecast["memory"])
        seconds = self.step_seconds + _NETWORK_RISK * self.network_seconds
        return False, seconds * _WORTHWHILE**self.mesh.model_dimensions


def _device_bytes(forecast: dict[str, Any]) -> int:
    return sum(use["bytes"] for use in forecast["memory"] if use["tier"] == Tier.DEVICE.name)


def _groups(job: Job, mesh: MeshShape) -> list[dict[str, tuple[Spread, bool]]]:
    """For each of Machine.Links in each domain: its ranks, and whether they send directly."""
    per_host = job.hardware.ranks_per_host
    # CPUs send each row straight to its owner, unless it is summed within the host and coded.
    direct = job.hardware.on_host and "quantized_gradients" not in job.lossy
    domains = [SHARD_GROUP] + [("dp_shard", "cp")] * (mesh.size("ep") > 1)
    return [
        {
            "gather": (shards, False),
            "reduce": (shards, direct),
            "replicas": (mesh.spread(["dp_replicate"], per_host), False),
            "secondary": (mesh.spread(SHARD_GROUP, per_host, mesh.secondary_size), False),
        }
        for shards in (mesh.spread(names, per_host) for names in domains)
    ]


def _sums_in_hosts(job: Job, shards: Spread) -> bool:
    """Whether only the sums of a host's rows leave it, in int4."""
    return "quantized_gradients" in job.lossy and 1 < shards.hosts < shards.ranks


def _link(job: Job, use: str, spread: Spread, direct: bool) -> dict[str, float]:
    """Where exact rows first cross between a host's GPUs, their time goes into the rate."""
    link = job.hardware.link(spread, direct)
    if use != "reduce" or job.hardware.on_host or not _sums_in_hosts(job, spread):
        return link
    exact = job.traced.element_bytes * (spread.ranks - spread.hosts)
    coded = _INT4_BYTES * (spread.hosts - 1) * spread.ranks / spread.hosts
    return link | {"rate": 1 / (1 / link["rate"] + exact / coded / job.hardware.link_rate)}


def _options(job: Job, mesh: MeshShape, passes: int, stage: int | None) -> dict[str, Any]:
    """EngineOptions, with the config's defaults."""
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": passes,
        "zero_optimization": {"stage": stage or 3},
    }
    hardware, farthest = job.hardware, Tier.DEVICE if stage else job.farthest
    flags = zip(("prefetches", "keeps", "defers"), PLANNER_PASSES, strict=True)
    planner = {flag: name not in job.disabled_passes for flag, name in flags}
    shards = mesh.spread(SHARD_GROUP, hardware.ranks_per_host)
    named: dict[str, Any] = dict.fromkeys(job.lossy, True)
    options = dataclasses.replace(Config(config, mesh.data_ranks).options, **named)
    copies = shards.hosts > 1 or options.always_copies(mesh.data_ranks)
    return engine_options(options, not hardware.on_host) | {
        "moments": OPTIMIZERS[job.optimizer][1],
        "share_memory": hardware.on_host and not copies,
        "ranks_on_host": -(-shards.ranks // shards.hosts),
        "offload_state": {"tier": farthest},
        "offload_weights": {"tier": farthest},
        "planner": planner | {"limit": job.limits, "moves_state": True, "moves_weights": True},
        "mesh": {
            "shard_size": mesh.shard_size,
            "secondary_size": mesh.secondary_size,
            "domains": [{"pieces": mesh.expert_pieces()}] if mesh.size("ep") > 1 else [],
        },
    }


def predict(job: Job, mesh: MeshShape, passes: int, with_timeline: bool = True) -> Prediction:
    """The mesh must fit the model. A pipeline takes stage 1 or 2, and does not offload."""
    parts = split(job.traced, mesh, job.hardware, passes)
    stages = [1, 2] if len(parts) > 1 and job.stage is None else [job.stage]
    found = (_predict_at(job, mesh, passes, parts, stage, with_timeline) for stage in stages)
    return min(found, key=Prediction.cost)


def _predict_at(
    job: Job,
    mesh: MeshShape,
    passes: int,
    parts: list[Part],
    stage: int | None,
    with_timeline: bool,
) -> Prediction:
    hardware, options = job.hardware, _options(job, mesh, passes, stage)
    groups = _groups(job, mesh)
    links = [{use: _link(job, use, *group) for use, group in uses.items()} for uses in groups]
    shapes = {weight.spec["name"]: weight.shape for weight in job.traced.weights}
    common = {
        "world_size": mesh.data_ranks,
        "machine": hardware.machine(mesh.ranks) | {"domains": links},
        "without_timeline": not with_timeline,
    }
    forecasts, between = [], 0.0
    traffic: dict[str, float] = collections.defaultdict(float)
    for part in parts:
        params = with_own_state(
            job.optimizer, part.params, shapes, mesh.data_ranks, mesh.shard_size
        )
        request = common | {"options": options | {"params": params}, "trace": part.trace}
        forecasts.append(_native.forecast(text_proto(request), stage is None))
        between += passes * part.bytes_between_hosts
        for uses, counts in zip(groups, forecasts[-1]["domains"], strict=True):
            for use, (spread, direct) in uses.items():
                all_leave = use == "reduce" and _sums_in_hosts(job, spread)
                between += counts[use] * (1 if all_leave else hardware.crossing(spread, direct))
        for name, count in part.bytes.items():
            traffic[name] += passes * count / len(parts)

    priced = list(zip(forecasts, parts, strict=True))
    fullest, held = max(priced, key=lambda pair: (not pair[0]["fits"], _device_bytes(pair[0])))
    slowest, run = max(priced, key=lambda pair: pair[0]["step_seconds"])
    # The slowest stage waits for one micro-batch to pass through each of the others.
    bubble = sum(f["compute_seconds"] for f in forecasts if f is not slowest) / passes
    busy = 0.0
    for uses, rates, counts in zip(groups, links, slowest["domains"], strict=True):
        for use, (spread, _) in uses.items():
            rate = rates[use]["rate"]
            if use == "reduce" and _sums_in_hosts(job, spread):
                rate = min(rate, hardware.network_rate * spread.hosts / spread.ranks)
            busy += counts[use] / rate
    return Prediction(
        mesh,
        passes,
        fullest,
        [param["name"] for param in held.params],
        step_seconds=slowest["step_seconds"] + bubble,
        compute_seconds=slowest["compute_seconds"] - passes * run.seconds,
        waiting_seconds=passes * run.seconds,
        bubble_seconds=bubble,
        model_traffic={name: round(count) for name, count in traffic.items()},
        bytes_between_hosts=round(between * mesh.ranks / len(parts)),
        network_seconds=between / len(parts) * hardware.ranks_per_host / hardware.network_rate,
        link_seconds=0 if options["share_memory"] else busy,
    )


def misfit(job: Job, mesh: MeshShape, passes: int) -> str | None:
    """Why the job cannot run on the mesh, if it cannot."""
    stages = mesh.size("pp")
    if reason := mesh.misfit(job.traced.structure, job.traced.sequence_length):
        return reason
    if stages > 1 and job.stage == 3:
        return "a pipeline needs stage 1 or 2, since stage 3 would gather for every micro-batch"
    if not OPTIMIZERS[job.optimizer][1] and mesh.size("tp", "ep") > 1:
        return f"{OPTIMIZERS[job.optimizer][0]} needs whole tensors, which tp and ep divide"
    if passes < stages:
        return f"1F1B on {stages} stages needs at least {stages} accumulation steps, not {passes}"
    if mesh.secondary_size > 1 and (stages > 1 or job.stage in (1, 2)):
        return "secondary shards need stage 3"
    return None


def rank_meshes(job: Job, ranks: int, micro_batches: int) -> list[Prediction]:
    """The best first, without timelines. Each takes `micro_batches` in a step, on all its ranks.

    Ranks share a sample only as far as they must to fit on the device.
    """
    found: list[Prediction] = []
    per_host = max(int(job.hardware.ranks_per_host), 1)
    for batch in candidates(ranks, per_host, job.traced.structure):
        for mesh in batch:
            passes, rest = divmod(micro_batches, mesh.samples)
            if rest == 0 and misfit(job, mesh, passes) is None:
                found.append(predict(job, mesh, passes, with_timeline=False))
        if any(prediction.fits and not prediction.offloads for prediction in found):
            break
    # Below stage 3, secondary shards change nothing.
    found = [p for p in found if p.mesh.secondary_size == 1 or p.forecast["stage"] == 3]
    return sorted(found, key=Prediction.cost)
