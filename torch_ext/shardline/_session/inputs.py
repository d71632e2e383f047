"""What a session starts from, checked by one rank before anything changes."""

import functools
from collections.abc import Collection
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardline._job.gpu import choose_gpu
from shardline._job.mesh import Mesh
from shardline._job.rendezvous import Rendezvous
from shardline._optim import optimizers
from shardline._options import Options
from shardline._params.adoption import making_room
from shardline._params.gathered import handle_of
from shardline._params.inventory import Inventory, survey
from shardline._params.scopes import release_scopes
from shardline._params.sharded_tensor import ShardedTensor, init_handle
from shardline._params.tensors import local_of
from shardline._params.units import find_units, leaf_modules
from shardline._replicas.checks import check_parts
from shardline._runtime.runtime import Runtime
from shardline._runtime.shard_groups import check_features, with_shard_groups
from shardline._session.split_models import check_split
from shardline._util.bridge import ParamType


class Inputs:
    """Raises ValueError for a model or an optimizer that cannot train with `options`."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        options: Options,
        mesh: Mesh,
        replaced: Collection[object] = (),
    ) -> None:
        """`replaced` are sessions with its weights, which the adapter closes before `start`."""
        self.model = model
        self.optimizer = optimizer
        self.options = options
        self.mesh = mesh = with_shard_groups(mesh, options)
        self.gpu = choose_gpu(model, options)
        release_scopes(model)
        self.inventory = survey(model, options, mesh, replaced)
        optimizers.check_needs(optimizer, options)
        check_split(model, self.inventory, optimizer, options, mesh, self.gpu)
        self.units = find_units(model, options.leaves)
        # What must be the same on all ranks, and what among some of them: see `agree`.
        self.facts = {"the device": "a GPU" if self.gpu else "the CPU"}
        if mesh.parts > 1:
            self.facts["the optimizer"] = "absent" if optimizer is None else "given"
        part_facts = {
            **self.inventory.facts,
            **optimizers.describe(optimizer, model),
            **{
                f"the leaf module {name!r}": "marked"
                for name in leaf_modules(model, options.leaves)
            },
        }
        _check_moments(optimizer, options)
        self.scoped_facts = {f"part {mesh.part}": part_facts}
        if mesh.tensor_size > 1:
            facts = self.inventory.facts.items()
            of_params = {name: fact for name, fact in facts if name.startswith("parameter")}
            self.scoped_facts[f"stage {mesh.stage}"] = of_params
        # The piece of each data rank, for the domains from 1 on.
        entries = self.inventory.entries
        self.domains = list(dict.fromkeys(entry.pieces for entry in entries if entry.pieces))
        check_features(mesh, options, bool(self.domains))
        _check_sources(self.inventory, mesh)
        check_parts(options, mesh, bool(self.domains))

    def param_specs(self) -> list[dict[str, Any]]:
        """Each is a ParamSpec of the engine's options.proto."""
        groups = self.optimizer.param_groups if self.optimizer else []
        optimized = {id(param) for group in groups for param in group["params"]}
        return [
            {
                "name": entry.name,
                "type": ParamType(entry.stored[0]),
                "numel": entry.stored[1],
                "trainable": entry.param.requires_grad and id(entry.param) in optimized,
                # TorchScript and cuDNN use their addresses.
                "whole": entry.scripted or (self.gpu is not None and entry.recurrent),
                "unit": self.units.of_params[id(entry.param)],
                **({"domain": self.domains.index(entry.pieces) + 1} if entry.pieces else {}),
                **({"duplicate": True} if entry.duplicate else {}),
                **({"opaque": True} if entry.opaque else {}),
            }
            for entry in self.inventory.entries
        ]

    def start(self, rendezvous: Rendezvous) -> Runtime:
        """Collective over the ranks of the mesh, which have met in `rendezvous`."""
        model = {"params": self.param_specs(), "moments": optimizers.count_moments(self.optimizer)}
        create = functools.partial(
            Runtime, rendezvous, self.mesh, self.options, self.gpu, model, self.domains
        )
        if self.gpu is None:
            return create(0)
        with making_room(self.model, self.inventory, self._weight_bytes(), self.gpu):
            own = map(local_of, self.model.parameters())
            on_gpu = (p for p in own if p.is_cuda and not init_handle(p))
            return create(sum(p.nbytes for p in on_gpu))

    def _weight_bytes(self) -> int:
        """About what the engine's weights take of a rank's GPU."""
        stored = (entry.stored for entry in self.inventory.entries)
        whole = sum(dtype.itemsize * numel for dtype, numel in stored)
        is_sharded = self.options.stage == 3 and not self.options.auto_stage
        return whole // self.mesh.shard_size if is_sharded else whole


def _check_moments(optimizer: Optimizer | None, options: Options) -> None:
    """Only the moments that the engine keeps can be in 8 bits."""
    if optimizer is None or not options.eight_bit_moments or optimizers.count_moments(optimizer):
        return
    cause = "keeps its own state, since it has no fused update as it is set up"
    if optimizers.is_fused(optimizer):
        cause = "has no moments as it is set up"
    raise ValueError(
        f"{options.name('eight_bit_moments')} asks for moments in 8 bits, but the optimizer "
        f"{type(optimizer).__name__} {cause}. Remove the key, or use Adam or AdamW without "
        "amsgrad, Lion, or SGD with momentum"
    )


def _check_sources(inventory: Inventory, mesh: Mesh) -> None:
    """A weight that is sharded already can be taken only if all who have a shard take it too."""
    per_stage = mesh.size // mesh.stages
    of_stage = set(mesh.job_ranks[mesh.stage * per_stage :][:per_stage])
    of_part = set(mesh.data_job_ranks)
    for entry in inventory.entries:
        is_sharded = isinstance(local_of(entry.param), ShardedTensor)
        handle = handle_of(entry.param) if is_sharded else None
        takers = of_part if entry.region else of_stage
        if handle and not takers.issuperset(holders := handle.mesh.data_job_ranks):
            raise ValueError(
                f"parameter {entry.name!r} is sharded over the ranks {sorted(holders)}, but only "
                f"{sorted(takers)} have it in this mesh. Give zero.Init the group of these ranks "
                "as its `data_parallel_group`, or build the model anew"
            )
