"""torch.ops.shardline, called by hand."""

import pytest
import torch
from parity import Pair, randn
from ranks import on_ranks, setups
from torch._subclasses.fake_tensor import FakeTensorMode

from shardline.utils import safe_get_full_grad

ops = torch.ops.shardline


def gather(param):
    token = param._token
    whole = ops.allgather_param(token, param.numel(), param.dtype, param.device, [])
    return ops.wait_allgather(whole, token).view(param.shape)


@setups(stages=[3], ranks=[2], paths=["shared", "copying"])
def test_a_weight_is_held_until_its_last_user_releases_it(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config())
        weight, expected = pair.model[2].weight, pair.reference.model[2].weight
        ops.prefetch_params_fused([pair.model[0].weight._token, weight._token])
        whole = gather(weight)
        with pytest.raises(RuntimeError, match="not a result of it"):
            ops.release_param(whole.t(), weight._token, 1)
        for last in (False, True):
            copy = whole.clone()
            assert ops.release_param(copy, weight._token, 2).data_ptr() == copy.data_ptr()
            assert torch.equal(copy, expected), last
        with pytest.raises(RuntimeError, match=r"'2.weight' is not gathered"):
            ops.release_param(copy, weight._token, 1)
        with pytest.raises(RuntimeError, match=r"'2.weight' does not have 5 elements"):
            ops.allgather_param(weight._token, 5, weight.dtype, weight.device, [])
        with pytest.raises(RuntimeError, match="belongs to no live engine"):
            ops.wait_allgather(copy, torch.tensor([1], device="cpu"))
        pair.train(steps=1)

        if setup.tiers[1] == "none":
            with pytest.raises(RuntimeError, match=r"needs zero_optimization\.offload_param"):
                ops.offload_parameter(weight._token)
            return
        for move, outside in ((ops.reload_parameter, False), (ops.offload_parameter, True)):
            move(weight._token)
            assert (
                "2.weight" in pair.engine.memory_report()["plan"]["offloaded_weights"]
            ) == outside
            pair.train(steps=1)


@setups(stages=[1, 3], ranks=[2], paths=["copying"], tiers=False)
def test_gradients_go_to_the_engine(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config())
        weight = pair.model[2].weight
        name = weight._token if setup.stage == 3 else weight.detach()
        with pytest.raises(RuntimeError, match="contiguous"):
            ops.reduce_grad(torch.ones(37, 29).t(), name)
        pair.engine.backward(pair.engine(randn(0, 1, 13)).sum() * 0)
        session = pair.engine._session
        session.runtime.port.open_pass([2])
        session.passes._begin()
        ops.reduce_grad(torch.full(weight.shape, rank + 1.0), name)
        ops.end_backward(name)
        assert torch.equal(safe_get_full_grad(weight), torch.full(weight.shape, 1.5))


@setups(stages=[2], ranks=[1], paths=["copying"])
def test_activations_go_and_come_back(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(compile={"deepcompile": True, "offload_activation": True}))
        port, value = pair.engine._session.runtime.port, randn(0, 70, 301).bfloat16()
        ticket = ops.wait_offload(ops.offload_tensor(value, port.register_port()))
        assert (ticket.shape, ticket.untyped_storage().nbytes()) == (value.shape, 8)
        back = ops.wait_reload(ops.reload_tensor(ticket, value.dtype, value.device), ticket)
        assert torch.equal(back, value)
        offloads = setup.path == "gpu" or setup.tiers[0] == "nvme"
        assert (back.data_ptr() != value.data_ptr()) == offloads
        skewed = ops.offload_tensor(value.view(-1)[1:], port.register_port())
        back = ops.wait_reload(ops.reload_tensor(skewed, value.dtype, value.device), skewed)
        assert torch.equal(back, value.view(-1)[1:])
        assert back.data_ptr() % 16 == 0  # Inductor's kernels for GPUs count on it.
        leaf = torch.zeros((), requires_grad=True)
        leaf.register_hook(lambda _: ops.free_tensors([ticket], []))
        leaf.backward(retain_graph=True)
        ops.wait_offload(ticket)
        leaf.backward()
        with pytest.raises(RuntimeError, match="has been freed"):
            ops.reload_tensor(ticket, value.dtype, value.device)


@pytest.mark.cpu_only
def test_schemas_declare_what_is_returned_and_meta_agrees():
    for name in ("wait_allgather", "release_param", "wait_offload", "wait_reload"):
        schema = getattr(ops, name).default._schema
        assert schema.returns[0].alias_info.before_set == schema.arguments[0].alias_info.before_set
    token = torch.zeros(1, dtype=torch.int64, device="meta")
    whole = ops.allgather_param(token, 6, torch.half, torch.device("meta"), [])
    assert (whole.shape, whole.dtype) == ((6,), torch.half)
    with FakeTensorMode():
        value = torch.empty(3, 4).t()
        same = ops.release_param(value, torch.zeros(1), 1)
        assert same.stride() == value.stride()
        assert same.untyped_storage()._cdata == value.untyped_storage()._cdata
        assert ops.reduce_grad(value, value) is None
