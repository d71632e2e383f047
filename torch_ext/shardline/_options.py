"""How a session trains. An adapter makes `Options` once, from whatever its users write."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, Literal

import torch

# The passes that change a compiled graph, and those of the planner.
GRAPH_PASSES = ("recompute", "reduce", "order", "gather")
PLANNER_PASSES = ("prefetch", "keep", "defer")
# The fields of Options that trade exactness for bytes, and what each does.
LOSSY = {
    "eight_bit_moments": "moments in 8 bits",
    "bf16_moments": "moments in bf16",
    "bf16_masters": "no master weights",
    "quantized_weights": "gathers in int8",
    "quantized_gradients": "reductions in int4",
}


class Tier(enum.Enum):
    """Where shards rest: Tier in the engine's options.proto."""

    DEVICE = enum.auto()
    HOST = enum.auto()
    DISK = enum.auto()


@dataclasses.dataclass(frozen=True)
class Leaves:
    """Modules that each become one unit, by their classes' names and by their own."""

    classes: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    name_suffixes: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Offload:
    tier: Tier = Tier.DEVICE
    directory: str = ""  # For the swap file. It may differ between ranks.
    on_demand: bool = False  # The planner brings back what there is room for.


@dataclasses.dataclass(frozen=True)
class LossScale:
    """LossScaleOptions in the engine's options.proto."""

    initial: float
    dynamic: bool
    minimum: float
    window: int
    hysteresis: int
    consecutive_hysteresis: bool


