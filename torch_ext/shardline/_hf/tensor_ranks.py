"""Makes the Trainer treat the ranks that split a model between them as one."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import accelerate
import torch
import torch.distributed as dist
from accelerate.utils import recursively_apply
from torch import nn

from shardline._hf.config import TrainerConfig
from shardline._session.meshes import find_mesh


def tensor_size_of(model: nn.Module | None, config: TrainerConfig) -> int:
    """Raises ValueError if Accelerate's loaders cannot give the model's ranks their batches."""
    mesh = find_mesh(model, None)
    size = mesh.tensor_size if mesh.tensor_size > 1 else config.tensor_size
    first = dist.get_rank() // mesh.tensor_size * mesh.tensor_size
    if mesh.stages > 1 or mesh.context_size > 1:
        raise ValueError(
            f"the model's mesh has {mesh.describe()}, but with `deepspeed` the Trainer has only "
            "data-parallel and tensor-parallel ranks"
        )
    if sorted(mesh.tensor_job_ranks) != list(range(first, first + mesh.tensor_size)):
        raise ValueError(
            f"the model is split over the ranks {list(mesh.tensor_job_ranks)}, but the Trainer "
            "gives the same batch only to neighbours. Make 'tp' the last dimension of the mesh"
        )
    if config.tensor_size not in (1, size):
        raise ValueError(f"the model is split over {size} ranks, and not {config.tensor_size}")
    return size


@contextlib.contextmanager
def hidden_from_accelerate(trainer: Any) -> Iterator[None]:
    """It would build a mesh of its own, and refuses one together with DeepSpeed."""
    with contextlib.ExitStack() as stack:
        for owner, name in (
            (trainer.args, "parallelism_config"),
            (getattr(trainer, "model", None), "_tp_size"),
        ):
            if getattr(owner, name, None) is not None:
                stack.enter_context(mock.patch.object(owner, name, None))
        yield


@dataclasses.dataclass
class _TensorMesh:
    """What Accelerate's loaders ask of the mesh that it keeps for DeepSpeed."""

    sizes: dict[str, int]

    @property
    def mesh_dim_names(self) -> tuple[str, ...]:
        return tuple(self.sizes)

    def __getitem__(self, name: str) -> "_TensorMesh":
        return _TensorMesh({name: self.sizes[name]})

    def size(self) -> int:
        return math.prod(self.sizes.values())


def share_batches(trainer: Any, size: int) -> None:
    """Each run of `size` ranks loads the same samples, and an evaluation gathers them once."""
    accelerator = trainer.accelerator
    if accelerator.dataloader_config.dispatch_batches:
        raise ValueError(
            "`dispatch_batches` gives each rank other samples, but tensor-parallel ranks need the "
            "same. Turn it off"
        )
    accelerator.dataloader_config.dispatch_batches = False
    sizes = {"dp_shard": accelerator.num_processes // size, "tp": size}
    accelerator.state.ds_device_mesh = _TensorMesh(sizes)
    accelerator.gather_for_metrics = gather = functools.partial(_gather_once, accelerator, size)
    trainer.gather_function = functools.partial(
        gather, use_gather_object=trainer.args.eval_use_gather_object
    )


def _gather_once(accelerator: Any, size: int, data: Any, use_gather_object: bool = False) -> Any:
    """Accelerate's `gather_for_metrics`, which then drops the samples that pad the last batch."""
    gather, objects = accelerator.gather, accelerate.accelerator.gather_object

    def first_ranks(gathered: torch.Tensor) -> torch.Tensor:
        return torch.cat(gathered.tensor_split(accelerator.num_processes)[::size])

    def of_tensors(own: Any) -> Any:
        return recursively_apply(first_ranks, gather(own))

    def of_objects(own: Any) -> Any:
        return objects([] if accelerator.process_index % size else own)

    with (
        mock.patch.object(accelerator, "gather", of_tensors),
        mock.patch.object(accelerate.accelerator, "gather_object", of_objects),
    ):
        return type(accelerator).gather_for_metrics(accelerator, data, use_gather_object)
