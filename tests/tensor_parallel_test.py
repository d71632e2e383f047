"""Models with DTensor parameters train as the unsplit model does in one plain process."""

import copy
import functools
import io
import math
from unittest import mock

import gpus
import mesh_parity as parity
import pytest
import tensor_models as models
import torch
from mesh_parity import TinyModel, config_of, mesh_of, token_loss
from parity import ADAMW
from ranks import Setup, on_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm
from torch.utils.checkpoint import checkpoint

import shardline
from shardline import utils
from shardline._params.handle import find_handle
from shardline._plain.loop import find_loop
from shardline._util.logging import logger

PATH = "gpu" if gpus.MODE else "copying"
RMSPROP = functools.partial(torch.optim.RMSprop, lr=0.01, eps=1e-2, momentum=0.5)
ADAGRAD = functools.partial(torch.optim.Adagrad, lr=0.01, initial_accumulator_value=0.1)
close = functools.partial(torch.testing.assert_close, atol=2e-6, rtol=1e-5)


def setup_of(stage, tiers=("none", "none"), path=PATH):
    return Setup(stage, 4, path, tiers)


def sharded(model, stage, make_optimizer=ADAMW, **extra):
    optimizer = make_optimizer(list(model.parameters()))
    config = config_of(setup_of(stage), "shard", **extra)
    return shardline.shard(model, optimizer, config=config)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def _check_training(mesh):
    sample, expected = mesh["dp"].get_local_rank(), parity.plain_run(2)
    on_disk = ("nvme", "nvme")
    for split, setup, route, given in (
        (models.with_plain_norms, setup_of(0), "initialize", None),
        (models.by_sequence, setup_of(1), "shard", mesh),
        (models.with_plain_norms, setup_of(2), "shard", mesh["dp"]),
        (
            models.with_plain_norms,
            setup_of(3, path=PATH.replace("copying", "shared")),
            "shard",
            None,
        ),
        (models.by_sequence, setup_of(3, on_disk), "initialize", mesh["dp"]),
    ):
        model = split(mesh["tp"])
        params = list(model.parameters())
        norms, _ = parity.train(model, route, config_of(setup, route), sample, given)
        parity.assert_same_run(model, norms, expected)
        assert all(a is b for a, b in zip(params, model.parameters(), strict=True))

    model, config = (
        models.by_sequence(mesh["tp"], split_logits=True),
        config_of(setup_of(3), "shard"),
    )
    with loss_parallel():
        norms, _ = parity.train(model, "shard", config, sample, loss_of=models.split_loss)
    parity.assert_same_run(model, norms, expected)

    for stage, make in ((0, ADAGRAD), (3, RMSPROP)):
        model, config = models.with_plain_norms(mesh["tp"]), config_of(setup_of(stage), "shard")
        norms, optimizer = parity.train(model, "shard", config, sample, make_optimizer=make)
        parity.assert_same_run(model, norms, parity.plain_run(2, make_optimizer=make))
        state = optimizer.state[weight := model.layers[0].up.weight]
        assert {whole(value).shape for value in state.values()} == {(), weight.shape}


