"""torch's own users of a process group give the same results on the backend as on Gloo."""

import functools
import time

import pytest
import torch
import torch._dynamo  # torch.optim imports it on first use; once here is faster than in each rank.
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from backend_ranks import Suite, directory, one_host, two_hosts
from backend_values import generator
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.cpu_only
suite = Suite()


def four_ranks(layout):
    return layout.size == 4


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(13, 24), nn.Tanh(), nn.Linear(24, 7))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def whole(model):
    return {
        name: (value.full_tensor() if isinstance(value, DTensor) else value).clone()
        for name, value in model.state_dict().items()
    }


def train(model, data_seed, optimizer=None):
    optimizer, losses = optimizer or sgd(model), []
    for step in range(4):
        optimizer.zero_grad()
        loss = model(torch.randn(6, 13, generator=generator(data_seed, step))).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return {"losses": torch.tensor(losses), **whole(model)}


def sharded(model, mesh):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def square_mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


@suite.check()
def ddp(rank, size):
    model = mlp(seed=rank)  # DDP broadcasts rank 0's weights and buffers.
    model.insert(2, nn.BatchNorm1d(24))
    return train(DistributedDataParallel(model, bucket_cap_mb=0.0005), rank)


@suite.check()
def ddp_with_a_comm_hook(rank, size):
    model = DistributedDataParallel(mlp(), gradient_as_bucket_view=True)
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    return train(model, rank)


@suite.check()
def ddp_with_power_sgd(rank, size):
    model = DistributedDataParallel(mlp())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return train(model, rank)


@suite.check()
def ddp_with_unused_parameters(rank, size):
    class Experts(nn.ModuleList):
        def forward(self, batch):
            return self[rank % 2](batch)

    model = Experts(mlp(seed) for seed in range(3))
    return train(DistributedDataParallel(model, find_unused_parameters=True), rank)


@suite.check()
def ddp_with_uneven_inputs(rank, size):
    model = DistributedDataParallel(mlp())
    optimizer = sgd(model)
    with model.join(divide_by_initial_world_size=False):
        for step in range(1 + rank):
            optimizer.zero_grad()
            loss = model(torch.randn(6, 13, generator=generator(rank, step))).square().mean()
            time.sleep(0.02)  # The backend is done with the count of the ranks, and DDP is not.
            loss.backward()
            optimizer.step()
    return whole(model)


@suite.check()
def fsdp2(rank, size):
    return train(sharded(mlp(), init_device_mesh("cpu", (size,))), rank)


@suite.check(four_ranks)
def hsdp(rank, size):
    return train(sharded(mlp(), square_mesh()), rank)


@suite.check()
def tensor_parallel(rank, size):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return train(parallelize_module(mlp(), init_device_mesh("cpu", (size,)), plan), 0)


@suite.check()
def dtensor(rank, size):
    mesh, mine = init_device_mesh("cpu", (size,)), torch.randn(7, 5, generator=generator(rank))
    rows = distribute_tensor(mine, mesh, [Shard(0)])
    partial = DTensor.from_local(mine, mesh, [Partial()])
    return {
        "rows": rows.to_local(),
        "columns": rows.redistribute(mesh, [Shard(1)]).to_local() + 0,
        "replica": distribute_tensor(mine.clone(), mesh, [Replicate()]).to_local(),
        "product": (rows.t() @ rows).full_tensor(),
        "sum": partial.full_tensor(),
        "rows of the sum": partial.redistribute(mesh, [Shard(0)]).to_local() + 0,
    }


@suite.check(four_ranks)
def device_mesh(rank, size):
    mesh, results = square_mesh(), {}
    for name in mesh.mesh_dim_names:
        assert dist.get_backend(mesh.get_group(name)) == dist.get_backend()
        results[name] = torch.tensor(10.0**rank)
        dist.all_reduce(results[name], group=mesh.get_group(name))
    tensor = torch.randn(7, 5, generator=generator(rank))
    blocks = distribute_tensor(tensor, mesh, [Shard(0), Shard(1)])
    return {**results, "block": blocks.to_local(), "whole": blocks.full_tensor()}


@suite.check(four_ranks)
def context_parallel(rank, size):
    """The collectives of ring attention and of Ulysses, on a slice and on a flattened mesh."""
    mesh, results = square_mesh(), {}
    for name, line in {"slice": mesh[mesh.mesh_dim_names[1]], "flat": mesh._flatten("all")}.items():
        mine = torch.randn(4, 3, generator=generator(rank), requires_grad=True)
        swapped = collectives.all_to_all_single_autograd(mine, None, None, line)
        gathered = collectives.all_gather_tensor_autograd(mine, 0, line)
        (swapped.square().sum() + rank * gathered.square().sum()).backward()
        ring = [(place + 1) % line.size() for place in range(line.size())]
        results[f"{name}: passed on"] = (
            collectives.permute_tensor(mine.detach().flatten(), ring, line) + 0
        )
        results[f"{name}: gradient"] = mine.grad
    return results


def checkpoint(asynchronous, rank, size):
    def state(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    mesh, path = init_device_mesh("cpu", (size,)), directory() / f"checkpoint-{asynchronous}"
    saved, loaded = sharded(mlp(0), mesh), sharded(mlp(1), mesh)
    saved_optimizer, loaded_optimizer = sgd(saved), sgd(loaded)
    train(saved, rank, saved_optimizer)
    if asynchronous:
        dcp.async_save(state(saved, saved_optimizer), checkpoint_id=path).result()
    else:
        dcp.save(state(saved, saved_optimizer), checkpoint_id=path)

    dcp.load(read := state(loaded, loaded_optimizer), checkpoint_id=path)
    set_state_dict(
        loaded, loaded_optimizer, model_state_dict=read["model"], optim_state_dict=read["optimizer"]
    )
    resumed = train(loaded, rank, loaded_optimizer)
    torch.testing.assert_close(resumed, train(saved, rank, saved_optimizer))
    return resumed


suite.add("checkpoint_save", functools.partial(checkpoint, False))
suite.add("checkpoint_async_save", functools.partial(checkpoint, True))


@suite.check()
def compiled_code(rank, size):
    """The first collective goes into a graph, and the others break it."""

    def step(values):
        values = values * 2
        dist.all_reduce(values)
        dist.all_reduce(values, async_op=True).wait()
        dist.barrier()
        return values + 1

    torch._dynamo.utils.counters.clear()
    result = torch.compile(step, backend="aot_eager")(torch.ones(3) + rank)
    return {"result": result, "frames": torch._dynamo.utils.counters["frames"]["total"]}


@suite.cases([one_host(3), one_host(4), two_hosts(0, 1, 0), two_hosts(0, 1, 1, 0)])
def test_same_as_gloo(request, layout, check, warm_inductor):
    expected = suite.results(request, one_host(layout.size, "reference"), check, backend="gloo")
    torch.testing.assert_close(suite.results(request, layout, check), expected)
