"""Gradients that travel in int4, and gradients that rest in bf16."""

import contextlib
import functools
import math
import os
import socket
import struct

import gpus
import pytest
import resuming
import torch
import torch.distributed as dist
from expert_models import mixture_model, split_experts
from mesh_parity import TinyModel, config_of, mesh_of, plain_run, token_loss, train
from parity import ADAMW, randn
from plain_loops import loop_config
from ranks import RESIDENT, Setup, on_ranks
from tensor_models import fresh, with_plain_norms
from torch import nn

import shardline
from shardline.utils import safe_get_full_fp32_param, safe_get_full_grad

COPYING = "gpu" if gpus.MODE else "copying"
NEAR = "cpu" if gpus.MODE else "nvme"
DEVICE = "cuda" if gpus.CUDA else "cpu"
QUANTIZED = {"zero_quantized_gradients": True}
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 4}}
SGD = functools.partial(torch.optim.SGD, lr=1.0)
# Less than a block, whole blocks, and several rounds that end within a block.
SIZES = (7, 64, 450, 1, 5001, 193)


class Quantized(Setup):
    """It leaves the path to the engine."""

    def config(self, zero=None, **keys):
        config = super().config(QUANTIZED | (zero or {}), **keys)
        if not gpus.MODE and self.path != "gloo":
            del config["shardline"]["transport"], config["shardline"]["share_memory"]
        return config


class Probe(nn.Module):
    """Its gradients are its inputs."""

    def __init__(self, sizes=SIZES):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(size) for size in sizes)

    def forward(self, gradients, order=None):
        pairs = list(zip(self.weights, gradients, strict=True))
        pairs = [pairs[index] for index in order or range(len(pairs))]
        return sum(
            (weight * given.to(DEVICE, weight.dtype)).float().sum() for weight, given in pairs
        )


def start(setup, sizes=SIZES, own=None, **keys):
    model, config = Probe(sizes), setup.config(**keys)
    config["shardline"] |= own or {}
    return shardline.initialize(model=model, optimizer=SGD(model.parameters()), config=config)[0]


def gradients_of(engine):
    return [safe_get_full_grad(weight).double().cpu() for weight in engine.module.weights]


def weights_of(model):
    return [safe_get_full_fp32_param(weight).double().cpu() for weight in model.parameters()]


def largest_of_block(values):
    blocks = nn.functional.pad(values.abs(), (0, -len(values) % 64)).view(-1, 64)
    return blocks.amax(1).repeat_interleave(64)[: len(values)]


def given(seed, rank, senders, dtype):
    """The ranks of one sender have large parts that cancel, which only an exact sum survives."""
    (mates,) = (ranks for ranks in senders if rank in ranks)
    weight = 30 * (mates.index(rank) - (len(mates) - 1) / 2)
    return [
        (randn(10 * seed + rank, size) + weight * randn(999, size)).to("cpu", dtype)
        for size in SIZES
    ]


def check_bound(setup, senders, passes=1, own=None, **keys):
    """Each value is off by less than a step of the code for each of `senders`, a list of ranks."""
    engine = start(setup, own=own, gradient_accumulation_steps=passes, **keys)
    rank, dtype = dist.get_rank(), engine.module.weights[0].dtype
    for step in range(2):
        exact, bounds = ([torch.zeros(size).double().cpu() for size in SIZES] for _ in range(2))
        for number in range(passes):
            if number > 0:
                engine.step()
            seed = passes * step + number
            # Rank 0's gradients arrive in another order.
            order = None if setup.stage == 3 else range(len(SIZES))[:: 1 if rank else -1]
            engine.backward(engine(given(seed, rank, senders, dtype), order))
            for ranks in senders:
                rows = zip(*(given(seed, each, senders, dtype) for each in ranks), strict=True)
                for total, bound, row in zip(exact, bounds, rows, strict=True):
                    part = torch.stack(row).double().sum(0) / setup.ranks / passes
                    total.add_(part)
                    bound.add_(largest_of_block(part) / 7)
        errors = torch.cat(gradients_of(engine)) - torch.cat(exact)
        bound = torch.cat(bounds) * (1 + 8 / 127 if own else 1)  # Replicas answer in int8.
        assert (errors.abs() <= bound + 1e-5).all(), (setup, keys, (errors.abs() / bound).max())
        assert (errors.abs() / bound).mean() > 0.03, (setup, keys)
        everyone = [None] * setup.ranks
        dist.all_gather_object(everyone, errors.tolist())
        assert everyone == [errors.tolist()] * setup.ranks
        engine.step()


