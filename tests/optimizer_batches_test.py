"""An optimizer's own step: spread over the ranks, in batches, and with its state on the disk."""

import collections
import copy
import functools
import itertools
import os
from pathlib import Path
from unittest import mock

import gpus
import pytest
import simulated_cuda
import torch
import torch.distributed as dist
from optimizer_kinds import NADAM, Averaging, Hoarder, Lagging, assert_same_state, members
from parity import Pair, mlp, randn, regression
from ranks import Setup, on_ranks
from swapping import scribble, swap_files
from torch import nn, optim
from torch.utils import _pytree as pytree

import shardline
from shardline import _native
from shardline._checkpoint import spool
from shardline._deepspeed.engine import session_of
from shardline._optim import parts
from shardline.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam

PATH = "gpu" if gpus.MODE else "copying"
DISK = ("nvme", "none")


def config(stage, tiers=("none", "none"), path=PATH, own=None, **extra):
    settings = Setup(stage, 0, "gpu" if gpus.MODE else path, tiers).config(**extra)
    return settings | {"shardline": settings["shardline"] | (own or {})}


def on_disk(directory, stage=2, **arguments):
    zero = {"offload_optimizer": {"device": "nvme", "nvme_path": str(directory)}}
    return config(stage, zero=zero, **arguments)


def wide():
    """Half of each inner matrix is more than a page."""
    return mlp(13, 53, 47, 59, 3)


def muon(params):
    """The first matrix stands for an embedding."""
    matrices = [param for param in params[1:] if param.dim() == 2]
    rest = [params[0], *(param for param in params if param.dim() == 1)]
    return MuonWithAuxAdam(
        [{"params": matrices, "use_muon": True}, {"params": rest, "use_muon": False, "eps": 1e-3}]
    )


def pair_of(settings, optimizer, make_model=wide):
    pair = Pair(settings, make_model, optimizer)
    if optimizer is muon:  # A GPU orthogonalises in fp16. A step moves weights by about 3e-3.
        pair.tolerance = 1e-3 if gpus.CUDA else 2e-5
    return pair


def step(engine, seed=0):
    engine.backward(regression(engine, seed))
    engine.step()


def state_in_memory(pair):
    """The bytes of the entries' tensors, found without a look that would load them."""
    managed = session_of(pair.engine).managed
    states = [managed.view.store.entries] if managed.view else [m.state for m in managed.optimizers]
    leaves = pytree.tree_leaves([list(dict.values(state)) for state in states])
    tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
    assert all(tensor.is_cpu for tensor in tensors)
    return sum(size for tensor in tensors if (size := tensor.untyped_storage().nbytes()) >= 4096)


class Counting(optim.Optimizer):
    """It is element-wise, and counts its steps in every place that there is."""

    def __init__(self, params):
        super().__init__([{"params": params[:3]}, {"params": params[3:]}], {"lr": 0.1})
        self.steps, self.ticks, self.history = 0, itertools.count(1), []
        self.by_group = torch.zeros(2, device="cpu")
        self.failing = lambda: False

    @torch.no_grad()
    def step(self):
        if self.failing():
            raise ValueError("this step fails")
        self.steps += 1
        self.state["calls"] = self.state.get("calls", 0) + 1
        self.history.append(next(self.ticks))
        for place, group in enumerate(self.param_groups):
            if not group["params"]:
                continue
            group["step"] = group.get("step", 0) + 1
            self.by_group[place] += 1
            counts = self.steps + self.state["calls"] + sum(self.history) + group["step"]
            for param in group["params"]:
                speed = self.state[param].setdefault("speed", torch.zeros_like(param))
                rate = 5 * group["lr"] / (counts + self.by_group[place].item())
                param.sub_(speed.lerp_(param.grad, 0.5), alpha=rate)


def test_the_dearest_matrices_are_placed_first():
    shapes = [(8, 8)] * 4 + [(1000, 2), (16, 8), (8, 2, 2, 2), (2, 8, 8)]
    costs = dict(enumerate(parts.matrix_cost(torch.Size(shape)) for shape in shapes))
    assert list(costs.values()) == [1536] * 4 + [8008, 2560, 1536, 3072]
    parts.spread(costs, loads := [0, 0, 0])
    assert sorted(loads) == [6144, 7168, 8008]


def test_batches_are_bounded_on_each_rank(monkeypatch):
    monkeypatch.setattr(parts, "BATCH_ELEMENTS", 10)
    places = [(0, 30), (1, 6), (0, 5), (1, 4), (1, 1), (0, 5), (None, 9), (None, 1)]
    assert parts.in_batches(range(8), 2, places.__getitem__) == [[0, 1, 3], [2, 4, 5], [6, 7]]


