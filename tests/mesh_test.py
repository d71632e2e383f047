"""From what users write to an engine's mesh: hybrid sharding, subgroups, and bad meshes."""

import contextlib
import csv
import functools
import importlib
import json
import os
import socket
import time
import types
from unittest import mock

import gpus
import mesh_parity as parity
import pytest
import torch
import torch.distributed as dist
from hf_runs import load, save_tiny_model
from parity import ADAMW, mlp
from ranks import Setup, on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import shardline
from shardline import zero
from shardline._alias import finder
from shardline._config.config import Config
from shardline._deepspeed.engine import session_of
from shardline._job.grid import coordinates
from shardline._job.mesh import Mesh
from shardline._plain.checkpoints import loop_of
from shardline._runtime.shard_groups import on_hosts
from shardline._session.meshes import find_mesh
from shardline._util.logging import logger

MAIN = "gpu" if gpus.MODE else "copying"
ON_DISK = ("nvme", "nvme")


def path(on_the_cpu):
    return "gpu" if gpus.MODE else on_the_cpu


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
        for given in (None, tensor, tensor["dp"]):
            assert found(given, split_over(tensor["tp"])) == (by_columns, 1, 2, 2, 2)
        assert found(tensor["tp"], split_over(tensor["tp"])) == (row, 1, 2, 1, 1)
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
        line = DeviceMesh("cpu", everyone)
        for given, split in [(models, models["model"]), (line, line), (line, tensor["tp"])]:
            with pytest.raises(ValueError, match="mesh has as data ranks"):
                found(given, split_over(split))
        local._device_mesh = line  # A module of the user's may keep any mesh under that name.
        assert found(None, local) == (everyone, 1, 1, 4, 4)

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


def built(seed=0, block=None):
    torch.manual_seed(seed)
    with block or contextlib.nullcontext():
        return parity.TinyModel()


def runtime_of(model, owner):
    is_engine = isinstance(owner, shardline.DeepSpeedEngine)
    return (session_of(owner) if is_engine else loop_of(model).session).runtime


def train_on(ranks, mesh, route, config, model):
    """As `parity.train`, for some of the job's ranks. Returns the norms and the engine."""
    sample, overflows = ranks.index(dist.get_rank()), dist.get_rank() == ranks[-1]
    optimizer = ADAMW(list(model.parameters()))
    if route == "shard":
        shardline.shard(model, optimizer, mesh=mesh, config=config)
        return parity.run_loop(model, optimizer, sample, overflows), None
    engine, *_ = shardline.initialize(model=model, optimizer=optimizer, config=config, mesh=mesh)
    return parity.run_engine(engine, sample, overflows), engine


def submesh(ranks):
    """All ranks make it."""
    return DeviceMesh("cuda" if gpus.CUDA else "cpu", ranks)


def test_engines_on_subgroups_train_like_plain_pytorch():
    cases = [  # The ranks of a policy and of a critic.
        ([0, 1], [2, 3], "shard", Setup(3, 2, MAIN)),
        ([3], [2, 0, 1], "initialize", Setup(2, 3, path("shared"))),
        ([0, 1, 2], [1, 3], "initialize", Setup(3, 3, path("gloo"), ON_DISK)),
    ]

    @on_ranks(4)
    def _(rank):
        for *sets, route, setup in cases:
            for ranks, mesh in [(ranks, submesh(ranks)) for ranks in sets]:
                if rank in ranks:
                    model = built(seed=ranks.index(rank))  # The first rank's weights win.
                    bf16 = route == "shard"
                    config = parity.config_of(setup, route, bf16={"enabled": bf16})
                    norms, _ = train_on(ranks, mesh, route, config, model)
                    parity.assert_same_run(model, norms, parity.plain_run(len(ranks), bf16=bf16))


