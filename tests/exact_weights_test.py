"""With zero_quantized_weights, a decoded weight is never written back, saved or exported."""

import copy
import dataclasses
import functools
import io

import pytest
import torch
from mesh_parity import WIDTH, Block, TinyModel, batch, token_loss
from parity import randn
from quantized_pairs import BF16, PATH, TWO, Quantized, config_of, decoded
from ranks import Setup, on_ranks
from torch import nn

import shardline
from shardline.utils import safe_get_full_fp32_param, safe_set_full_fp32_param
from shardline.zero import GatheredParameters


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def in_block(param):
    with GatheredParameters(param):
        return param.data.clone()


READS = [
    *(torch.clone, copy.deepcopy, reloaded, in_block, safe_get_full_fp32_param),
    lambda param: param.data * 1,
    lambda param: param + 0,
    lambda param: param.double(),
    lambda param: torch.tensor(param.tolist()),
    lambda param: torch.empty_like(param).copy_(param),
    lambda param: nn.utils.parameters_to_vector([param]).view_as(param),
    lambda param: param[torch.arange(len(param))],
    lambda param: param.data @ torch.eye(param.shape[1], device=param.device),
]


def test_reads_and_saves_are_exact_while_decoded_copies_are_held(tmp_path):
    @on_ranks(2)
    def _(rank):
        zero = {"stage3_gather_16bit_weights_on_model_save": True}
        pair = Quantized(dataclasses.replace(TWO, tiers=("nvme", "nvme")), zero=zero)
        engine, model = pair.engine, pair.model
        pair.settle()

        def are_exact(state):
            for name, exact in pair.exact().items():
                assert torch.equal(state[name].cpu(), exact.cpu()), name

        def read_all():
            for name in ("embed.weight", "layers.1.up.weight"):
                param, exact = model.get_parameter(name), pair.exact()[name].cpu()
                assert not torch.equal(decoded(exact), exact)
                for number, read in enumerate(READS):
                    assert torch.equal(read(param).float().cpu(), exact), (name, number)
            are_exact(model.state_dict())
            are_exact(copy.deepcopy(model).state_dict())

        def read_in_pass(layer, *_):
            param = layer.up.weight
            for read in (copy.deepcopy, reloaded, in_block, safe_get_full_fp32_param):
                assert torch.equal(read(param).cpu(), pair.exact()["layers.1.up.weight"].cpu())

        pair.reference_backward(token_loss)
        with model.layers[1].register_forward_hook(read_in_pass):
            pair.step(between=read_all)
        pair.reference_step()

        with torch.autocast(model.embed.weight.device.type, torch.bfloat16), torch.no_grad():
            token_loss(engine, 0)
        assert torch.equal(model.embed.weight.bfloat16(), pair.exact()["embed.weight"].bfloat16())
        engine.save_16bit_model(tmp_path, "weights.bin")
        torch.distributed.barrier()
        are_exact(torch.load(tmp_path / "weights.bin"))
        token_loss(engine, 0)
        engine.save_checkpoint(tmp_path)
        pair.step()
        token_loss(engine, 0)
        engine.load_checkpoint(tmp_path)
        pair.train(token_loss, steps=1)
        token_loss(engine, 0)
        engine.destroy()
        are_exact(model.state_dict())
        shardline.initialize(model=model, config=Setup(0, 2, PATH).config())
        are_exact(model.state_dict())


def write_in_block(param, modifier_rank):
    with GatheredParameters(param, modifier_rank=modifier_rank):
        param[0] += 1


def assign(param, value):
    param.data = value


def test_writes_start_from_exact_values_and_reach_the_decoded_copies():
    writes = [
        lambda param: param.mul_(0.5),
        lambda param: param.data[1].add_(0.25),
        lambda param: param.copy_(param * 2),
        lambda param: assign(param, param.data.clamp(-1, 1)),
        functools.partial(write_in_block, modifier_rank=None),
        functools.partial(write_in_block, modifier_rank=1),
    ]

    @on_ranks(2)
    def _(rank):
        pair = Quantized(TWO, **BF16)
        pair.tolerance = 1e-5
        ours, master = pair.model.embed.weight, pair.reference.masters[0]
        hidden = randn(0, 4, WIDTH).to(ours.device, ours.dtype)
        for write in writes:
            exact = master.detach().to(ours.dtype, copy=True)
            with torch.no_grad():
                token_loss(pair.engine, 0)  # The root stays held.
                write(ours)
                write(exact)
                assert torch.equal(ours, exact)
                assert torch.equal(pair.model.head(hidden), hidden @ decoded(exact).t())
                master.copy_(safe_get_full_fp32_param(ours))
            pair.check()
            pair.train(token_loss, steps=1)
        token_loss(pair.engine, 0)
        pair.model.load_state_dict(state := pair.exact(), strict=False)
        safe_set_full_fp32_param(ours, master.detach())
        assert all(torch.equal(pair.model.get_parameter(n), state[n]) for n in state)


def shrink(weight):
    with torch.no_grad():
        weight.copy_(weight * 0.75 + weight.clamp(-0.1, 0.1) * 0.25)


def merge(layer):
    layer.up.weight.data += layer.down.weight.t() @ layer.square


class Rewritten(Block):
    def __init__(self):
        super().__init__()
        self.square = nn.Parameter(randn(0, WIDTH, WIDTH) / 10, requires_grad=False)
        self.down.requires_grad_(False)