@dataclasses.dataclass(frozen=True)
class Torchft:
    """The job is one of several replicas, which meet at a lighthouse of torchft's."""

    lighthouse: str  # Its URL.
    replica: int
    replicas: int
    min_replicas: int  # With fewer alive, those wait.
    timeout_s: float  # For one transfer between replicas.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The same on all ranks, but for directories. Sizes count elements, and budgets bytes.

    A field without a comment is the field of that name in the engine's options.proto. The adapter
    checks each value as it reads it. Values that do not fit together raise ValueError here.
    """

    stage: int
    # The planner chooses the stage and the tiers, and those given here are the farthest it may go.
    auto_stage: bool
    persistence_threshold: int
    persistence_total: int
    prefetch_size: int | None
    leaves: Leaves
    reduce_bucket_size: int
    # As in MeshOptions. "host" is the data ranks of one host, and None leaves it to the mesh.
    shard_size: int | Literal["host"] | None = None
    secondary_size: int = 0
    torchft: Torchft | None = None

    # The backward passes whose gradients an update averages. With 1 it takes their sum.
    passes: int
    sums_ranks: bool = False  # Backward passes add up the ranks' gradients, and do not average.
    max_norm: float
    predivide_factor: float
    reproducible: bool
    # What an optimizer without a fused update must see. None goes by its class.
    optimizer_needs: Literal["elements", "tensors", "model"] | None

    param_dtype: torch.dtype | None  # None leaves each parameter's own.
    buffer_dtype: torch.dtype | None = None  # The same for floating-point buffers.
    bf16_masters: bool
    bf16_moments: bool
    eight_bit_moments: bool = False
    quantized_weights: bool = False  # Gathers for the passes are in int8.
    quantized_gradients: bool = False  # Reductions are in int4.
    communication_dtype: torch.dtype | None  # What gradients are rounded to for travel.
    autocast: bool
    autocast_dtype: torch.dtype | None  # None takes torch's default for the device.
    loss_scale: LossScale  # It applies where `scales_loss` says so.

    offload_state: Offload
    offload_weights: Offload
    offload_activations: bool
    memory_budget: Mapping[str, int]  # For "device" and "host", each if it has one.
    io: Mapping[str, int]  # Those fields of aio's IoOptions that depart from their defaults.

    transport: Literal["auto", "shm", "gloo", "nccl"]
    share_memory: bool | None  # None shares it wherever all ranks can.
    symmetric_memory: bool  # Gathers go through memory that NCCL has registered.
    timeout_s: float  # The longest wait for other ranks, or for a disk that makes no progress.

    graph_passes: bool  # Compiling applies GRAPH_PASSES.
    disabled_passes: tuple[str, ...]
    async_save: bool
    node_local_storage: bool = False  # Each host may have its own directory for checkpoints.
    keep_checkpoints: int | None = None  # None keeps all.
    snapshot_steps: int | Literal["auto"] | None = None  # From one to the next. None takes none.

    # What the user calls each field that a message may mention. See `name`.
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for field in ("offload_state", "offload_weights"):
            offload: Offload = getattr(self, field)
            if offload.tier is Tier.DISK and not offload.directory:
                name = self.name(f"{field}.directory")
                raise ValueError(f"{name} is missing, and offload to disk needs it")
        if self.share_memory and self.transport in ("gloo", "nccl"):
            raise ValueError(
                f"{self.name('share_memory')} is true, which needs the shm transport, but "
                f"{self.name('transport')} is {self.transport!r}"
            )
        if self.share_memory and (fields := self.quantized_traffic()):
            raise ValueError(
                f"{self.name(fields[0])} needs the copying path, since nothing travels on the "
                f"shared one, but {self.name('share_memory')} is true. Remove one of them"
            )
        if self.reproducible and self.quantized_gradients:
            raise ValueError(
                f"{self.name('reproducible')} cannot be combined with "
                f"{self.name('quantized_gradients')}, since the rounding would depend on the ranks"
            )

    def quantized_traffic(self) -> list[str]:
        """The fields that quantise something that travels at this stage."""
        stages = {"quantized_weights": 3, "quantized_gradients": 1}
        return [name for name, at in stages.items() if getattr(self, name) and self.stage >= at]

    def always_copies(self, data_ranks: int) -> bool:
        """Whether the job takes the copying path even where it could do without.

        Quantised traffic does, so that one host gives the numbers of many. A lone rank has no
        traffic to save, and quantises only if it has to give the bits of several.
        """
        quantizes = bool(self.quantized_traffic()) and (data_ranks > 1 or self.reproducible)
        return self.share_memory is False or self.transport == "gloo" or quantizes

    def name(self, field: str) -> str:
        """How every message refers to a setting, so that it tells the user what to change."""
        return f"config key {self.names[field]!r}" if field in self.names else f"`{field}`"

    def autocast_to(self, on_gpu: bool) -> torch.dtype | None:
        """None without autocast."""
        default = torch.float16 if on_gpu else torch.bfloat16
        return (self.autocast_dtype or default) if self.autocast else None

    def scales_loss(self, on_gpu: bool) -> bool:
        return torch.float16 in (self.param_dtype, self.autocast_to(on_gpu))

    def plans(self) -> bool:
        """Whether the planner spends memory on speed."""
        on_demand = self.offload_state.on_demand or self.offload_weights.on_demand
        return bool(self.memory_budget) or self.auto_stage or self.graph_passes or on_demand

    def activation_offload(self, on_gpu: bool) -> Offload:
        """Where activations may go: from a GPU to the host, and from the CPU to a disk."""
        directory = self.offload_state.directory or self.offload_weights.directory
        if not self.offload_activations or not (on_gpu or directory):
            return Offload()
        return Offload(Tier.HOST) if on_gpu else Offload(Tier.DISK, directory)

    def uses_background_lane(self) -> bool:
        in_memory = self.snapshot_steps is not None or self.torchft is not None
        return self.async_save or self.node_local_storage or in_memory

    def uses_disk(self) -> bool:
        offloads = (self.offload_state, self.offload_weights, self.activation_offload(False))
        return any(offload.tier is Tier.DISK for offload in offloads)

    def io_options(self) -> dict[str, Any]:
        """IoOptions in aio's options.proto."""
        return {**self.io, "timeout_s": self.timeout_s}
