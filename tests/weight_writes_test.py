"""Writes that differ between ranks are errors, and reads that only look like writes are not."""

import ctypes
import io

import numpy
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from parity import SGD, Pair, regression
from ranks import on_ranks, setups
from torch import nn

import shardline
from shardline._params import write_guard
from shardline._params.handle import ParamHandle
from shardline._util.checksum import condense
from shardline.zero import GatheredParameters


def differs(name):
    return pytest.raises(RuntimeError, match=rf"'{name}' was written differently on rank 1 and on")


def mend(pair):
    with GatheredParameters(pair.model.parameters(), modifier_rank=0), torch.no_grad():
        for param, value in zip(pair.model.parameters(), pair.reference.masters, strict=True):
            param.copy_(value)


@setups(stages=[0, 1], ranks=[2], paths=["copying"], tiers=False, gpu=False)
def test_a_write_that_torch_does_not_count_is_found(setup, tmp_path):
    @on_ranks(setup.ranks, stress=False)
    def _(rank):
        pair = Pair(setup.config())
        engine, weight = pair.engine, pair.model[2].weight
        compared = []
        write_guard.checksums = lambda t, real=write_guard.checksums: compared.append(t) or real(t)
        for _ in range(2):
            engine.backward(regression(engine, 0))
            engine.step()
        assert not compared

        def through_a_kept_alias():
            kept = weight.data
            engine.step()
            return kept

        ways = [lambda: weight.data, lambda: weight.detach().numpy(), lambda: weight[:].t().data]
        ways += [lambda: weight[:].detach().data, lambda: numpy.asarray(weight[:].detach())]
        for take in (*ways, through_a_kept_alias):
            for corner in (0, -1):  # In this rank's shard, and in another's.
                mend(pair)
                engine.step()
                if rank == 1 or take is through_a_kept_alias:
                    take()[corner, corner] += rank
                with differs(r"2\.weight"):
                    engine.backward(regression(engine, 0))
                    engine.step()

        # Nothing but the values shows this one.
        mend(pair)
        engine.step()
        ctypes.c_float.from_address(weight.data_ptr()).value += rank
        for save in (engine.save_checkpoint, engine.save_16bit_model):
            with differs(r"2\.weight"):
                save(tmp_path)
        assert rank or not list(tmp_path.iterdir())


@setups(stages=[3], ranks=[3], paths=["shared", "copying"], tiers=False)
def test_sharded_writes_must_agree(setup, tmp_path):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config())
        engine, weight = pair.engine, pair.model[2].weight
        rows = torch.tensor([rank])
        for write in (
            lambda: nn.functional.embedding(rows, weight, max_norm=0.1),
            lambda: weight.data.add_(rank).mul_(2),  # The second result is alike after a gather.
            lambda: setattr(weight, "data", torch.full((29, 37), float(rank))),
        ):
            write()
            for action in (engine.step, lambda: engine.save_16bit_model(tmp_path)):
                with differs(r"2\.weight"):
                    action()
            mend(pair)
        weight.data.add_(rank)
        weight.data.copy_(pair.reference.masters[2])
        pair.train(steps=1)

        server = dist.new_group([0, 1])
        with GatheredParameters(pair.model.parameters()):
            state = pair.model.state_dict()
            if rank < 2:
                sent = weight.data if rank == 0 else torch.empty_like(weight)
                dist.broadcast(sent, 0, server)
                assert torch.equal(sent, weight)
            if rank == 2:  # A write that is undone is none.
                old, weight.data = weight.data, torch.zeros_like(weight)
                weight.data = old
        if rank == 0:
            file = io.BytesIO()
            torch.save(state, file)
            expected = pair.reference.model.state_dict()
            torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), expected)
            saved = safetensors.torch.load(safetensors.torch.save(state))
            torch.testing.assert_close(saved, expected, check_device=False)
        pair.train(steps=1)
        assert torch.equal(state["2.weight"], weight)

        with GatheredParameters(weight):
            late = weight.data
        late.untyped_storage().fill_(0)
        with pytest.raises(
            RuntimeError, match=r"'2\.weight' was written on rank 0 after the block"
        ):
            engine.step()
        pair.train(steps=1)


class Reversed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(9, 9, bias=False) for _ in range(24))

    def forward(self, x):
        for index in range(24):
            x = self.layers[index ^ 1](x)
        return x.sum()


@setups(stages=[3], ranks=[2], paths=["copying"], tiers=False)
def test_a_run_over_all_weights_gathers_each_once(setup, tmp_path):
    @on_ranks(setup.ranks, stress=False)
    def _(rank):
        model = Reversed()
        params = list(model.parameters())
        engine, *_ = shardline.initialize(model=model, optimizer=SGD(params), config=setup.config())
        for _ in range(2):
            engine.backward(engine(torch.ones(9)))
            engine.step()
        runtime = engine._session.runtime

        def gathers():
            runtime.native.commit_writes()
            entries = runtime.connection.health.latest()
            return max(entry.number for entry in entries if entry.lane == 0)

        before = gathers()
        engine.save_16bit_model(tmp_path)
        assert 0 < gathers() - before <= len(params) + 2

        held, most = set(), []
        acquire, release = ParamHandle.acquire, ParamHandle.release
        ParamHandle.acquire = lambda h: held.add(h) or most.append(len(held)) or acquire(h)
        ParamHandle.release = lambda h: held.discard(h) or release(h)
        plain, scalars = [param.detach().clone() for param in params], torch.arange(24.0).cpu()
        with torch.no_grad():
            for tensors in (params, plain):
                torch._foreach_addcmul_(tensors, tensors, tensors, scalars)
                torch._foreach_mul_(tensors, scalars.tolist())
            torch.testing.assert_close(torch._foreach_norm(params), torch._foreach_norm(plain))
        assert max(most) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_a_devices_checksum_sees_small_changes(dtype):
    values = (torch.arange(3 * 4096 + 5) % 100 + 1).to(dtype)
    changed = [values.clone() for _ in range(5)]
    changed[1][[7, 9]] *= -1
    changed[2][[7, 9]] = values[[9, 7]]
    changed[3][-1] = 0
    changed[4] = values.roll(4096)
    hashes = [tuple(condense(tensor).tolist()) for tensor in (values, *changed)]
    assert hashes[0] == hashes[1]
    assert len(set(hashes)) == len(changed)
    assert len(hashes[0]) < 20
    assert [len(condense(few)) for few in (values[:0], values[1])] == [
        0,
        max(dtype.itemsize // 2, 1),
    ]
