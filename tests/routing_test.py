"""At stage 3, ranks may take different ways through the model, also where gathers need them all."""

import functools
import random

import pytest
import torch
import torch.distributed as dist
from parity import ADAMW, Pair, randint, randn
from ranks import Setup, on_ranks, setups
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardline

SHARDED = setups(stages=[3], ranks=[2, 3])
COPYING = setups(stages=[3], ranks=[2], paths=["copying"], tiers=False)
WIDTH, LAYERS = 13, 5


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, expert):
        return x + self.experts[expert](x).tanh()


class Net(nn.Module):
    """`route(generator)` gives the layers to run."""

    def __init__(self, route, recompute=None):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(Routed() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, 5)
        self.route, self.recompute = route, recompute

    def forward(self, seed):
        generator = random.Random(seed)
        x = self.stem(randn(seed, 4, WIDTH))
        for index in self.route(generator, seed):
            layer = functools.partial(self.layers[index], expert=generator.randrange(3))
            plain = self.recompute is None
            x = layer(x) if plain else checkpoint(layer, x, use_reentrant=self.recompute)
        return self.head(x).square().mean() / 10


def every(generator, seed):
    return range(LAYERS)


def dropped(generator, seed):
    return [index for index in range(LAYERS) if generator.random() < 0.6]


def dropped_later(generator, seed):
    return every(generator, seed) if seed < 4000 else dropped(generator, seed)


def one_more_later(generator, seed):
    return range(LAYERS - (seed < 4002))


def repeated_later(generator, seed):
    return [i for i in range(LAYERS) for _ in range(1 if seed < 4000 else generator.randrange(3))]


def any_at_all(generator, seed):
    return generator.choices(range(LAYERS), k=generator.randrange(8))


def reversed_on_all_ranks(generator, seed):
    return range(LAYERS)[:: -1 if seed // 1000 == 5 else 1]


ROUTES = (dropped, dropped_later, one_more_later, repeated_later, any_at_all, reversed_on_all_ranks)


def train(pair, steps, plain_backward=False):
    """Unlike `Pair.train`, it reads no weight between steps, for which the ranks would meet.

    The all-reduces would wait for ever for a rank that still needed the others.
    """
    for _ in range(steps):
        pair.reference_backward(lambda model, seed: model(seed))
        for micro_step in range(pair.engine.gradient_accumulation_steps()):
            loss = pair.engine(pair.seed(pair.rank, micro_step))
            dist.all_reduce(torch.zeros(1, device="cpu"))
            loss.backward() if plain_backward else pair.engine.backward(loss)
            dist.all_reduce(torch.zeros(1, device="cpu"))
            pair.engine.step()
        pair.reference.step()
        pair.steps += 1
    pair.check()


@SHARDED
@pytest.mark.parametrize("route", ROUTES)
def test_ranks_take_their_own_routes(setup, route):
    @on_ranks(setup.ranks)
    def _(rank):
        # Rounds that are small against a layer fill the pool.
        train(Pair(setup.config({"reduce_bucket_size": 200}), lambda: Net(route), ADAMW), 8)


@COPYING
@pytest.mark.parametrize("route", [dropped_later, any_at_all])
@pytest.mark.parametrize("recompute", [False, True])
def test_routes_with_recomputation_accumulation_and_a_plain_backward(setup, route, recompute):
    @on_ranks(setup.ranks)
    def _(rank):
        config = setup.config({"reduce_bucket_size": 200}, gradient_accumulation_steps=2)
        train(Pair(config, lambda: Net(route, recompute)), 7, plain_backward=True)


@COPYING
def test_a_route_that_cannot_be_served_names_the_remedy(setup):
    def back_again_later(generator, seed):
        return [*range(LAYERS), *[0] * (seed == 4002)]

    @on_ranks(setup.ranks)
    def _(rank):
        def with_a_leaf(name):
            model = Net(back_again_later)
            shardline.utils.set_z3_leaf_modules_by_name(model, [name])
            return model

        for name in ("", "layers"):
            train(Pair(setup.config(), functools.partial(with_a_leaf, name)), 6)
        pair = Pair(setup.config(timeout_s=5), lambda: Net(back_again_later))
        train(pair, 4)
        pair.engine.backward(pair.engine(0))  # The ranks have last met outside a pass.
        with pytest.raises(RuntimeError) as failure:
            pair.engine.backward(pair.engine(pair.seed(rank)))
            pair.engine.step()
        assert rank == 0 or "set_z3_leaf_modules" in failure.value.__notes__[0]


@SHARDED
def test_a_gru_on_unequal_lengths_and_a_tiled_loss(setup):
    def make():
        return nn.ModuleDict({"gru": nn.GRU(WIDTH, WIDTH), "head": nn.Linear(WIDTH, 5)})

    def loss_of(model, seed):
        model = getattr(model, "module", model)
        hidden = model["gru"](randn(seed, 3 + seed % 7, 2, WIDTH))[0]
        weight = model["head"].weight
        tiles = (checkpoint(torch.matmul, tile, weight.T, use_reentrant=False) for tile in hidden)
        return sum(tile.square().mean() for tile in tiles)

    on_ranks(setup.ranks)(lambda rank: Pair(setup.config(), make).train(loss_of, steps=4))


@SHARDED
def test_unequal_evaluations_before_the_next_step(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), lambda: Net(every))
        for _ in range(2):
            with torch.no_grad():
                for seed in range(1 + 2 * rank):
                    torch.testing.assert_close(pair.engine(seed), pair.reference.model(seed))
            train(pair, 4)