@pytest.mark.cpu_only
def test_an_engine_on_a_subgroup_counts_and_reports_its_own_ranks(tmp_path):
    @on_ranks(4)
    def _(rank):
        ranks, mesh = [2, 3], submesh([2, 3])
        if rank not in ranks:  # They have left long before the others are done.
            with pytest.raises(ValueError, match=rf"rank {rank} is not in the mesh, .* \[2, 3\]"):
                shardline.shard(mlp(), None, mesh=mesh)
            return
        config = Setup(3, 2, MAIN).config(
            train_batch_size=6,
            csv_monitor={"enabled": True, "output_path": str(tmp_path), "job_name": "critic"},
        )
        model = built(rank, zero.Init(data_parallel_group=mesh.get_group(), config=config))
        with mock.patch.object(logger, "info") as info:
            engine, _, loader, _ = shardline.initialize(
                model=model, optimizer=ADAMW, config=config, training_data=range(12), mesh=mesh
            )
        said = [call.args[0] % call.args[1:] for call in info.call_args_list]
        assert ("the mesh has 2 shards, on rank 2, 3" in said) == (rank == 2)
        assert engine.get_batch_info() == (6, 1, 3)
        assert (engine.world_size, engine.dp_world_size, engine.global_rank) == (2, 2, rank)
        assert engine.get_data_parallel_rank() == rank - 2
        assert not hasattr(engine, "seq_parallel_group")
        shares = [None, None]
        dist.all_gather_object(shares, [int(i) for i in loader], group=engine.data_parallel_group)
        assert len(loader) == 6 and sorted(shares[0] + shares[1]) == list(range(12))

        weight = model.layers[0].up.weight
        torch.testing.assert_close(weight.clone(), built(2).layers[0].up.weight)
        with zero.GatheredParameters(weight, modifier_rank=3), torch.no_grad():
            weight.fill_(rank)
        assert (shardline.utils.safe_get_full_fp32_param(weight) == 3).all()
        with pytest.raises(ValueError, match=r"modifier_rank is 0, but .* such as 2"):
            zero.GatheredParameters(weight, modifier_rank=0)

        for seed in range(3):
            engine.backward(parity.token_loss(engine, seed))
            engine.step()
        assert engine.global_samples == 6
        engine.destroy()

    with open(tmp_path / "critic" / "Train_Samples_lr.csv") as file:
        assert [row[0] for row in csv.reader(file)][1:] == ["6"]


@pytest.mark.cpu_only
def test_a_transformers_model_on_a_subgroup_needs_no_other_rank(tmp_path):
    save_tiny_model(tmp_path / "start")

    @on_ranks(3)
    def _(rank):
        mesh = submesh([1, 2])
        if rank == 0:
            return
        finder.install()
        prompt = {"input_ids": torch.tensor([[rank, 2]]), "max_new_tokens": rank, "pad_token_id": 0}
        plain, model = load(tmp_path / "start"), load(tmp_path / "start")
        config = Setup(3, 2, MAIN).config(optimizer={"type": "AdamW"})
        initialize = importlib.import_module("deepspeed").initialize
        engine, *_ = initialize(model=model, config=config, mesh=mesh)
        expected = plain.generate(**prompt)
        with mock.patch("transformers.generation.utils.is_deepspeed_zero3_enabled"):
            assert torch.equal(model.generate(**prompt), expected)
        engine.save_checkpoint(tmp_path / "checkpoint")
        assert engine.load_checkpoint(tmp_path / "checkpoint")[0]
        model.save_pretrained(tmp_path / "end")

    torch.testing.assert_close(*(load(tmp_path / name).state_dict() for name in ("start", "end")))


class Summed(torch.autograd.Function):
    """Megatron's two operators: one sums in the forward pass, and the other in the backward."""

    @staticmethod
    def forward(ctx, tensor, group, forwards):
        ctx.group, ctx.forwards, tensor = group, forwards, tensor.clone()
        if forwards:
            dist.all_reduce(tensor, group=group)
        return tensor

    @staticmethod
    def backward(ctx, gradient):
        return Summed.apply(gradient, ctx.group, not ctx.forwards), None, None


class MegatronBlock(nn.Module):
    """Without `split`, it is the plain block."""

    def __init__(self):
        super().__init__()
        self.group = None
        self.up = nn.Parameter(torch.randn(2 * 10, parity.WIDTH) / 4)  # A gate, and its values.
        self.down = nn.Parameter(torch.randn(parity.WIDTH, 10) / 4)

    def split(self, group):
        self.group = group
        for name, dim, stride in (("up", 0, 2), ("down", 1, 1)):
            param = nn.Parameter(own_part(getattr(self, name).detach(), group, dim, stride))
            param.tensor_model_parallel, param.partition_dim = True, dim
            param.partition_stride = stride
            setattr(self, name, param)

    def forward(self, hidden):
        def summed(tensor, forwards):
            return tensor if self.group is None else Summed.apply(tensor, self.group, forwards)

        gate, values = (summed(hidden, False) @ self.up.t()).chunk(2, -1)
        return hidden + summed((gate.sigmoid() * values) @ self.down.t(), True)


def own_part(whole, group, dim, stride):
    return torch.cat(whole.chunk(stride * group.size(), dim)[group.rank() :: group.size()], dim)


