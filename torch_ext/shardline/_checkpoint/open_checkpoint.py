"""A checkpoint that has been found, as tensors and documents."""

import dataclasses
import functools
import math
import os
from collections.abc import Iterator
from typing import Any

import torch

from shardline import _native
from shardline._checkpoint import document
from shardline._job.mesh import Mesh
from shardline._params.region import Region
from shardline._util.bridge import to_capsule
from shardline._util.paths import local_path
from shardline._util.safetensors import DTYPES

# Keys, or how they start. Also in zero/checkpoint/checkpoint_format.h.
WEIGHT, MASTER, MOMENTS = "weight/", "master/", ("first_moment/", "second_moment/")
COMMON = "state/common"

CHUNK_ELEMENTS = 1 << 20
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def is_array(value: Any) -> bool:
    """Whether it is a tensor that safetensors can hold."""
    dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return dense and value.dtype in DTYPE_NAMES


def rank_key(rank: int) -> str:
    return f"state/rank{rank}"


def data_place(mesh: Mesh) -> int:
    """A rank's place within its part, by the data that it sees. Hosts may change its data rank."""
    return mesh.sample_index * mesh.context_size + mesh.context_job_ranks.index(mesh.job_rank)


def as_array(value: Any) -> torch.Tensor:
    """A document's bytes."""
    return torch.frombuffer(bytearray(document.dumps(value)), dtype=torch.uint8)


def ranges_of(region: Region | None) -> Any:
    """As the extension takes a region."""
    return region.ranges if region else ()


@dataclasses.dataclass(frozen=True)
class Piece:
    """What one rank stores of an array. The rest is as in zero/checkpoint/piece_reports.h."""

    values: torch.Tensor
    shape: tuple[int, ...]  # Of the array.
    region: Region | None = None
    piece_elements: int = 0
    place: int = 0

    @classmethod
    def of(cls, local: torch.Tensor, region: Region | None = None) -> "Piece":
        """All of an array, or of a region."""
        return cls(local, region.shape if region else tuple(local.shape), region)

    def raw(self) -> torch.Tensor:
        """The bytes of the values, on the host."""
        flat = self.values.detach().resolve_conj().resolve_neg().cpu().contiguous().view(-1)
        return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


@dataclasses.dataclass(frozen=True)
class Array:
    dtype: torch.dtype
    shape: list[int]
    steps: int = 0

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


class OpenCheckpoint:
    """What it reads has passed its checksums."""

    def __init__(self, reader: _native.CheckpointReader) -> None:
        self.reader = reader
        facts = reader.describe()
        self.path: str = os.fsdecode(facts["path"])
        self.version: int = facts["version"]
        self.files: list[str] = facts["files"]
        self.loss_scale: float | None = facts["loss_scale"]
        self.arrays = {
            key: Array(DTYPES[dtype], shape, steps)
            for key, (dtype, shape, steps) in facts["arrays"].items()
        }
        # Parameters and buffers, by name.
        self.weights = {
            key.removeprefix(WEIGHT): array
            for key, array in self.arrays.items()
            if key.startswith(WEIGHT)
        }

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "OpenCheckpoint":
        """`path` is a tag's directory, or one with `latest`."""
        return cls(_native.CheckpointReader(os.fsencode(local_path(path))))

    @functools.cached_property
    def common(self) -> dict[str, Any]:
        return self.document(COMMON)

    @property
    def ties(self) -> dict[str, str]:
        """For each further name of a weight, the one that it is stored under."""
        return dict(self.common.get("ties", {}))

    def of_rank(self, rank: int) -> dict[str, Any]:
        """For a data rank that has the whole model."""
        return self.of_place(Mesh.flat(range(rank + 1), rank))

    def of_place(self, mesh: Mesh) -> dict[str, Any]:
        """The own state of the rank that has saved in this one's place, with all stages' entries.

        A new data rank gets the first one's, without its random state. If the model is split in
        another way, all ranks that see the same data get the same.
        """
        saved = self.common.get("mesh", {})
        stages, tensor_size = saved.get("stages", 1), saved.get("tensor_size", 1)
        width, place = saved.get("data_ranks", 0), data_place(mesh)
        if saved and not 0 < stages <= stages * tensor_size * width == len(self.files):
            raise ValueError(f"{self.path!r} is damaged: its mesh does not fit its files")
        is_alike = (stages, tensor_size) == (mesh.stages, mesh.tensor_size)
        stage, tensor_rank = (mesh.stage, mesh.tensor_rank) if is_alike else (0, 0)
        is_new = place >= width if saved else rank_key(place) not in self.arrays
        documents = [
            self.document(rank_key(part * width + (0 if is_new else place)))
            for part in range(tensor_rank, stages * tensor_size, tensor_size)
        ]
        own = documents.pop(stage)
        if is_new:
            own.pop("random", None)
        for other in documents:  # A layer may have changed its stage.
            repeated = {*own.get("repeated", ()), *other.get("repeated", ())}
            entries = other.get("model", {}).items()
            own["model"] = own.get("model", {}) | {k: v for k, v in entries if k not in repeated}
        return own

    def document(self, key: str) -> dict[str, Any]:
        """A program in C++ need not write any."""
        if key not in self.arrays:
            return {}
        return dict(document.loads(document.bytes_of(self.read(key))))

    def read(
        self, key: str, begin: int = 0, count: int | None = None, region: Region | None = None
    ) -> torch.Tensor:
        """The whole array or `region`, or `count` of its flat elements."""
        array = self.arrays[key]
        shape = list(region.local_shape) if region else array.shape
        if count is not None:
            shape = [max(min(count, math.prod(shape) - begin), 0)]
        tensor = torch.empty(shape, dtype=array.dtype, device="cpu")
        if tensor.numel() > 0:
            raw = tensor.view(-1).view(torch.uint8)
            self.reader.read(key, ranges_of(region), begin, to_capsule(raw))
        return tensor

    def whole(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        """As `chunks`, in one tensor of the weight's shape."""
        if dtype == (array := self.weights[name]).dtype:
            return self.read(WEIGHT + name)
        whole, done = torch.empty(array.shape, dtype=dtype, device="cpu"), 0
        for chunk in self.chunks(name, dtype):
            whole.view(-1)[done : (done := done + len(chunk))] = chunk
        return whole

    def chunks(self, name: str, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        """A weight in another dtype than its own comes from its master, if it has one."""
        array = self.weights[name]
        for begin in range(0, array.numel, CHUNK_ELEMENTS):
            weight = self.read(WEIGHT + name, begin, CHUNK_ELEMENTS)
            if dtype != array.dtype and MASTER + name in self.arrays:
                master = self.read(MASTER + name, begin, CHUNK_ELEMENTS)
                # The rule of RefreshJob in core/kernels/jobs.h.
                weight = torch.where(master.to(array.dtype) == weight, master, weight)
            yield weight.to(dtype)