def check_skips(setup, own=None, **keys):
    """The value lies in rank 0's shard of the last rank's gradient."""
    engine = start(setup, own=own, **keys)
    for skipped, value in enumerate([math.inf, -math.inf, math.nan], 1):
        gradients = [torch.ones(size) for size in SIZES]
        gradients[4][3] = value if dist.get_rank() == setup.ranks - 1 else 1
        engine.backward(engine(gradients))
        engine.step()
        assert engine.skipped_steps == skipped
    engine.backward(engine([torch.ones(size) for size in SIZES]))
    engine.step()
    for weight in weights_of(engine.module):
        torch.testing.assert_close(weight, -torch.ones_like(weight), atol=1e-5, rtol=0)


def check_unbiased(setup, senders, passes, steps, own=None):
    """Beside an outlier, each element is 0.3 of a step. Nearest rounding would lose it.

    The errors must shrink as those of independent draws do, of which each of `senders` makes one.
    """
    engine = start(setup, (6400,), own, gradient_accumulation_steps=passes)
    gradient = torch.full((100, 64), 0.3)
    gradient[:, 0] = 7
    for _ in range(passes * steps):
        engine.backward(engine([gradient.flatten()]))
        engine.step()
    errors = (-weights_of(engine.module)[0] / steps).view(100, 64)[:, 1:] - 0.3
    rounded, of = senders
    deviation = math.sqrt(0.3 * 0.7 * rounded / passes / steps) / of
    assert errors.std().item() == pytest.approx(deviation, rel=0.08)
    assert abs(errors.mean()) < 5 * deviation / math.sqrt(errors.numel())


def test_ranks_of_one_host():
    @on_ranks(3)
    def _(rank):
        senders = [[0], [1], [2]]
        late = {"reduce_bucket_size": 400}  # The pool is then too small for the first step.
        check_bound(Quantized(1, 3, COPYING), senders, passes=2, **BF16)
        check_bound(Quantized(2, 3, COPYING), senders, zero=late, **BF16)
        check_bound(Quantized(2, 3, COPYING, (NEAR, "none")), senders, passes=2, **FP16)
        check_bound(Quantized(3, 3, COPYING if gpus.MODE else "gloo"), senders)
        named = {"communication_data_type": "fp16", "gradient_predivide_factor": 4.0}
        check_bound(Quantized(2, 3, COPYING), senders, **named)
        check_skips(Quantized(2, 3, COPYING), **FP16)
        check_skips(Quantized(3, 3, COPYING))
        check_unbiased(Quantized(2, 3, COPYING), (2, 3), passes=3, steps=3)

        # A rank's own row does not travel, and neither does what the user writes.
        engine, values = start(Quantized(2, 3, COPYING), (576,)), randn(0, 576)
        engine.backward(engine([3 * values if rank == 1 else 0 * values]))
        errors = (gradients_of(engine)[0] - values.cpu()).view(3, -1).abs().amax(1)
        assert errors[1] < 1e-6 < 0.05 < min(errors[0], errors[2])
        engine.module.weights[0].grad.copy_(values)
        engine.step()
        assert torch.equal(weights_of(engine.module)[0], -values.double().cpu())


@pytest.mark.parametrize("hosts", [[[0, 1], [2, 3]], [[0, 1, 3], [2]]], ids=["even", "uneven"])
def test_a_host_sums_exactly_and_rounds_once(hosts):
    @on_ranks(4)
    def _(rank):
        socket.gethostname = lambda: f"host{int(rank in hosts[1])}"
        check_bound(Quantized(1, 4, COPYING), hosts, passes=2, **BF16)
        check_bound(Quantized(2, 4, COPYING, (NEAR, "none")), hosts)
        check_bound(Quantized(3, 4, COPYING), hosts, passes=2, **FP16)
        check_skips(Quantized(2, 4, COPYING), **BF16)
        if len(hosts[0]) == 2:
            check_unbiased(Quantized(2, 4, COPYING), (2, 2), passes=2, steps=2)


def test_replicas_and_experts():
    @on_ranks(4)
    def _(rank):
        socket.gethostname = lambda: f"host{rank // 2}"
        hosts, own = [[0, 1], [2, 3]], {"shard_size": "host"}
        check_bound(Quantized(3, 4, COPYING), hosts, passes=2, own=own, **BF16)
        check_bound(Quantized(2, 4, COPYING, (NEAR, "none")), hosts, own=own)
        check_bound(Quantized(1, 4, COPYING), [[0], [1], [2], [3]], own={"shard_size": 1})
        check_skips(Quantized(2, 4, COPYING), own)
        check_unbiased(Quantized(2, 4, COPYING), (2, 2), passes=1, steps=4, own=own)

        _, expected = plain_run(4, mixture_model)
        for stage, experts in [(2, mesh_of(dp=2, ep=2)["ep"]), (3, mesh_of(ep=4))]:
            model = split_experts(fresh(mixture_model), experts)
            config = config_of(Quantized(stage, 4, COPYING), "initialize")
            norms, _ = train(model, "initialize", config, rank)
            assert norms == pytest.approx(expected, rel=0.02)