@pytest.mark.parametrize("tiers", [("none", "none"), ("cpu", "none")], ids=["device", "host"])
def test_more_matrices_need_no_more_waits_or_collectives(tiers):
    if tiers[0] == "cpu" and not gpus.CUDA:
        pytest.skip("only CUDA tensors are outside the host's memory")

    @on_ranks(3, stress=False)
    def _(rank):
        calls, moved = collections.Counter(), collections.Counter()

        def spy(name, method, engine, *arguments):
            if not name.startswith("read_") or arguments[1]:  # Only whole reads are collective.
                calls[name] += 1
            if name == "all_to_all":
                sizes = [size for _, size in arguments[3]]
                moved[calls[name]] += sum(sizes) - sizes[rank]
            return method(engine, *arguments)

        names = ("all_to_all", "broadcast", "gather", "exchange", "agree")
        for name in (*names, "read_gradient", "read_master"):
            wrapper = functools.partial(spy, name, getattr(_native.Engine, name))
            setattr(_native.Engine, name, lambda *given, wrapper=wrapper: wrapper(*given))

        def measure(count):
            """Three ranks have 192 elements of each inner matrix."""
            pair = pair_of(config(3, tiers), muon, lambda: mlp(13, *[24] * (count + 1), 3))
            for seed in range(2):
                step(pair.engine, seed + rank)
            pair.engine.backward(regression(pair.engine, rank))
            calls.clear()
            moved.clear()
            waits = simulated_cuda.host_waits if gpus.CUDA and gpus.MODE == "simulated" else int
            before = waits()
            pair.engine.step()
            return dict(calls), waits() - before, dict(moved)

        few, many = measure(3), measure(9)
        assert few[:2] == many[:2]
        assert many[0]["all_to_all"] == 2
        assert many[0].keys() <= {"all_to_all", "exchange", "agree"}
        # Of six more matrices, it gets the masters and gradients of two, and its shards of four.
        assert many[2][1] - few[2][1] == 2 * 2 * (2 * 192) * 4
        assert many[2][2] - few[2][2] == 4 * 192 * 4
        # AdamW's parameters stay where they are, so the rest is the last matrix, of 72 elements.
        assert few[2][1] - 2 * (2 * 192) * 4 <= 2 * 72 * 4


@pytest.mark.parametrize(
    ("ranks", "stage", "path", "own"),
    [(1, 2, PATH, {}), (3, 0, "shared", {}), (3, 1, "gloo", {}), (4, 3, PATH, {"shard_size": 2})],
    ids=["alone", "stage0", "gloo", "replicas"],
)
def test_batches_give_plain_pytorchs_numbers(ranks, stage, path, own):
    @on_ranks(ranks)
    def _(rank):
        parts.BATCH_ELEMENTS = 1500
        for optimizer in (muon, NADAM):
            pair = pair_of(config(stage, path=path, own=own, gradient_clipping=0.5), optimizer)
            pair.train(steps=2)
            calls = []
            pair.optimizer.register_step_pre_hook(lambda *_, calls=calls: calls.append("before"))
            pair.optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append("after"))
            pair.train(steps=1)
            assert calls == ["before", "after"]
            if not gpus.CUDA or optimizer is NADAM:
                assert_same_state(pair)


def test_hooks_see_one_step_of_a_class_whose_step_is_decorated():
    @on_ranks(1)
    def _(rank):
        parts.BATCH_ELEMENTS = 1500
        pair, calls = pair_of(config(2), NADAM), []
        optim.NAdam.step = torch.no_grad()(optim.NAdam.step)
        pair.optimizer.register_step_post_hook(lambda *_: calls.append("after"))
        pair.train(steps=1)
        assert calls == ["after"]


def test_muons_state_resumes_whether_or_not_adams_part_is_cut(tmp_path):
    @on_ranks(2)
    def _(rank):
        pair = pair_of(config(3), muon)
        for stage in (0, 2):
            pair.train(steps=1)
            pair.engine.save_checkpoint(tmp_path)
            earlier, pair = pair, pair_of(config(stage), muon)
            pair.engine.load_checkpoint(tmp_path)
            pair.reference, pair.steps = earlier.reference, earlier.steps
        pair.train(steps=1)


def test_a_group_that_turns_to_muon_is_refused():
    @on_ranks(2)
    def _(rank):
        pair = pair_of(config(2), muon)
        pair.optimizer.param_groups[1]["use_muon"] = True
        with pytest.raises(RuntimeError, match=r"the group of .*0\.weight.* now needs whole"):
            step(pair.engine)


