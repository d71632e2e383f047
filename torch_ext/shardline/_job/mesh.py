"""The ranks of one engine, and what each of them holds."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from shardline import _native


@dataclasses.dataclass(frozen=True)
class Mesh:
    """A part of the model is what one pipeline stage and one tensor rank hold.

    The data ranks of a part have the same parameters and see different data. The engine numbers
    its ranks part by part, and a stage's parts follow each other. Runs of `shard_size` data ranks
    are shard groups, and the ranks with the same shard are replicas.
    """

    job_ranks: tuple[int, ...]  # In the engine's order.
    rank: int  # This one, in that order.
    stages: int
    tensor_size: int
    shard_size: int
    # For each data rank, the sample that it works on. Context-parallel ranks have the same.
    sample_indices: tuple[int, ...]
    # Each of a sample's ranks has a term of its gradient, so these add up and are not averaged.
    sums_context: bool = False
    # Whether `shard_size` was asked for. Otherwise it is all data ranks, and the planner's choice.
    has_shard_size: bool = False

    @classmethod
    def flat(cls, job_ranks: Sequence[int], rank: int) -> "Mesh":
        """One part, which is sharded over all ranks."""
        return cls(tuple(job_ranks), rank, 1, 1, len(job_ranks), tuple(range(len(job_ranks))))

    @property
    def size(self) -> int:
        return len(self.job_ranks)

    @property
    def parts(self) -> int:
        return self.stages * self.tensor_size

    @property
    def data_ranks(self) -> int:
        return self.size // self.parts

    @property
    def replicas(self) -> int:
        return self.data_ranks // self.shard_size

    @property
    def samples(self) -> int:
        """How many different micro-batches the ranks work on at a time."""
        return max(self.sample_indices) + 1

    @property
    def context_size(self) -> int:
        """How many data ranks share a sample."""
        return self.data_ranks // self.samples

    @property
    def summed_ranks(self) -> int:
        return self.context_size if self.sums_context else 1

    @property
    def divisor(self) -> int:
        """What the sum of the data ranks' gradients is divided by."""
        return self.data_ranks // self.summed_ranks

    @property
    def part(self) -> int:
        return self.rank // self.data_ranks

    @property
    def stage(self) -> int:
        return self.part // self.tensor_size

    @property
    def tensor_rank(self) -> int:
        return self.part % self.tensor_size

    @property
    def data_rank(self) -> int:
        return self.rank % self.data_ranks

    @property
    def sample_index(self) -> int:
        return self.sample_indices[self.data_rank]

    @property
    def job_rank(self) -> int:
        return self.job_ranks[self.rank]

    @property
    def data_job_ranks(self) -> tuple[int, ...]:
        """The job's numbers for the data ranks of this rank's part."""
        return self._along(self.data_rank, self.data_ranks, 1)

    @property
    def tensor_job_ranks(self) -> tuple[int, ...]:
        """The same for the ranks of this stage and data rank, by their tensor rank."""
        return self._along(self.tensor_rank, self.tensor_size, self.data_ranks)

    @property
    def stage_job_ranks(self) -> tuple[int, ...]:
        """The same for the ranks of this tensor rank and data rank, by their stage."""
        return self._along(self.stage, self.stages, self.tensor_size * self.data_ranks)

    @property
    def context_job_ranks(self) -> tuple[int, ...]:
        """The same for the data ranks that have this rank's sample."""
        return self._by_sample()[self.sample_index]

    @property
    def sample_job_ranks(self) -> tuple[int, ...]:
        """The same for the data rank of each sample that has this rank's piece of it."""
        piece = self.context_job_ranks.index(self.job_rank)
        return tuple(ranks[piece] for ranks in self._by_sample())

    def _by_sample(self) -> list[tuple[int, ...]]:
        ranks: list[list[int]] = [[] for _ in range(self.samples)]
        for sample, rank in zip(self.sample_indices, self.data_job_ranks, strict=True):
            ranks[sample].append(rank)
        return [tuple(sorted(own)) for own in ranks]

    def _along(self, own: int, count: int, stride: int) -> tuple[int, ...]:
        return self.job_ranks[self.rank - own * stride :: stride][:count]

    def data_rank_of(self, job_rank: int) -> int | None:
        """In whichever part it is. None for a rank outside the mesh."""
        known = job_rank in self.job_ranks
        return self.job_ranks.index(job_rank) % self.data_ranks if known else None

    def name(self, data_ranks: Iterable[int]) -> str:
        """Data ranks of this rank's part as the job numbers them, as in "rank 1, 3"."""
        own = self.data_job_ranks
        return _native.name_ranks([own[rank] for rank in data_ranks])

    def with_shard_size(self, shard_size: int) -> "Mesh":
        return dataclasses.replace(self, shard_size=shard_size, has_shard_size=True)

    def describe(self) -> str:
        """As in "2 pipeline stages x 2 replicas x 4 shards"."""
        sizes = {
            "pipeline stages": self.stages,
            "tensor ranks": self.tensor_size,
            "replicas": self.replicas,
        }
        factors = [f"{size} {name}" for name, size in sizes.items() if size > 1]
        text = " x ".join([*factors, f"{self.shard_size} shard{'s' * (self.shard_size > 1)}"])
        if self.context_size > 1:
            how = "added up" if self.sums_context else "averaged"
            text += f", with {self.context_size} ranks to a sample, whose gradients are {how}"
        return text

    def facts(self) -> dict[str, str]:
        """What must be the same on all ranks."""
        return {
            "the mesh": self.describe(),
            "the order of the mesh's ranks": str(list(self.job_ranks)),
            "the sample of each data rank": str(list(self.sample_indices)),
            "whether the mesh says its shard size": str(self.has_shard_size),
        }

    def options(self) -> dict[str, Any]:
        """Those fields of the engine's MeshOptions that depart from their defaults."""
        fields = {
            "data_ranks": (self.data_ranks, self.size),
            "shard_size": (self.shard_size, self.data_ranks),
            "summed_ranks": (self.summed_ranks, 1),
        }
        return {name: value for name, (value, default) in fields.items() if value != default}
