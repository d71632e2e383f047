"""The meshes that `shardline plan` prices: their sizes, and where their groups lie on the hosts."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import torch

from shardline._cli.hardware import Spread
from shardline._cli.model_trace import Structure

# In the order that puts those with the most traffic last, and so within a host.
NAMES = ("pp", "dp_replicate", "dp_shard", "ep", "cp", "tp")
SHARD_GROUP = ("dp_shard", "ep", "cp")
_SYNONYMS = {"dp": "dp_shard", "sp": "cp"}


@dataclasses.dataclass(frozen=True)
class MeshShape:
    """As a DeviceMesh has it: ranks that follow each other lie along the last dimension."""

    sizes: dict[str, int]
    secondary_size: int = 1  # hpZ's.

    @classmethod
    def parse(cls, text: str) -> "MeshShape":
        sizes: dict[str, int] = {}
        for item in filter(None, (item.strip() for item in text.split(","))):
            given, _, size = (word.strip() for word in item.partition("="))
            if (name := _SYNONYMS.get(given, given)) not in NAMES:
                raise ValueError(
                    f"--mesh has the dimension {given!r}. Give auto, or sizes as in "
                    f"dp_shard=8,tp=2 for any of {', '.join(NAMES)}"
                )
            if name in sizes:
                raise ValueError(f"--mesh has {name} twice")
            if not size.isdecimal() or int(size) < 1:
                raise ValueError(f"--mesh needs a positive whole number for {given}, not {size!r}")
            sizes[name] = int(size)
        if not sizes:
            raise ValueError("--mesh has no dimension")
        return cls(sizes)

    @classmethod
    def of(cls, secondary_size: int = 1, **sizes: int) -> "MeshShape":
        """In the usual order, without the dimensions of one rank."""
        kept = {name: sizes[name] for name in NAMES if sizes.get(name, 1) > 1}
        return cls(kept or {"dp_shard": 1}, secondary_size)

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self.sizes.items())

    def size(self, *names: str) -> int:
        """The product of those dimensions."""
        return math.prod(self.sizes.get(name, 1) for name in names)

    @property
    def ranks(self) -> int:
        return self.size(*NAMES)

    @property
    def shard_size(self) -> int:
        return self.size(*SHARD_GROUP)

    @property
    def data_ranks(self) -> int:
        return self.size("dp_replicate", *SHARD_GROUP)

    @property
    def samples(self) -> int:
        """How many different micro-batches the ranks work on at a time."""
        return self.data_ranks // self.size("cp")

    @property
    def model_dimensions(self) -> int:
        """How many of its dimensions the model's own code has to implement."""
        return sum(self.size(name) > 1 for name in ("pp", "ep", "cp", "tp"))

    def spread(self, names: Sequence[str], ranks_per_host: float, run: int = 0) -> Spread:
        """Of the widest group along those dimensions, or of its runs of `run` ranks."""
        along = [dim for dim, name in enumerate(self.sizes) if name in names]
        others = [dim for dim in range(len(self.sizes)) if dim not in along]
        hosts = torch.arange(self.ranks, dtype=torch.float64) // ranks_per_host
        size = run or self.size(*names)
        groups = hosts.view(*self.sizes.values()).permute(*others, *along).reshape(-1, size)
        return Spread(size, 1 + int(groups.diff().count_nonzero(dim=1).max()))

    def expert_pieces(self) -> list[int]:
        """For each data rank, in the engine's order, which experts it has."""
        inner = [name for name in self.sizes if name in SHARD_GROUP]
        stride = self.size(*inner[inner.index("ep") + 1 :])
        return [rank // stride % self.size("ep") for rank in range(self.data_ranks)]

    def misfit(self, model: Structure, sequence_length: int) -> str | None:
        """Why the model cannot be split so, if it cannot."""
        for name, count, what in (
            ("tp", model.heads, "attention heads"),
            ("tp", model.key_value_heads, "key-value heads"),
            ("cp", sequence_length, "tokens of a sequence"),
            ("ep", model.experts, "experts"),
        ):
            if (size := self.size(name)) > 1 and not count:
                return f"{name} is {size}, but the model has no {what}"
            if count % size:
                return f"{name} is {size}, which does not divide the {count} {what}"
        if self.size("pp") > max(model.layers, 1):
            return f"pp is {self.size('pp')}, but the model has only {model.layers} layers"
        return None


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def candidates(ranks: int, ranks_per_host: int, model: Structure) -> Iterator[list[MeshShape]]:
    """The meshes that are worth pricing, in batches with ever more ranks to a sample.

    Tensor ranks share a host, and shard groups fill whole ones. A pipeline has equal stages, and no
    replicas, since it reduces only once in a window anyway.
    """
    for cp in _divisors(ranks):
        batch: list[MeshShape] = []
        for tp in _divisors(math.gcd(ranks // cp, ranks_per_host)):
            for pp in _divisors(math.gcd(ranks // cp // tp, max(model.layers, 1))):
                batch += _data_meshes(ranks // tp // pp, ranks_per_host // tp, model, cp, tp, pp)
        yield batch


def _data_meshes(
    ranks: int, per_host: int, model: Structure, cp: int, tp: int, pp: int
) -> Iterator[MeshShape]:
    for size in reversed(_divisors(ranks)):
        if size % cp or (size < ranks and (pp > 1 or size % per_host or size == 1)):
            continue
        most = math.gcd(size // cp, model.experts or 1)
        for ep in sorted({1, math.gcd(most, per_host), most}):
            sizes = {"dp_replicate": ranks // size, "dp_shard": size // cp // ep}
            yield MeshShape.of(pp=pp, ep=ep, cp=cp, tp=tp, **sizes)
            if size == ranks > per_host > 1 and pp == 1 and size % per_host == 0:
                yield MeshShape.of(per_host, ep=ep, cp=cp, tp=tp, **sizes)
