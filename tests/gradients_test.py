"""`param.grad` between `backward` and `step`: reading it, changing it, and hooks."""

import copy
import io

import pytest
import torch
from parity import ADAMW, SGD, Experts, Pair, mlp, randn, regression
from ranks import Setup, on_ranks, setups
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint
from twins import Twins, gradients, weights

import shardline
from shardline.utils import safe_get_full_grad

FEW = setups(stages=(1, 3), ranks=(3,), paths=["copying"], tiers=False)


def clip_norms(model):
    return [
        clip_grad_norm_(model.parameters(), 0.3),
        clip_grad_norm_(model.parameters(), 0.05, norm_type="inf", foreach=False),
        clip_grad_norm_(model[0].parameters(), 0.5, norm_type=1, error_if_nonfinite=True),
    ]


def clip_values(model):
    clip_grad_value_(model.parameters(), 0.01)


def read(model):
    g = model[2].weight.grad
    saved = io.BytesIO()
    torch.save(g, saved)
    saved.seek(0)
    return (
        (
            g.shape,
            g.equal(g * 1),
            g.norm(),
            g.data.norm(3),
            g.norm(0),
            g.abs().max(),
            g.min(),
            g.mean(),
        ),
        ((g**2).sum(), g.isnan().any(), (g > -9).all(), g.count_nonzero(), g.double().sum()),
        (
            g.norm(dim=0),
            g[3],
            g.t() @ g,
            g.std(),
            g.view(-1)[5].item(),
            g.tolist(),
            g.numpy(force=True),
        ),
        (torch.cat([p.grad.flatten() for p in model.parameters()]), (g * model[2].weight).sum()),
        (copy.deepcopy(g), torch.load(saved), torch.zeros_like(g), g.cpu(), torch.max(g, -g)),
    )


def write_in_place(model):
    a, b, c = (model[i] for i in (0, 2, 4))
    a.weight.grad.mul_(randn(1, 13)).add_(a.weight.data, alpha=0.01)
    a.bias.grad.zero_()
    b.weight.grad[3:7, ::2] = 0.5
    b.weight.grad.data.t()[1].neg_()
    b.bias.grad[b.bias.grad > 0] *= 2
    c.weight.grad += 0.01 * torch.randn_like(c.weight.grad)
    c.bias.grad.normal_()
    torch.div(a.weight.grad, 3, out=a.weight.grad)
    torch._foreach_mul_([a.weight.grad, b.weight.grad], [2.0, 0.5])


def assign(model):
    a, b, c = (model[i] for i in (0, 2, 4))
    a.weight.grad = a.weight.grad / 2
    a.bias.grad = randn(2, 37)
    b.weight.grad = b.weight.grad - b.weight.grad.mean(0)
    old, c.weight.grad.data = c.weight.grad.data, randn(3, 3, 29)
    model.to(old.device)
    return old


def drop(model):
    model[0].zero_grad()
    model[2].bias.grad = None
    model[4].zero_grad(set_to_none=False)


def clamp(param):
    param.grad = param.grad.clamp(-0.01, 0.01)