WRITES_IN_A_PASS = [
    lambda layer: torch.embedding_renorm_(layer.up.weight.detach(), batch(0)[0], 0.5, 2),
    lambda layer: assign(layer.up.weight, layer.up.weight.data.renorm(2, 0, 0.5)),
    lambda layer: shrink(layer.up.weight),
    lambda layer: layer.up.weight.data.lerp_(layer.down.weight.detach().t(), 0.25),
    lambda layer: assign(layer.up.weight, layer.up.weight.detach().clone().mul_(0.5)),
    merge,
]


def as_hook(write):
    def hook(module, _):
        write(module)

    return hook


def test_writes_within_a_pass_keep_the_exact_values():
    @on_ranks(2)
    def _(rank):
        for write in WRITES_IN_A_PASS:
            pair = Quantized(TWO, functools.partial(TinyModel, Rewritten, 3))
            if write is WRITES_IN_A_PASS[0]:
                pair.settle()
            master = pair.reference.masters[[*pair.exact()].index("layers.1.up.weight")]
            for _ in range(1 + (write is WRITES_IN_A_PASS[1])):
                write(exact := copy.deepcopy(pair.model.layers[1]))
                hook = pair.model.layers[1].register_forward_pre_hook(as_hook(write))
                master.data.copy_(exact.up.weight)
                pair.reference.model.layers[1].up.weight.data.copy_(decoded(master))
                pair.train(token_loss, steps=1)
                hook.remove()


def test_a_weight_refuses_what_was_computed_from_decoded_values():
    @on_ranks(2)
    def _(rank):
        pair = Quantized(TWO)
        layer, head = pair.model.layers[0], pair.model.head.weight
        refused = functools.partial(
            pytest.raises, RuntimeError, match="zero_quantized_weights.* has rounded"
        )
        hook = layer.up.register_forward_pre_hook(lambda m, _: assign(m.weight, m.weight * 0.5))
        with refused():
            token_loss(pair.engine, 0)
        hook.remove()
        with torch.no_grad():
            token_loss(pair.engine, 0)
            with refused():
                head.copy_(head @ torch.eye(WIDTH, device=head.device))
        pair.check()


def test_a_pass_that_has_read_decoded_values_replaces_no_weight():
    def rewrite(module, *_):
        assign(module.weight, nn.functional.normalize(module.weight * torch.ones(WIDTH)))

    def rotate(module, *_):
        module.weight.data.copy_(module.weight @ torch.eye(WIDTH))

    def blend(module, *_):
        module.weight.data.lerp_(module.weight.abs().sqrt() + module.weight.data * 0, 1.0)

    def in_a_block(module, *_):
        with GatheredParameters(module.weight):
            rewrite(module)

    def from_data(module, *_):
        assign(module.weight, nn.functional.normalize(module.weight.data))

    @on_ranks(2)
    def _(rank):
        torch.set_default_device(batch(0)[0].device)
        for write in (rewrite, rotate, blend, in_a_block, from_data):
            for kind in ("forward_hook", "full_backward_pre_hook"):
                pair = Quantized(TWO)
                module, exact = pair.model.layers[0].up, pair.exact()["layers.0.up.weight"]
                getattr(module, f"register_{kind}")(write)
                if write in (in_a_block, from_data):
                    pair.engine.backward(token_loss(pair.engine, 0))
                    exact = nn.functional.normalize(exact)
                else:
                    with pytest.raises(RuntimeError, match=r"has rounded.*GatheredParameters"):
                        pair.engine.backward(token_loss(pair.engine, 0))
                assert torch.equal(module.weight.data, exact)


def test_one_rank_reads_a_held_weight_alone():
    @on_ranks(2)
    def _(rank):
        pair = Quantized(TWO, functools.partial(TinyModel, layers=4))
        layer, reads = pair.model.layers[1], []

        def read(*_):
            for name in ("embed.weight", "layers.1.up.weight")[: 2 * rank]:
                reads.append(torch.equal(pair.model.get_parameter(name).data, pair.exact()[name]))

        def in_hook(register):
            with register(read):
                pair.step()

        def between_passes():
            pair.engine.backward(token_loss(pair.engine, 0) * 0)
            read()
            pair.step()

        for step in (
            lambda: in_hook(layer.register_forward_hook),
            lambda: in_hook(layer.register_full_backward_pre_hook),
            lambda: pair.step(between=read),
            lambda: pair.step(after=read),
            between_passes,
        ):
            pair.settle()
            pair.reference_backward(token_loss)
            step()
            pair.reference_step()
        assert reads == [True] * 10 * rank


def test_one_rank_reads_before_the_clipping_of_a_plain_loop_and_an_optimizer_of_its_own():
    @on_ranks(2)
    def _(rank):
        torch.manual_seed(0)
        model = TinyModel().to(batch(0)[0].device)
        exact = model.embed.weight.detach().clone()
        optimizer = torch.optim.RMSprop(model.parameters(), lr=0.0, weight_decay=0.1)
        config = config_of(TWO)
        own = {key: config[key] for key in ("zero_optimization", "shardline")}
        shardline.shard(model, optimizer, config=own)
        for clips in (True, False):
            token_loss(model, rank).backward()
            assert rank == 0 or torch.equal(model.embed.weight, exact)
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        assert torch.equal(model.embed.weight, exact)