@pytest.mark.cpu_only
def test_an_mpu_gives_tensor_ranks_or_a_subgroup():
    make_model = functools.partial(parity.TinyModel, MegatronBlock)

    @on_ranks(4)
    def _(rank):
        mesh = cpu_mesh(rows=2, columns=2)
        data, tensor = mesh.get_all_groups()
        mpu = types.SimpleNamespace(get_data_parallel_group=lambda: data)
        config = parity.config_of(Setup(3, 4, MAIN), "initialize", train_batch_size=4)
        masters, expected_norms = parity.plain_run(2, make_model)
        for is_split in (False, True):
            torch.manual_seed(0)
            with zero.Init(mpu=mpu, enabled=not is_split):
                model, expected = make_model(), dict(masters)
            if is_split:
                mpu.get_model_parallel_group = lambda: tensor
                for layer in model.layers:
                    layer.split(tensor)
                for name, p in model.layers.named_parameters("layers"):
                    expected[name] = own_part(
                        masters[name], tensor, p.partition_dim, p.partition_stride
                    )
            engine, *_ = shardline.initialize(model=model, optimizer=ADAMW, config=config, mpu=mpu)
            norms = parity.run_engine(engine, rank // 2, rank == 3 or (rank == 2 and not is_split))
            parity.assert_same_run(model, norms, (expected, expected_norms))
            assert (engine.mp_world_size, engine.dp_world_size) == (1 + is_split, 2)
            assert engine.get_model_parallel_rank() == rank % 2 * is_split
            assert engine.mpu is mpu and engine.data_parallel_group is data
            assert shardline.DeepSpeedConfig(config, mpu).world_size == 2


def test_each_way_to_ask_for_replicas_trains_like_plain_pytorch():
    setup = Setup(3, 4, MAIN)
    mics = parity.config_of(setup, "initialize", zero={"mics_shard_size": 2})

    @on_ranks(4)
    def _(rank):
        expected = parity.plain_run(4)

        def check(route, config, model, mesh=None):
            norms, owner = parity.train(model, route, config, rank, mesh)
            parity.assert_same_run(model, norms, expected)
            runtime = runtime_of(model, owner)
            assert {owners for _, owners, _ in runtime.native.shares()} == {2}
            return runtime.mesh

        check("initialize", mics, built(rank, zero.MiCS_Init(config_dict_or_path=mics)))
        mesh = parity.mesh_of(dp_replicate=2, dp_shard=2)
        check("shard", parity.config_of(setup, "shard"), built(rank, zero.Init()), mesh)

        socket.gethostname = lambda: f"host{rank % 2}"  # As srun's cyclic distribution.
        config = parity.config_of(Setup(2, 4, MAIN), "shard", {"shard_size": "host"})
        del config["shardline"]["transport"]
        assert check("shard", config, built(rank)).job_ranks == (0, 2, 1, 3)


@pytest.mark.cpu_only
def test_the_ranks_of_a_host_become_neighbours_in_every_part():
    keys = {"zero_optimization": {"stage": 3}, "shardline": {"shard_size": "host"}}
    options = Config({"train_batch_size": 1, **keys}, 1).options
    mesh = Mesh(tuple(range(8)), 6, 1, 2, 4, sample_indices=(0, 0, 1, 1))
    hosts = [0, 1, 0, 1, 4, 5, 4, 5]
    found = on_hosts(mesh, options, hosts, has_experts=False)
    assert (found.job_ranks, found.shard_size) == ((0, 2, 1, 3, 4, 6, 5, 7), 2)
    for name in ("job_rank", "sample_index", "tensor_job_ranks", "context_job_ranks"):
        assert getattr(found, name) == getattr(mesh, name)
    for other_hosts, has_experts in [(hosts, True), ([0, 1, 0, 1, 4, 4, 6, 6], False)]:
        with pytest.raises(ValueError, match="the data ranks of a host are not neighbours"):
            on_hosts(mesh, options, other_hosts, has_experts)


@pytest.mark.cpu_only
def test_a_mesh_that_cannot_work_is_an_error_on_every_rank():
    @on_ranks(4)
    def _(rank):
        model = mlp()
        optimizer = ADAMW(model.parameters())
        before = [param.clone() for param in model.parameters()]
        hybrid, pipeline = cpu_mesh(dp_replicate=2, dp_shard=2), cpu_mesh(pp=2, dp=2)
        columns, tensor = DeviceMesh("cpu", [[0, 2], [1, 3]]), cpu_mesh(dp=2, tp=2)
        too_large = DeviceMesh("cpu", range(5), _init_backend=False)
        elsewhere = DeviceMesh("meta", range(4), _init_backend=False)
        unnamed = init_device_mesh("cpu", (2, 2, 1))
        hpz = {"zero_optimization": {"zero_hpz_partition_size": 2}}
        socket.gethostname = lambda: f"host{rank // 3}"

        def own(**keys):
            return {"shardline": keys}

        for mesh, config, message in [
            (too_large, {}, "the mesh has rank 4, but the job has 4 rank"),
            (elsewhere, {}, "the mesh is for 'meta'"),
            (unnamed, {}, r"shape \(2, 2, 1\).* name them"),
            (hybrid if rank == 2 else None, {}, "4 shards on rank 0 but 2 replicas x 2 shards on"),
            (columns if rank == 3 else hybrid, {}, "the order of the mesh's ranks .* on rank 3"),
            (None, own(shard_size=3), "shard_size' is 3, which does not divide the 4 data rank"),
            (None, own(shard_size=1 + rank // 3), "shard_size' is 1 on rank 0 but 2 on rank 3"),
            (hybrid, own(shard_size=4), "is 4, but the mesh has 2 replicas x 2 shards"),
            (None, own(shard_size="host"), "one host has 1 data rank.* another has 3"),
            (None, {"zero_optimization": {"zero_hpz_partition_size": 3}}, "does not divide"),
            (hybrid, hpz, "zero_hpz_partition_size' is 2, which shards the state over all"),
            (hybrid, own(reproducible=True), "cannot be combined with replicas"),
            (pipeline["dp"], {}, "Pass stage=0, 1 or 2"),
            (None, {"sequence_parallel_size": 2}, "Pass a mesh"),
        ]:
            with pytest.raises(ValueError, match=message):
                shardline.shard(model, optimizer, mesh=mesh, config=config)

        with pytest.raises(ValueError, match="cannot be combined with tensor parallelism"):
            shardline.shard(split_over(tensor["tp"]), None, config=own(reproducible=True))

        pair = hybrid.get_group("dp_shard")
        mpu = types.SimpleNamespace(get_sequence_parallel_group=lambda: pair)
        for arguments, keys, message in [
            ({"mesh": pipeline}, {}, "pipelines train through shardline.shard"),
            ({"mesh_param": (3, 1)}, {}, r"`mesh_param\[0\]` is 3, but the 4 rank"),
            ({"mesh_param": (1, 3)}, {}, "is 3, which does not divide 4 rank"),
            ({"mesh_param": hybrid}, {}, "A DeviceMesh goes in `mesh`"),
            ({"mesh_param": (2, 2) if rank else (4, 1)}, {}, "the ranks differ: the mesh is"),
            ({"mpu": object()}, {}, "`mpu` must have get_data_parallel_group"),
            ({"mpu": mpu, "mesh": hybrid}, {}, "`mesh` or `mpu`, not both"),
            ({"mpu": mpu}, {"sequence_parallel_size": 4}, "'sequence_parallel_size' is 4, but"),
            ({}, {"tensor_parallel": {"autotp_size": 3}}, "does not divide 4 rank"),
        ]:
            config = {"train_micro_batch_size_per_gpu": 1, **keys}
            with pytest.raises(ValueError, match=message):
                shardline.initialize(model=model, optimizer=optimizer, config=config, **arguments)
        assert type(model[0].weight) is nn.Parameter and "step" not in vars(optimizer)
        torch.testing.assert_close(list(model.parameters()), before, atol=0, rtol=0)

        with pytest.raises(ValueError, match=r"sharded over the ranks \[0, 1, 2, 3\], but only"):
            shardline.shard(built(0, zero.Init()), None, mesh=hybrid["dp_shard"])


@pytest.mark.cpu_only
@pytest.mark.parametrize("torchruns_store", [False, True])
def test_ranks_that_wait_in_different_meshes_are_told_at_once(torchruns_store, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", str(torchruns_store))

    @on_ranks(3)
    def _(rank):
        first, second = submesh([0, 1]), submesh([1, 2])
        if rank == 0:
            time.sleep(0.7)  # To wait for a rank that is merely late is no error.
        for mesh in (first, second):
            if mesh.get_coordinate():
                shardline.shard(mlp(), None, mesh=mesh)
        with pytest.raises(ValueError, match=r"meshes differ: rank . is in shard with rank"):
            shardline.shard(mlp(), None, mesh=second if rank == 2 else None)
        dist.barrier()


@pytest.mark.cpu_only
def test_keys_that_change_nothing_are_named_and_the_config_is_read_once():
    @on_ranks(4)
    def _(rank):
        for stage, zero_keys, reason in [
            (0, {"mics_shard_size": 1}, "stage 0 has no shards"),
            (2, {"zero_hpz_partition_size": 2}, "it is for stage 3"),
            (3, {"zero_hpz_partition_size": 8}, "there are 4 data rank(s)"),
            (3, {"zero_hpz_partition_size": 2}, "the shared path gathers nothing"),
        ]:
            reading, writing = os.pipe()  # As the shell's <(...) gives it.
            os.write(writing, json.dumps(Setup(stage, 4, "shared").config(zero_keys)).encode())
            os.close(writing)
            with mock.patch.object(logger, "warning") as warning:
                shardline.initialize(model=mlp(), config=f"/dev/fd/{reading}")
            expected = (f"zero_optimization.{next(iter(zero_keys))}", reason)
            assert (expected in [call.args[1:] for call in warning.call_args_list]) == (rank == 0)