@pytest.mark.parametrize("ranks", [1, 2])
def test_state_on_the_disk_comes_in_a_batch_at_a_time(ranks, tmp_path):
    @on_ranks(ranks)
    def _(rank):
        parts.BATCH_ELEMENTS = 1500
        pair = pair_of(on_disk(tmp_path, own={"optimizer_needs": "elements"}), Counting)
        plain, ours = pair.reference.optimizer, pair.engine.basic_optimizer
        schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.7) for each in (plain, ours)]
        seen = []
        ours.failing = lambda: seen.append(
            (state_in_memory(pair), sum(param.numel() for param in members(ours)))
        )
        for _ in range(3):
            pair.train(steps=1)
            assert state_in_memory(pair) == 0
            for scheduler in schedulers:
                scheduler.step()
        largest = max(param.numel() for param in pair.model.parameters()) // ranks + 64
        state, lent = map(max, zip(*seen, strict=True))
        assert len(seen) >= 9 and 0 < state <= 4 * largest and lent <= max(largest, 1500)
        assert (ours.steps, ours.history, ours.by_group.tolist()) == (3, [1, 2, 3], [3, 3])
        assert [group["step"] for group in ours.param_groups] == [3, 3]

        # One rank fails in an early batch. The gradients that have been used are not used again.
        turns = itertools.count()
        ours.failing = lambda: rank == 0 and next(turns) == 1
        with pytest.raises((ValueError, RuntimeError), match="this step fails") as failure:
            step(pair.engine)
        assert "state may have advanced for some" in failure.value.__notes__[0]
        pair.check()
        pair.engine.step()
        assert pair.engine.skipped_steps == 1
        pair.check()


@pytest.mark.parametrize("tier", ["cpu", "nvme"])
@pytest.mark.parametrize("optimizer", [NADAM, muon, Lagging], ids=["elements", "tensors", "model"])
def test_offloaded_state_is_read_written_saved_and_freed(optimizer, tier, tmp_path):
    if tier == "cpu" and not gpus.CUDA:
        pytest.skip("only CUDA tensors are outside the host's memory")

    @on_ranks(2)
    def _(rank):
        parts.BATCH_ELEMENTS = 1500
        swap = tmp_path / "swap"
        settings = on_disk(swap, 3) if tier == "nvme" else config(3, ("cpu", "none"))
        pair = pair_of(settings, optimizer)

        def train():
            pair.train(steps=1)
            assert (state_in_memory(pair) == 0) == (tier == "nvme")

        def tensors():
            """Of the largest matrix, here and in the plain process."""
            ours = pair.optimizer.state[pair.model[4].weight]
            plain = pair.reference.optimizer.state[pair.reference.masters[4]]
            key = max(plain, key=lambda key: torch.as_tensor(plain[key]).numel())
            return ours[key], plain[key]

        train()
        train()
        for tensor in (held := tensors()):
            tensor.mul_(0.5)
        pair.train(steps=1)
        ours, plain = (tensor.clone().cpu() for tensor in held)
        torch.testing.assert_close(ours, plain, atol=pair.tolerance, rtol=0)
        del held, tensor
        train()
        if optimizer is not Lagging:
            pair.optimizer.load_state_dict(copy.deepcopy(pair.optimizer.state_dict()))
            train()
        pair.engine.save_checkpoint(tmp_path)
        step(pair.engine, 7)
        pair.engine.load_checkpoint(tmp_path)
        assert (state_in_memory(pair) == 0) == (tier == "nvme" and optimizer is not Lagging)
        regression(pair.engine, 0)
        assert (state_in_memory(pair) == 0) == (tier == "nvme")
        train()
        assert tier == "cpu" or (swap_files(swap) and not os.listdir(swap))
        pair.engine.destroy()
        assert not swap_files(swap)
        if optimizer is Lagging:
            torch.testing.assert_close(*tensors(), check_device=False)


@pytest.mark.parametrize("optimizer", [NADAM, muon], ids=["elements", "tensors"])
def test_a_save_takes_the_state_from_the_disk_one_parameter_at_a_time(optimizer, tmp_path):
    @on_ranks(2)
    def _(rank):
        swap = tmp_path / "swap"
        pair = pair_of(on_disk(swap, own={"async_save": True}), optimizer)
        pair.train(steps=2)
        seen, write = [], spool._write

        def measured(file, piece):
            seen.append(state_in_memory(pair))
            return write(file, piece)

        with mock.patch.object(spool, "_write", measured):
            pair.engine.save_checkpoint(tmp_path)
        # That is a whole matrix of momentum, or half of each of two moments.
        assert 0 < max(seen) <= 4 * (47 * 59 + 128) and state_in_memory(pair) == 0
        step(pair.engine, 7)  # The save may still be under way.
        pair.engine.load_checkpoint(tmp_path)
        assert str(swap) not in Path("/proc/self/maps").read_text()
        pair.train(steps=1)

        def damaged(file, piece):
            written = write(file, piece)
            file.flush()
            os.pwrite(file.fileno(), b"damage", 0)
            return written

        with (
            mock.patch.object(spool, "_write", damaged if rank == 1 else write),
            pytest.raises((OSError, RuntimeError), match=r"state for the save: .* is damaged"),
        ):
            pair.engine.save_checkpoint(tmp_path)
        pair.train(steps=1)