@setups(paths=["copying", "gloo"])
def test_what_users_do_between_backward_and_step(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        twins = Twins(setup.config(gradient_accumulation_steps=2), make_optimizer=ADAMW)
        for code in (read, clip_norms, write_in_place, clip_values, assign, drop):
            twins.train(code)
        for code in (assign, drop):
            twins.train(code, backward=torch.Tensor.backward)
        assert all(gradient is None for gradient in gradients(twins.model).values())


@FEW
def test_gradients_that_are_kept_keep_their_values(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        twins, kept = Twins(setup.config(), make_optimizer=torch.optim.RMSprop), {}

        def keep(model):
            kept[model] = [model[0].weight.grad, model[2].weight.grad.data[2], model[4].bias.grad]
            kept[model].append(model[2].bias.grad.abs())
            model[4].bias.grad = None

        twins.train(keep)
        twins.backward()
        twins.both(kept.get)

        def combine_two_losses(model):
            kept[model] = [param.grad for param in model.parameters()]
            model.zero_grad()

        twins.both(combine_two_losses)
        twins.backward()
        twins.both(lambda m: [p.grad.sub_(g) for p, g in zip(m.parameters(), kept[m], strict=True)])
        twins.step()

        # Holding one is no collective, even where the ranks have yet to reduce.
        twins = Twins(setup.config(gradient_accumulation_steps=2))
        twins.backward()
        held = twins.model[0].weight.grad if rank == 0 else None
        twins.both(lambda model: model.zero_grad())
        twins.step()
        twins.train()
        if rank == 0 and setup.stage == 1:
            with pytest.raises(RuntimeError, match=r"'0.weight' was dropped .* `.clone\(\)`"):
                held.sum()


@FEW
def test_each_rank_assigns_its_own_gradients(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        twins = Twins(setup.config())
        sum(regression(twins.plain, seed) for seed in range(6)).div(3).backward()
        params = list(twins.model.parameters())
        for seed in (rank, rank + 3):
            own = torch.autograd.grad(regression(twins.engine, seed), params)
            for param, gradient in zip(params, own, strict=True):
                if param.grad is None:
                    param.grad = gradient
                else:
                    param.grad += gradient
        twins.both(lambda model: clip_grad_norm_(model[:3].parameters(), 0.1))
        twins.step()

        with pytest.raises(RuntimeError, match=r"'4.bias' .* backward\(create_graph=True\)"):
            regression(twins.engine, 0).backward(create_graph=True)


@FEW
def test_hooks(setup):
    def attach(model):
        seen = model.seen = []
        first = model[0].weight
        first.register_hook(lambda gradient: gradient * (3 if first.grad is None else 2))
        model[0].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.norm()))
        model[2].weight.register_post_accumulate_grad_hook(clamp)
        model[2].bias.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
        model[4].bias.register_post_accumulate_grad_hook(clamp).remove()
        model[4].register_full_backward_hook(lambda _, into, __: (into[0] * 0.5,))
        model.node = torch.autograd.graph.get_gradient_edge(model[4].weight).node
        model.node.register_hook(lambda *_: clamp(model[4].weight))

    @on_ranks(setup.ranks)
    def _(rank):
        twins = Twins(setup.config(gradient_accumulation_steps=2))
        twins.both(attach)
        twins.train(lambda model: model.seen, windows=2)
        twins.train(lambda model: model.seen, backward=torch.Tensor.backward)
        assert len(twins.model.seen) == 6

        # A hook from before initialize, and one whose engine is gone.
        model, seen = mlp(), []
        model[0].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        optimizer = SGD(model.parameters())
        engine = shardline.initialize(model=model, optimizer=optimizer, config=setup.config())[0]
        engine.backward(regression(engine, rank))
        torch.testing.assert_close(seen, [safe_get_full_grad(model[0].bias)])
        engine.destroy()
        assert model[0].bias.grad is None
        regression(model, rank).backward()
        assert len(seen) == 2


@FEW
def test_autograd_grad_and_recomputation_leave_the_sum_alone(setup):
    def loss_of(model, seed):
        model = getattr(model, "module", model)
        hidden = model[:2](randn(seed, 4, 13))
        both = [checkpoint(model[2:], hidden * k, use_reentrant=True) for k in (1, 2)]
        return sum(both).square().mean()

    def probe(model):
        torch.autograd.grad(regression(model, 0), list(model.parameters()))

    @on_ranks(setup.ranks)
    def _(rank):
        twins = Twins(setup.config(gradient_accumulation_steps=2), loss_of=loss_of)
        twins.train(probe)
        twins.train(clip_norms, backward=torch.Tensor.backward)


@setups(stages=(1, 2), ranks=(2,), paths=["gloo"], tiers=False)
def test_ranks_that_use_different_experts(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        twins = Twins(setup.config(), Experts, ADAMW, loss_of=lambda model, seed: model(seed))
        twins.train(lambda model: clip_grad_norm_(model.parameters(), 0.1), windows=2)

        # With hooks, accumulation, and the expert of rank 1 outside the optimizer.
        config = setup.config(gradient_accumulation_steps=2)
        twins = Twins(config, Experts, lambda p: SGD(p[:6]), lambda model, seed: model(seed))
        for param in (*twins.model.parameters(), *twins.plain.parameters()):
            param.register_post_accumulate_grad_hook(clamp)
        twins.train(gradients)


@FEW
def test_parameters_outside_the_optimizer(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        config = setup.config(gradient_accumulation_steps=2)
        twins = Twins(config, make_optimizer=lambda params: SGD(params[:4]))
        second = {model: ADAMW(model[4].parameters()) for model in (twins.model, twins.plain)}
        for _ in range(2):
            twins.train(clip_norms)
            twins.optimizer.zero_grad()
            twins.both(lambda model: second[model].step() or second[model].zero_grad())

        twins.backward()
        twins.engine.destroy()
        regression(twins.model, 0).backward()
        assert {type(gradient) for gradient in gradients(twins.model).values()} == {torch.Tensor}

        model = mlp()
        config = setup.config(fp16={"enabled": True, "initial_scale_power": 8})
        engine = shardline.initialize(model=model, optimizer=SGD([model[0].bias]), config=config)[0]
        with model[4].bias.register_hook(lambda gradient: gradient / rank):
            engine.backward(regression(engine, 0))
        engine.step()
        assert not engine.was_step_applied() and model[4].bias.grad is None

        temperature = nn.Parameter(torch.tensor(2.0))
        for backward in (engine.backward, lambda loss: engine.scale(loss).backward()):
            backward(temperature * (loss := regression(engine, 0)))
        torch.testing.assert_close(temperature.grad, 2 * loss.detach())
        engine.step()

        # Its gradient alone overflows, on one rank, until the scale has come down.
        temperature = nn.Parameter(torch.tensor(1.0, dtype=torch.float16))
        for backward in (engine.backward, lambda loss: engine.scale(loss).backward()):
            slope, applied = 2**17 / engine.optimizer.loss_scale if rank == 1 else 1.0, []
            for _ in range(4):
                temperature.grad = None
                backward(regression(engine, 0) + slope * temperature.float())
                engine.step()
                applied.append(engine.was_step_applied())
                assert temperature.grad == (slope if applied[-1] or rank != 1 else 0)
            assert not applied[0] and applied[-1]

        # An overflow goes with the gradients that are dropped.
        with (
            temperature.register_post_accumulate_grad_hook(lambda _: 1 / 0),
            pytest.raises(ZeroDivisionError),
        ):
            engine.backward(torch.inf * temperature.float())
        engine.zero_grad()
        engine.backward(regression(engine, 0))
        engine.step()
        assert engine.was_step_applied()


@pytest.mark.parametrize("setup", [Setup(2, 1, "copying"), Setup(3, 2, "copying")], ids=str)
def test_a_write_to_an_assigned_tensor_counts_or_raises(setup):
    @on_ranks(setup.ranks, stress=False)
    def _(rank):
        twins = Twins(setup.config())
        engine, weight = twins.engine, twins.model[0].weight

        def assign_and_reuse(model):
            param = model[0].weight
            param.grad = first = torch.ones_like(param, requires_grad=False)
            first.mul_(2)
            norm = param.grad.norm()
            param.grad = first.clone()
            first.zero_()
            return norm

        twins.train(assign_and_reuse)
        takers = [lambda: engine.backward(regression(engine, 0))]
        takers += [lambda: weight.grad.norm(1)] * (setup.ranks > 1)
        for take in takers:
            weight.grad = given = torch.ones_like(weight, requires_grad=False)
            take()
            given.zero_()
            with pytest.raises(RuntimeError, match=r"gradient of '0.weight' was written after"):
                engine.step()
            engine.zero_grad()
            twins.train()

        for backward in (engine.backward, torch.Tensor.backward):
            weight.grad = torch.zeros(2, *weight.shape)[1]
            with pytest.raises(RuntimeError, match=r"'0.weight' is a view of a buffer of zeros"):
                backward(regression(engine, 0))
            engine.zero_grad()
            twins.train()


@FEW
def test_gradients_that_are_kept_and_zeroed_stay_the_gradients(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        twins, kept = Twins(setup.config()), {}

        def halve(model):
            own = kept.setdefault(model, [param.grad for param in model.parameters()])
            torch._foreach_mul_(own, 0.5)
            return own

        for _ in range(3):
            twins.backward()
            twins.both(halve)
            twins.plain_optimizer.step()
            twins.engine.step()
            twins.both(kept.get)
            twins.both(lambda model: twins.optimizer_of(model).zero_grad(set_to_none=False))
            twins.both(kept.get)
            twins.both(weights)


@FEW
def test_zeros_that_are_kept_and_a_layer_that_is_added(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        def loss_of(model, seed):
            return regression(model, seed) if seed < 200 else model.get_submodule("0").bias.sum()

        twins = Twins(setup.config(), make_optimizer=ADAMW)
        twins.loss_of = lambda model, seed: loss_of(getattr(model, "module", model), seed)
        for _ in range(3):
            twins.backward()
            twins.plain_optimizer.step()
            twins.engine.step()
            twins.both(lambda model: twins.optimizer_of(model).zero_grad(set_to_none=False))
            twins.both(weights)

        twins.model.append(nn.Linear(3, 3))
        second = SGD(twins.model[-1].parameters())
        with pytest.raises(RuntimeError, match="which was added after initialize, was written"):
            for _ in range(2):
                twins.engine.backward(regression(twins.engine, rank))
                twins.engine.step()
                second.step()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@FEW
def test_16_bit_gradients_are_unscaled_and_exact(setup, precision):
    @on_ranks(setup.ranks)
    def _(rank):
        options = {"enabled": True} | ({"initial_scale_power": 8} if precision == "fp16" else {})
        pair = Pair(setup.config(**{precision: options}))
        pair.reference_backward(regression)
        pair.engine.backward(regression(pair.engine, pair.seed(rank)))
        param, master = pair.model[2].weight, pair.reference.masters[2]
        assert param.grad.dtype == (param.grad * 2).dtype == param.grad[0].clone().dtype
        assert param.grad.dtype == param.dtype
        for gradient in (param.grad, master.grad):
            gradient[0] = 0
        torch.testing.assert_close(param.grad.float().clone(), master.grad)
        norms = [
            clip_grad_norm_(p, 0.01) for p in (pair.model.parameters(), pair.reference.masters)
        ]
        torch.testing.assert_close(*norms)
        pair.engine.step()
        pair.reference_step()

        repairs = [
            lambda param: param.grad.nan_to_num_().clamp_(-1, 1),
            lambda param: setattr(param, "grad", param.grad.nan_to_num().clamp(-1, 1)),
            lambda param: setattr(param, "grad", param.grad.clone().nan_to_num().clamp(-1, 1)),
        ]
        for repair in repairs if precision == "fp16" else ():
            pair.engine.backward(1e9 * regression(pair.engine, 0))
            for param in pair.model.parameters():
                repair(param)
            pair.engine.step()
            assert not pair.engine.was_step_applied()


@setups(stages=(0, 3), ranks=(3,), paths=["copying"], tiers=False)
def test_ranks_that_change_a_gradient_differently(setup):
    changes = [
        lambda param, rank: param.grad.mul_(rank + 1),
        lambda param, rank: param.grad.add_(randn(rank, 37)),
        lambda param, rank: param.grad[0].fill_(rank),
        lambda param, rank: rank == 2 and param.grad.zero_(),
        lambda param, rank: rank == 1 and setattr(param, "grad", None),
        lambda param, rank: setattr(param, "grad", param.grad * rank),
    ]

    @on_ranks(setup.ranks)
    def _(rank):
        twins = Twins(setup.config())
        for change in changes:
            twins.engine.backward(regression(twins.engine, rank))
            change(twins.model[2].weight, rank)
            with pytest.raises(
                RuntimeError, match=r"gradient of '2.weight' was written differently"
            ):
                twins.engine.step()
            twins.engine.zero_grad()
        twins.train()

        twins.backward()
        for misuse in (torch.distributed.all_reduce, torch.from_dlpack, torch.Tensor.t_):
            with pytest.raises(RuntimeError, match=r"the gradient of '0.weight' is sharded"):
                misuse(twins.model[0].weight.grad)
        if setup.stage > 0:
            with pytest.raises(RuntimeError, match=r"computed from the gradient of '0.weight'"):
                (twins.model[0].weight.grad + rank).clone()
                twins.engine.step()  # A GPU's error may come from a later call.


class Counted:
    """Stands in for the native engine, and counts the calls that involve other ranks."""

    def __init__(self, native):
        self.native, self.calls = native, []

    def __getattr__(self, name):
        self.calls += [name] * (name in ("exchange", "gather", "sum", "settle_gradients"))
        return getattr(self.native, name)


@FEW
def test_clipping_takes_one_exchange_and_no_gather(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        twins = Twins(setup.config())
        twins.backward()
        session = twins.engine._session
        counted = session.runtime.native = Counted(session.runtime.native)
        for handle in session.handles:
            handle.native = counted
        clip_grad_norm_(twins.model.parameters(), 0.1)
        clip_grad_value_(twins.model.parameters(), 0.1)
        assert counted.calls == ["exchange"]
        (twins.model[0].weight.grad.float().abs() ** 2).sum()
        assert counted.calls == ["exchange"] * 2


def test_reproducible_mode_clips_to_the_same_bits_on_any_stage():
    @on_ranks(2)
    def _(rank):
        results = []
        for stage in (0, 2):
            config = {"train_batch_size": 4, "gradient_accumulation_steps": 2}
            config |= {"gradient_clipping": 0, "zero_optimization": {"stage": stage}}
            twins = Twins(config | {"shardline": {"reproducible": True}})
            for code in (clip_norms, assign):
                twins.train(code)
            results.append(nn.utils.parameters_to_vector(twins.model.parameters()))
        assert torch.equal(*results)
