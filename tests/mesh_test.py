"""From what users write to an engine's mesh: hybrid sharding, subgroups, and bad meshes."""

import pytest
import torch
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from shardline._job.grid import coordinates
from shardline._session.meshes import find_mesh


def cpu_mesh(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def split_over(mesh):
    model = nn.Module()
    model.weight = nn.Parameter(DTensor.from_local(torch.ones(2), mesh, [Shard(0)]))
    return model


@pytest.mark.cpu_only
def test_the_mesh_follows_from_the_argument_and_the_model():
    @on_ranks(4)
    def _(rank):
        def found(given, model=None):
            mesh = find_mesh(model, given)
            assert mesh.job_rank == rank
            return (
                list(mesh.job_ranks),
                mesh.stages,
                mesh.tensor_size,
                mesh.shard_size,
                mesh.samples,
            )

        everyone, by_columns = [0, 1, 2, 3], [0, 2, 1, 3]
        row, column = [rank // 2 * 2, rank // 2 * 2 + 1], [rank % 2, rank % 2 + 2]
        assert found(None) == (everyone, 1, 1, 4, 4)
        unnamed = DeviceMesh("cpu", [[3, 1], [2, 0]])
        assert found(unnamed) == ([3, 1, 2, 0], 1, 1, 2, 4)

        tensor = cpu_mesh(dp=2, tp=2)
        for given in (None, tensor, tensor["dp"], tensor["tp"]):
            if given is not None and given.mesh_dim_names == ("tp",):
                assert found(given, split_over(tensor["tp"])) == (row, 1, 2, 1, 1)
            else:
                assert found(given, split_over(tensor["tp"])) == (by_columns, 1, 2, 2, 2)
        mesh = find_mesh(None, tensor)
        assert (mesh.data_job_ranks, mesh.tensor_job_ranks) == (tuple(column), tuple(row))
        assert (mesh.tensor_rank, mesh.data_rank) == (rank % 2, rank // 2)
        alone = DeviceMesh.from_group(tensor.get_group("dp"), "cpu")
        assert found(None, split_over(alone)) == (everyone, 1, 2, 2, 2)
        local = nn.Linear(1, 1)
        local._device_mesh = tensor["tp"]
        assert found(None, local) == (by_columns, 1, 2, 2, 2)

        assert found(cpu_mesh(dp=2, pp=2)["dp"]) == (by_columns, 2, 1, 2, 2)
        models = cpu_mesh(model=2, dp=2)
        assert found(models["dp"]) == (row, 1, 1, 2, 2)
        with pytest.raises(ValueError, match="Name that 'tp' if"):
            found(models, split_over(models["model"]))

        context = cpu_mesh(dp_shard=2, cp=2)
        for given in (context, context["dp_shard"], context._flatten("both")):
            assert found(given) == (everyone, 1, 1, 4, 2)
            assert find_mesh(None, given).sample_index == rank // 2

        experts = cpu_mesh(dp=2, ep=2)
        for given in (None, experts, experts._flatten("all")):
            assert found(given, split_over(experts["ep"])) == (everyone, 1, 1, 4, 4)
        assert coordinates(experts["ep"], 0, everyone) == (0, 1, 0, 1)
        with pytest.raises(ValueError, match="Experts must lie within the mesh"):
            found(experts["dp"], split_over(experts["ep"]))