class Tabled(optim.Optimizer):
    """As in bitsandbytes, its entries share a tensor with an attribute, and it has a state_dict."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.table = torch.tensor([0.5, 0.25], device="cpu")

    def state_dict(self):
        return super().state_dict()

    @torch.no_grad()
    def step(self):
        for param in members(self):
            table = self.state[param].setdefault("table", self.table)
            param.sub_(param.grad, alpha=(table[0] * self.table[1]).item())


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_attribute_that_is_also_in_an_entry_resumes(ranks, tmp_path):
    @on_ranks(ranks)
    def _(rank):
        pair = pair_of(on_disk(tmp_path, own={"optimizer_needs": "tensors"}), Tabled)
        pair.train(steps=1)
        pair.engine.save_checkpoint(tmp_path)
        pair.engine.basic_optimizer.table = torch.zeros(2, device="cpu")
        pair.engine.load_checkpoint(tmp_path)
        pair.train(steps=1)


def test_a_whole_model_optimizer_keeps_its_habits_on_the_disk(tmp_path):
    @on_ranks(1)
    def _(rank):
        pair_of(on_disk(tmp_path), Hoarder).train()
        pair = pair_of(on_disk(tmp_path), Averaging)
        pair.train(steps=2)
        assert state_in_memory(pair) == 0
        for optimizer in (pair.optimizer, pair.reference.optimizer):
            optimizer.eval()
        pair.reference.write(lambda *_: None)
        pair.check()


def test_damaged_state_stops_all_ranks(tmp_path):
    @on_ranks(2)
    def _(rank):
        pair = pair_of(on_disk(tmp_path), muon)
        before = {link.stat().st_ino for link in swap_files(tmp_path) if link.stat().st_size}
        pair.train(steps=1)
        for link in swap_files(tmp_path) if rank == 1 else ():
            if link.stat().st_ino not in before:  # The gradients are in the other file.
                scribble(link)
        dist.barrier()
        with pytest.raises(RuntimeError, match=r"rank 1 cannot read the optimizer state .*damaged"):
            step(pair.engine)


def test_a_plain_loop_keeps_its_gradients_on_the_disk(tmp_path):
    @on_ranks(2)
    def _(rank):
        parts.BATCH_ELEMENTS = 1500
        torch.manual_seed(0)
        plain = wide()
        model, twin = copy.deepcopy(plain), NADAM(plain.parameters())
        disk = {"offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path)}}
        settings = {"zero_optimization": disk, "shardline": config(2)["shardline"]}
        model, optimizer = shardline.shard(model, NADAM(model.parameters()), 2, config=settings)
        for seed in range(2):  # Without `zero_grad`, so the second step has the sum.
            for network, stepper in ((model, optimizer), (plain, twin)):
                regression(network, seed).backward()
                stepper.step()
        for ours, expected in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(ours.detach().clone(), expected, atol=2e-6, rtol=0)
            torch.testing.assert_close(ours.grad.clone(), expected.grad)


@pytest.mark.parametrize("tiers", [("none", "none"), DISK], ids=["device", "disk"])
def test_small_updates_of_bf16_weights_without_masters_add_up(tiers):
    @on_ranks(2)
    def _(rank):
        model = nn.Linear(64, 64, bias=False)
        nn.init.constant_(model.weight, 1.5)
        settings = config(2, tiers, bf16={"enabled": True, "bf16_master_weights_and_grads": True})
        # Each step takes off the rate, which is an eighth of the distance to the next bf16 value.
        optimizer = optim.Adamax(model.parameters(), lr=2**-10)
        engine = shardline.initialize(model=model, optimizer=optimizer, config=settings)[0]
        for _ in range(16):
            engine.backward(engine(randn(0, 1, 64).abs().add(1).bfloat16()).sum())
            engine.step()
        assert 1.5 - model.weight.float().mean().item() == pytest.approx(16 * 2**-10, rel=0.05)