def test_bf16_and_packed_empty_and_marked_shards():
    @on_ranks(4)
    def _(rank):
        # torch caches a split embedding's mask by its shape, so a process can have only one dtype.
        model = models.by_sequence(mesh_of(dp=2, tp=2)["tp"])
        config = config_of(setup_of(3), "initialize", bf16={"enabled": True})
        norms, _ = parity.train(model, "initialize", config, rank // 2)
        assert {param.dtype for param in model.parameters()} == {torch.bfloat16}
        # Each rank rounds its term of a sum to bf16, which one process does not.
        parity.assert_same_run(model, norms, parity.plain_run(2, bf16=True), tolerance=2**-8)

        mesh = mesh_of(dp=1, tp=4)["tp"]
        narrow = functools.partial(TinyModel, models.NarrowBlock)
        for route in ("shard", "initialize"):
            model = models.with_plain_norms(mesh, narrow)
            assert len(model.layers[0].up.weight.to_local()) == (2, 2, 1, 0)[rank]
            if route == "shard":
                norms = parity.run_loop(*sharded(model, 3), 0, overflows=rank == 0)
            else:  # The last rank's overflow reaches only its copies, which are not in the norm.
                norms, _ = parity.train(model, route, config_of(setup_of(1), route), 0)
            parity.assert_same_run(model, norms, parity.plain_run(1, narrow))
            assert all(param.grad is None for param in model.parameters())

        expected = parity.plain_run(1, models.gated_model)
        for marked in (False, True):
            model, config = models.packed(mesh, marked), config_of(setup_of(3), "initialize")
            norms, _ = parity.train(model, "initialize", config, 0, mesh)
            masters = dict(expected[0])
            for name, param in model.layers.named_parameters("layers"):
                region = find_handle(id(param)).region
                own = param.detach().clone() if marked else param.to_local().detach().clone()
                close(own, region.cut(masters[name]))
                masters[name] = region.cut(masters[name]) if marked else masters[name]
            parity.assert_same_run(model, norms, (masters, expected[1]))


def _step_beside_plain(mesh, stage, split=models.with_plain_norms):
    """Returns a sharded and a plain model with their optimizers, and gradients of a second step."""
    model, optimizer = sharded(split(mesh["tp"]), stage)
    plain = models.fresh()
    theirs = ADAMW(plain.parameters())
    for step in range(2):
        for each in (optimizer, theirs) if step else ():
            each.step()
            each.zero_grad()
        token_loss(model, 10 * step + mesh["dp"].get_local_rank()).backward()
        for sample in range(2):
            (token_loss(plain, 10 * step + sample) / 2).backward()
    return model, optimizer, plain, theirs


def _assert_same(model, plain, of=lambda param: param):
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        close(whole(of(ours)), of(theirs).detach())


def _gradient(param):
    return param.grad


def _check_gradients_state_and_weights(rank, mesh, stage):
    model, optimizer, plain, theirs = _step_beside_plain(mesh, stage)
    weight, twin = model.layers[0].down.weight, plain.layers[0].down.weight
    assert isinstance(weight.grad, DTensor) and weight.grad.placements == (Shard(1),)
    _assert_same(model, plain, _gradient)
    close(whole(weight.grad.norm()), twin.grad.norm())
    close(utils.safe_get_full_grad(weight), twin.grad)
    assert type(copy.deepcopy(weight.grad)) is DTensor
    for order, foreach in ((2, False), (1, None), (math.inf, None)):
        norms = [
            get_total_norm([p.grad for p in each.parameters()], order, foreach=foreach)
            for each in (model, plain)
        ]
        close(*norms)

    for each, param in ((model, weight), (plain, twin)):
        param.grad = param.grad * 3
        each.layers[1].up.bias.grad /= 2
        clip_grad_norm_(each.parameters(), 0.3)
        clip_grad_value_(each.parameters(), 0.01)
    _assert_same(model, plain, _gradient)
    kept = weight.grad
    utils.safe_set_full_grad(model.layers[1].up.weight, -plain.layers[1].up.weight.grad)
    plain.layers[1].up.weight.grad.neg_()

    state, expected = optimizer.state[weight], theirs.state[twin]
    close(state["exp_avg"].full_tensor(), expected["exp_avg"])
    close(utils.safe_get_full_optimizer_state(weight, "exp_avg_sq"), expected["exp_avg_sq"])
    for each in (state, expected):
        each["exp_avg"].mul_(2)
        each["exp_avg_sq"] = torch.full_like(each["exp_avg_sq"], 0.25)
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    optimizer.load_state_dict(torch.load(file, weights_only=False))

    model.to(models.DEVICE)  # It swaps the tensor inside each DTensor.
    with torch.no_grad():
        for param in (weight, twin):
            param.mul_(0.5)
            param.data.add_(0.01)
    with shardline.zero.GatheredParameters(model.parameters(), modifier_rank=3):
        if mesh["dp"].get_local_rank() == 1:
            model.layers[0].up.weight.data.fill_(0.1)
        if rank == 3:
            model.embed.weight.data.mul_(0.5)
    plain.layers[0].up.weight.data.fill_(0.1)
    plain.embed.weight.data.mul_(0.5)
    before = twin.grad.clone()
    for each in (optimizer, theirs):
        each.step()
        each.zero_grad()
    _assert_same(model, plain)
    close(kept.full_tensor(), before)

    saved = {name: value.clone() for name, value in model.state_dict().items()}
    utils.safe_set_full_fp32_param(weight, torch.ones_like(twin))
    assert whole(weight).eq(1).all()
    with pytest.raises(ValueError, match=r"'layers.0.down.weight' has the shape \[14, 37\]"):
        utils.safe_set_full_fp32_param(weight, torch.ones(14, 19))
    model.load_state_dict(saved)
    _assert_same(model, plain)
    token_loss(model, 5).backward()
    token_loss(plain, 5).backward()
    _assert_same(model, plain, _gradient)

    weight.data.add_(mesh["dp"].get_local_rank())
    with pytest.raises(RuntimeError, match=r"'layers.0.down.weight' was written differently"):
        optimizer.step()


def _check_one_mesh_and_freed_weights(mesh):
    model, optimizer, plain, _ = _step_beside_plain(mesh, 3, models.by_sequence)
    assert model.layers[0].norm.weight.grad.placements == (Replicate(),)
    norm = clip_grad_norm_(model.parameters(), 0.1)
    close(norm.full_tensor(), clip_grad_norm_(plain.parameters(), 0.1))
    optimizer.step()

    handles = [find_handle(id(layer.up.weight)) for layer in model.layers]
    saved = []
    with (
        torch.autocast(models.DEVICE, torch.bfloat16),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        loss = token_loss(model, 0)
    weights = [t._local_tensor for t in saved if isinstance(t, DTensor) and t.shape == (14, 37)]
    assert len(weights) >= len(handles)
    assert all(local._binding.memory is None for local in weights)
    loss.backward()
    assert all(h.sharded and h.binding.memory is None for h in handles)


def _check_an_overflow_in_one_shard(rank, mesh):
    sample = mesh["dp"].get_local_rank()

    def spoil(model):
        bad = math.inf if rank == 3 else 1
        return model.layers[0].up.weight.register_hook(lambda gradient: gradient * bad)

    model, optimizer = sharded(models.with_plain_norms(mesh["tp"]), 2)
    scaler = torch.amp.GradScaler(models.DEVICE, init_scale=8)
    with spoil(model):
        scaler.scale(token_loss(model, sample)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 4
    _assert_same(model, models.fresh())

    marked = nn.ParameterDict({"w": nn.Parameter(torch.ones(4))})  # As Megatron's layers have it.
    marked["w"].tensor_model_parallel, marked["w"].partition_dim = True, 0
    optimizer = ADAMW(marked.parameters())
    shardline.shard(marked, optimizer, mesh=mesh, config=config_of(setup_of(2), "shard"))
    scaler.scale(marked["w"].sum() * (math.inf if rank == 3 else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2 and marked["w"].tolist() == [1] * 4

    model = models.with_plain_norms(mesh["tp"])
    fp16 = {"enabled": True, "initial_scale_power": 4, "hysteresis": 1}
    config = setup_of(3).config(fp16=fp16)
    engine, *_ = shardline.initialize(
        model=model, optimizer=ADAMW(model.parameters()), config=config
    )
    with spoil(model):
        engine.backward(token_loss(engine, sample))
    engine.step()
    assert (engine.skipped_steps, engine.optimizer.loss_scale) == (1, 8)
    engine.backward(token_loss(engine, sample))
    engine.step()
    plain = models.fresh()
    sum(token_loss(plain, each) / 2 for each in range(2)).backward()
    expected = get_total_norm([param.grad for param in plain.parameters()]).item()
    assert engine.get_global_grad_norm() == pytest.approx(expected, rel=2**-8)


def test_compiled_and_recomputed_layers_train_alike():
    @on_ranks(2)
    def _(rank):
        mesh, expected = mesh_of(dp=1, tp=2)["tp"], parity.plain_run(1)
        for compiled in (False, True):
            model = models.with_plain_norms(mesh)
            for layer in () if compiled else model.layers:
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
            config = config_of(Setup(3, 2, PATH), "shard")
            model, optimizer = shardline.shard(model, ADAMW(model.parameters()), config=config)
            if compiled:
                model.compile(backend="aot_eager")
            parity.assert_same_run(model, parity.run_loop(model, optimizer, 0, True), expected)


def test_experts_are_written_by_their_own_ranks():
    @on_ranks(2)
    def _(rank):
        mesh, ones = mesh_of(dp=1, ep=2)["ep"], torch.ones(4, 3, device=models.DEVICE)
        model = nn.ParameterDict({"w": nn.Parameter(distribute_tensor(ones, mesh, [Shard(0)]))})
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        shardline.shard(model, optimizer, mesh=mesh, config=config_of(Setup(1, 2, PATH), "shard"))
        with pytest.raises(ValueError, match="different experts in 'w'"):
            shardline.zero.GatheredParameters(model["w"], modifier_rank=0)
        model["w"].data.to_local().add_(rank)
        model["w"].to_local().sum().backward()
        optimizer.step()
        assert model["w"].full_tensor()[:, 0].tolist() == [0.5, 0.5, 1.5, 1.5]


def _check_what_cannot_work_is_named(rank, mesh):
    model, optimizer = sharded(models.by_sequence(mesh["tp"], norms=False), 2)
    token_loss(model, mesh["dp"].get_local_rank()).backward()
    with pytest.raises(RuntimeError, match=r"'layers.1.norm.\w+' is not split over the tensor"):
        optimizer.step()
    model.layers[0].norm.bias.data.add_(rank % 2)
    with mock.patch.object(logger, "warning") as warning:
        find_loop(model).session.settle_weights()
    named = [call.args[-1] for call in warning.call_args_list]
    assert named == ["'layers.0.norm.bias'"] * (rank == 1)  # Rank 3's shard of it is empty.
    find_loop(model).close()

    model, optimizer = sharded(models.with_plain_norms(mesh["tp"]), 2)
    token_loss(model, mesh["dp"].get_local_rank()).backward()
    optimizer.param_groups[0]["lr"] *= 1 + rank % 2
    with pytest.raises(RuntimeError, match="settings of rank 1 differ from those of rank 0"):
        optimizer.step()
    _assert_same(model, models.fresh())
    find_loop(model).close()

    def refused(match, model, mesh=None, make_optimizer=ADAMW, **extra):
        config = config_of(setup_of(3), "shard", **extra)
        with pytest.raises(ValueError, match=match):
            shardline.shard(model, make_optimizer(model.parameters()), mesh=mesh, config=config)

    split = models.with_plain_norms(mesh["tp"])
    refused("Adafactor may need whole tensors.*'layers.0.up", split, None, torch.optim.Adafactor)
    refused("cannot be used with DTensors", split, compile={"deepcompile": True})
    refused("2 tensor ranks, but no parameter is split", models.fresh(), mesh)
    if rank % 2:
        split.layers[0].norm.bias.requires_grad_(False)
    refused("'layers.0.norm.bias'.*trainable.*frozen", split)

    def holding(tensor):
        return nn.ParameterDict({"w": nn.Parameter(tensor)})

    ones = torch.ones(5, 2, device=models.DEVICE)
    refused("'w' has the placements", holding(DTensor.from_local(ones, mesh["tp"], [Partial()])))
    experts = mesh_of(dp=2, ep=2)
    uneven = holding(distribute_tensor(ones, experts["ep"], [Shard(0)]))
    refused("'w' has 5 experts.*2 ranks cannot share evenly", uneven, experts)
    marked = holding(ones)
    marked["w"].tensor_model_parallel = True
    refused("'w' is marked as split.*partition_dim", marked, mesh)
    marked["w"].allreduce = False
    refused("'w' is marked as one rank's expert", marked, experts)
    fsdp = fully_shard(nn.Linear(4, 4, device=models.DEVICE), mesh=mesh["dp"])
    refused("fully_shard has taken the FSDPLinear", fsdp, mesh["dp"])


def test_two_by_two_ranks():
    """In one start of the ranks, since DTensor takes seconds to learn a model's operators."""

    @on_ranks(4)
    def _(rank):
        mesh = mesh_of(dp=2, tp=2)
        _check_training(mesh)
        for stage in (1, 3):
            _check_gradients_state_and_weights(rank, mesh, stage)
        _check_one_mesh_and_freed_weights(mesh)
        _check_an_overflow_in_one_shard(rank, mesh)
        _check_what_cannot_work_is_named(rank, mesh)