@pytest.mark.cpu_only
@pytest.mark.parametrize("path", ["shared", "copying", "gloo"])
@pytest.mark.parametrize("fits", [True, False])
def test_generate_gathers_once_if_it_can_and_allows_unequal_texts(path, fits):
    from transformers import GPT2Config, GPT2LMHeadModel

    def make():
        config = GPT2Config(n_layer=3, n_embd=16, n_head=2, vocab_size=50, eos_token_id=None)
        return GPT2LMHeadModel(config).eval()

    @on_ranks(2)
    def _(rank):
        pair = Pair(Setup(3, 2, path).config(), make)
        runtime = pair.engine._session.runtime
        if not fits:
            runtime.free_bytes = lambda: 30_000  # One layer has room.

        def gathers():
            return sum(e.number for e in runtime.connection.health.latest() if e.lane == 0)

        prompt, length = randint(rank, 50, 1, 3), 2 + 5 * rank
        pair.engine(prompt)
        before = gathers()
        texts = [
            m.generate(prompt, max_new_tokens=length) for m in (pair.model, pair.reference.model)
        ]
        dist.barrier()
        assert torch.equal(*texts)
        if path != "shared":
            assert gathers() - before == 3 if fits else 1 + 2 * 7 <= gathers() - before <= 3 * 7
        assert not any(use["kind"] == "copies" for use in runtime.native.report()["memory"])
        pair.train(lambda model, seed: model(t := randint(seed, 50, 1, 5), labels=t).loss, steps=2)


@COPYING
def test_routes_in_an_evaluation_that_comes_to_keep_every_unit(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        config = setup.config({"stage3_prefetch_bucket_size": 10**6})
        pair = Pair(config, lambda: Net(lambda _, seed: range(1 if seed == 1 else LAYERS)))
        with torch.no_grad():
            torch.testing.assert_close(pair.engine(rank), pair.reference.model(rank))
        dist.all_reduce(torch.zeros(1, device="cpu"))
        train(pair, 2)


@SHARDED
def test_one_ranks_gradient_comes_to_pass_through_frozen_layers(setup):
    def make():
        model = Net(every)
        model.layers[:2].requires_grad_(False)
        seeds = []
        model.register_forward_pre_hook(lambda _, args: seeds.append(args[0]))
        model.stem.register_forward_hook(lambda _, x, y: y if seeds[-1] == 5002 else y.detach())
        return model

    on_ranks(setup.ranks)(lambda rank: train(Pair(setup.config(), make), 8))


@COPYING
@pytest.mark.parametrize(("leaf", "first_step"), [(False, 1), (True, 0), (True, 4)])
def test_unequal_numbers_of_forward_passes(setup, leaf, first_step):
    def make():
        shardline.utils.set_z3_leaf_module(model := Net(every), leaf)
        return model

    def loss_of(model, seed):
        return sum(model(seed + i) for i in range(1 + (seed // 1000 >= first_step) * seed % 1000))

    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), make)
        for _ in range(6):
            pair.reference_backward(loss_of)
            pair.engine.backward(loss_of(pair.engine, pair.seed(rank)))
            pair.engine.step()
            pair.reference.step()
            pair.steps += 1
        pair.check()


@COPYING
def test_one_rank_may_run_what_has_no_sharded_weight(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config({"stage3_param_persistence_threshold": 70}), lambda: Net(every))
        copies = {name: param.detach().clone() for name, param in pair.model.named_parameters()}
        pair.engine.empty_partition_cache()
        if rank == 0:
            pair.model.head(randn(0, 4, WIDTH))
            loss = torch.func.functional_call(pair.model, copies, (0,))
            torch.testing.assert_close(loss, pair.reference.model(0))
        dist.barrier()
        train(pair, 2)


@COPYING
def test_a_backward_pass_of_a_rank_that_is_served_alone_is_an_error(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), lambda: Net(every))
        with (
            pytest.raises(RuntimeError, match="rank 1 takes no part"),
            pair.engine._session.serving(),
        ):
            rank or pair.model(0).backward()
