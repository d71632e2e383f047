"""Values that have a parameter's shape, and are cut among the ranks as its optimizer state is."""

import abc
import math

import torch

from shardline._params.handle import ParamHandle
from shardline._util.bridge import from_capsule, to_capsule


class Partition(abc.ABC):
    """This rank's elements of a gradient or of optimizer state. A subclass says where they rest."""

    def __init__(self, handle: ParamHandle, name: str, like: "Partition | None" = None) -> None:
        """`name` is for messages, such as "the gradient of 'head.weight'"."""
        self.handle = handle
        self.name = name
        cut = handle.native.own_elements(handle.index) if like is None else (like.first, like.count)
        self.first: int = cut[0]
        self.count: int = cut[1]
        # Tells values that were computed in different ways apart. See `Edits`.
        self.digest = 0
        self._frozen: torch.Tensor | None = None

    @abc.abstractmethod
    def read(self) -> torch.Tensor:
        """A flat copy of this rank's elements."""

    @abc.abstractmethod
    def write(self, own: torch.Tensor) -> None:
        """Replaces this rank's elements by `own`, which it may keep."""

    def unaveraged(self) -> torch.Tensor | None:
        """All of this rank's own values, if the partition stands for their average to come."""
        return None

    def own_squares(self, partitions: list["Partition"]) -> list[float] | None:
        """For each, the sum of the squares of this rank's elements, if that is known already."""
        return None

    def multiply(self, factor: float) -> bool:
        """As a `store` of the product, if that needs no pass over the values. Else it is False."""
        if done := self._frozen is None and self._multiply_later(factor):
            self.handle.runtime.edits.note(self.name, hash(factor))
        return done

    def _multiply_later(self, factor: float) -> bool:
        return False

    def freeze(self) -> None:
        """From now on it has its own copy of the values, for tensors that outlive their source."""
        self._frozen = self.load()

    def load(self) -> torch.Tensor:
        """As `read`, and also once it is frozen."""
        return self.read() if self._frozen is None else self._frozen.clone()

    def store(self, own: torch.Tensor, digest: int) -> None:
        """As `write`, and also once it is frozen. `digest` tells this write from any other."""
        if self._frozen is None:
            self.write(own)
            self.handle.runtime.edits.note(self.name, digest, self.handle.pieces)
        else:
            self._frozen, self.digest = own, digest

    @property
    def common_digest(self) -> int:
        """For a label. All data ranks compare that, and an expert's digest differs among them."""
        return self.digest if self.handle.pieces is None else 0

    @property
    def is_replicated(self) -> bool:
        """Whether this rank has all elements."""
        return len(self.handle.owner_ranks) == 1

    def own_part(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's elements of a tensor that has as many as the parameter."""
        return whole.reshape(-1)[self.first : self.first + self.count]

    def gather(self) -> torch.Tensor:
        """Collective. A flat copy of all elements."""
        own = self.load()
        if self.is_replicated:
            return own
        raw = to_capsule(
            own.to(self.handle.device).view(torch.uint8) if self.count else self.none()
        )
        # Ranks that have computed different values must not join them.
        label = self.name + f" ({self.common_digest:08x})" * bool(self.common_digest)
        try:
            whole = self.handle.native.gather(self.handle.index, raw, own.itemsize, label)
        except RuntimeError as error:
            error.add_note(
                f"Reading {self.name} takes every rank, with the same values, and an engine that "
                "has not been destroyed. To keep it or use it on one rank, `.clone()` it on all."
            )
            raise
        return from_capsule(whole, own.dtype)[: math.prod(self.handle.shape)]

    def none(self) -> torch.Tensor:
        """What a rank has that owns no element."""
        return torch.empty(0, dtype=torch.float32, device=self.handle.device)


class Computed(Partition):
    """The result of an element-wise operation on other partitions."""

    def __init__(self, like: Partition, own: torch.Tensor, digest: int) -> None:
        prefix = "a tensor computed from "
        super().__init__(like.handle, prefix + like.name.removeprefix(prefix), like)
        self._frozen, self.digest = own, digest

    def read(self) -> torch.Tensor:
        return self.load()

    def write(self, own: torch.Tensor) -> None:
        self._frozen = own