def test_tensor_ranks_keep_their_common_weights_equal():
    @on_ranks(4)
    def _(rank):
        mesh = mesh_of(dp=2, tp=2)
        model, config = with_plain_norms(mesh["tp"]), config_of(Quantized(2, 4, COPYING), "shard")
        norms, _ = train(model, "shard", config, mesh["dp"].get_local_rank(), mesh)
        assert norms == pytest.approx(plain_run(2)[1], rel=0.02)
        copies = [None] * 4
        dist.all_gather_object(copies, model.embed.weight.tolist())
        assert copies == copies[:1] * 4


def test_the_loss_falls_as_under_ddp():
    @on_ranks(2)
    def _(rank):
        def losses(model, optimizer):
            seen = []
            for step in range(40):
                loss = token_loss(model, 2 * (step % 2) + rank)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                seen.append(loss.item())
            return seen

        plain, model = fresh(TinyModel), fresh(TinyModel)
        expected = losses(nn.parallel.DistributedDataParallel(plain), ADAMW(plain.parameters()))
        config = loop_config(Quantized(3, 2, COPYING))
        found = losses(*shardline.shard(model, ADAMW(model.parameters()), config=config))
        assert found[-1] < found[1] / 4
        assert found != expected
        assert found == pytest.approx(expected, abs=0.02 * expected[0])


def test_a_resumed_run_rounds_as_the_first_would_have(tmp_path):
    @on_ranks(2)
    def _(rank):
        config = Quantized(2, 2, COPYING).config(gradient_accumulation_steps=2)
        first = resuming.train(resuming.start(config), 3)
        first.save_checkpoint(tmp_path)
        expected = weights_of(resuming.train(first, 1).module)
        for engine in (first, resuming.start(config, seed=1)):
            engine.load_checkpoint(tmp_path)
            found = weights_of(resuming.train(engine, 1).module)
            torch.testing.assert_close(found, expected, atol=0, rtol=0)


def received_bytes():
    """What the kernel has counted on all TCP sockets of all ranks."""
    dist.barrier()
    total = 0
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(name))) as one:
                    info = one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                    total += struct.unpack("128xQ", info)[0]  # tcpi_bytes_received
    everyone = torch.tensor(total)
    dist.all_reduce(everyone)
    return everyone.item()


@pytest.mark.cpu_only
def test_one_int4_copy_leaves_each_host():
    @on_ranks(4, stress=False)
    def _(rank):
        socket.gethostname = lambda: f"host{rank // 2}"
        size, int4, int8 = 1 << 20, 36 / 64, 68 / 64
        # Each host sends the half that the other owns.
        for own, expected in [({}, int4), ({"shard_size": "host"}, int4 + int8)]:
            zero = {"reduce_bucket_size": size}
            engine = start(Quantized(2, 4, COPYING), (size,), own, zero=zero, **BF16)
            loss, before = engine([torch.ones(size)]), received_bytes()
            engine.backward(loss)
            assert engine.module.weights[0].grad.norm().item() == pytest.approx(size**0.5)
            assert (received_bytes() - before) / size == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("ranks", [1, 2])
def test_shards_that_rest_in_bf16_add_up_as_plain_gradients_do(ranks):
    sizes = (7, 450, 140_001)  # The last takes several rounds, also on disk.

    @on_ranks(ranks)
    def _(rank):
        for stage, tiers in enumerate([RESIDENT, RESIDENT, (NEAR, "none"), ("nvme", "nvme")]):
            model, plain = Probe(sizes), Probe(sizes).to(DEVICE, torch.bfloat16)
            config = loop_config(
                Setup(stage, ranks, COPYING, tiers),
                zero={"reduce_bucket_size": 50_000},
                bf16={"enabled": True, "bf16_master_weights_and_grads": True},
            )
            config["shardline"]["optimizer_state"] = "8bit"
            _, optimizer = shardline.shard(model, ADAMW(model.parameters()), config=config)
            for number in range(3):
                # The ranks' average is a bf16 number, so that only the additions round.
                gradients = [randn(number, size) for size in sizes]
                model([ranks * (rank == number % ranks) * each for each in gradients]).backward()
                plain(gradients).backward()
                for weight, expected in zip(model.weights, plain.weights, strict=True):
                    norm = expected.grad.double().norm().item()
                    assert weight.grad.norm().item() == pytest.approx(norm, rel=1e-6)
                    assert torch.equal(safe_get_full_grad(weight), expected.grad.float())
            optimizer.step()
            for weight, expected in zip(weights_of(model), plain.weights, strict=True):
                assert torch.equal(weight.sign(), -expected.grad.sign().double().cpu())
