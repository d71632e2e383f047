"""Ranks that share a sample train as one plain process does on the whole sequences.

torch's `context_parallel` has its ring only for CUDA's attention kernels. So it cuts the sequences
here, and the same ring of torch's runs the CPU's kernel.
"""

import functools
import types

import gpus
import mesh_parity as parity
import pytest
import torch
import torch.distributed as dist
from parity import ADAMW
from ranks import Setup, on_ranks
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._context_parallel import _attention as ring

import shardline

HEADS, HEAD_WIDTH = 4, 3
IGNORED = -100
ON_DISK = ("nvme", "nvme")
causal_attention = functools.partial(nn.functional.scaled_dot_product_attention, is_causal=True)


class Attention(parity.Block):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.qkv = nn.Linear(parity.WIDTH, 3 * HEADS * HEAD_WIDTH, bias=False)
        self.out = nn.Linear(HEADS * HEAD_WIDTH, parity.WIDTH)

    def forward(self, hidden):
        qkv = self.qkv(hidden).unflatten(-1, (3, HEADS, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        mixed = self.attend(*qkv.contiguous()).transpose(1, 2).flatten(2)
        return super().forward(hidden + self.out(mixed))


def make_model(attend=causal_attention):
    torch.manual_seed(0)
    model = parity.TinyModel(functools.partial(Attention, attend))
    nn.init.normal_(model.embed.weight, std=0.3)  # Or the softmax is all but one-hot.
    return model


class Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx, group, *qkv):
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        out, logsumexp = ring._templated_ring_attention(group, 2, kernel, *qkv, is_causal=True)
        ctx.group = group
        ctx.save_for_backward(*qkv, out, logsumexp)
        return out

    @staticmethod
    def backward(ctx, gradient):
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return None, *ring._templated_ring_attention_backward(
            ctx.group, 2, kernel, gradient, "grad_out", *ctx.saved_tensors, True, dropout_p=0.0
        )


def all_to_all(tensor, group, scatter, gather):
    pieces = torch.stack(tensor.chunk(group.size(), scatter))
    arrived = collectives.all_to_all_single_autograd(pieces, None, None, group)
    return torch.cat(collectives.wait_tensor(arrived).unbind(), gather)


def ulysses(group, *qkv):
    """Each rank attends over the whole sequence, with its share of the heads."""
    whole = (all_to_all(tensor, group, scatter=1, gather=2) for tensor in qkv)
    return all_to_all(causal_attention(*whole), group, scatter=2, gather=1)


def masked_batch(seed):
    """Its prompt has no loss, so that the ranks have different numbers of tokens that count."""
    inputs, targets = (tensor.clone() for tensor in parity.batch(seed))
    targets[:, :3] = IGNORED
    return inputs, targets, (targets != IGNORED).sum()


def summed_loss(model, inputs, targets):
    logits = model(inputs).float().flatten(0, 1)
    return nn.functional.cross_entropy(logits, targets.flatten(), reduction="sum")


def whole_loss(model, seed):
    inputs, targets, tokens = masked_batch(seed)
    return summed_loss(model, inputs, targets) / tokens


def ring_loss(mesh, model, seed):
    inputs, targets, tokens = masked_batch(seed)
    cut = [inputs, targets]
    with context_parallel(mesh, buffers=cut, buffer_seq_dims=[1, 1], no_restore_buffers=set(cut)):
        pass
    return summed_loss(model, *cut) / tokens * mesh.size()


def ulysses_loss(group, factor, model, seed):
    *whole, tokens = masked_batch(seed)
    own = (tensor.chunk(group.size(), 1)[group.rank()] for tensor in whole)
    return summed_loss(model, *own) / tokens * factor


def check_mesh(sizes, route, setup, technique):
    mesh = parity.mesh_of(**sizes)
    context = mesh[mesh.mesh_dim_names[-1]]
    group, samples = context.get_group(), mesh.size() // context.size()
    if technique == "ring":
        attend, loss = Ring.apply, functools.partial(ring_loss, context)
    else:
        attend, loss = ulysses, functools.partial(ulysses_loss, group, group.size())
    model = make_model(functools.partial(attend, group))
    config = parity.config_of(setup, route)
    sample = dist.get_rank() // context.size()
    norms, _ = parity.train(model, route, config, sample, mesh, loss)
    return model, norms, parity.plain_run(samples, make_model, whole_loss)


@pytest.mark.cpu_only
def test_ranks_of_a_context_dimension_are_averaged():
    @on_ranks(4)
    def _(rank):
        for case in [
            ({"dp_shard": 2, "cp": 2}, "shard", Setup(3, 4, "copying"), "ring"),
            ({"cp": 4}, "initialize", Setup(2, 4, "shared"), "ring"),
            ({"dp": 2, "sp": 2}, "initialize", Setup(3, 4, "gloo", ON_DISK), "ulysses"),
            ({"sp": 4}, "shard", Setup(0, 4, "copying"), "ulysses"),
        ]:
            parity.assert_same_run(*check_mesh(*case))


@pytest.mark.cpu_only
def test_bf16_gradients_of_the_pieces_are_summed_in_fp32():
    """A piece's gradient is rounded by itself. So that one process can too, no layer attends."""

    def piece_loss(model, seed):
        *whole, tokens = masked_batch(seed - seed % 2)
        return summed_loss(model, *(t.chunk(2, 1)[seed % 2] for t in whole)) / tokens * 2

    @on_ranks(4)
    def _(rank):
        config = parity.config_of(Setup(3, 4, "copying"), "shard", bf16={"enabled": True})
        torch.manual_seed(0)
        model = parity.TinyModel()
        norms, _ = parity.train(
            model, "shard", config, rank, parity.mesh_of(dp=2, cp=2), piece_loss
        )
        parity.assert_same_run(model, norms, parity.plain_run(4, loss_of=piece_loss, bf16=True))


def test_context_ranks_may_be_a_shard_group_among_replicas():
    @on_ranks(4)
    def _(rank):
        sizes, setup = {"dp_replicate": 2, "sp": 2}, Setup(3, 4, "gpu" if gpus.MODE else "copying")
        parity.assert_same_run(*check_mesh(sizes, "shard", setup, "ulysses"))


@pytest.mark.cpu_only
def test_deepspeeds_arguments_add_up_at_every_stage():
    @on_ranks(4)
    def _(rank):
        mesh = parity.mesh_of(dp=2, sp=2)
        group, sample = mesh.get_group("sp"), rank // 2
        mpu = types.SimpleNamespace(get_sequence_parallel_group=lambda: group)
        mpu.get_model_parallel_group = mpu.get_sequence_parallel_group
        keys = {"sequence_parallel_size": 2, "data_parallel_size": 2}
        expected = parity.plain_run(2, make_model, whole_loss)
        for arguments, extra, setup, factor in [
            ({"mpu": mpu}, {}, Setup(2, 4, "copying"), 1),
            ({"mpu": mpu}, {}, Setup(3, 4, "copying"), 1),
            ({"mesh_param": (2, 2)}, {}, Setup(0, 4, "gloo"), 1),
            ({}, keys, Setup(1, 4, "shared", ("nvme", "none")), 1),
            ({}, {"sequence_parallel_size": 2}, Setup(1, 4, "copying"), 2),
            ({"mesh": mesh}, keys, Setup(2, 4, "copying"), 2),
        ]:
            model = make_model(functools.partial(ulysses, group))
            config = parity.config_of(setup, "initialize", train_batch_size=4, **extra)
            engine, _, loader, _ = shardline.initialize(
                model=model, optimizer=ADAMW, config=config, training_data=range(10), **arguments
            )
            loss = functools.partial(ulysses_loss, group, factor)
            norms = parity.run_engine(engine, sample, rank == 3, loss)
            parity.assert_same_run(model, norms, expected)

            assert engine.mpu is arguments.get("mpu")
            assert engine.global_samples == 4 * parity.STEPS
            sizes = engine.dp_world_size, engine.sequence_parallel_size, engine.seq_dp_world_size
            assert sizes == (2, 2, 4) and engine.get_data_parallel_rank() == sample
            ranks_of = dist.get_process_group_ranks
            assert ranks_of(engine.get_sequence_parallel_group()) == ranks_of(group)
            assert ranks_of(engine.data_parallel_group) == [rank % 2, rank % 2 + 2]
            shares = [None] * 4
            dist.all_gather_object(shares, [int(index) for index in loader])
            assert shares[0] == shares[1] and shares[2] == shares[3]
            assert sorted(shares[0] + shares[2]) == list(range(10))
