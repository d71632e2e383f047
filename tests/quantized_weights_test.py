"""zero_quantized_weights: the passes compute with int8 weights, and all else sees exact ones."""

import contextlib
import copy
import dataclasses
import functools
import io
import math
import re

import gpus
import pytest
import safetensors.torch
import torch
from expert_models import mixture_model, split_experts
from mesh_parity import WIDTH, Block, TinyModel, batch, mesh_of, token_loss
from parity import ADAMW, SGD, Pair, randn
from ranks import Setup, on_ranks, setups
from raw_kernels import RawProduct, read_by_address
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import shardline
from shardline.utils import safe_get_full_fp32_param, safe_set_full_fp32_param
from shardline.zero import GatheredParameters

PATH = "gpu" if gpus.MODE else "copying"
TWO = Setup(3, 2, PATH)
WHOLE_UP_TO = 30  # As `Setup.config` has it.
BF16 = {"bf16": {"enabled": True}}
pytestmark = pytest.mark.filterwarnings("ignore:.*Profiler clears events")


def decoded(weight):
    """The rule of kInt8 for finite values, in blocks of 64 from the start of the weight."""
    if weight.numel() <= WHOLE_UP_TO:
        return weight
    flat = weight.detach().float().flatten()
    blocks = nn.functional.pad(flat, (0, -len(flat) % 64)).view(-1, 64)
    scale = (blocks.abs().amax(1, keepdim=True) / 127).clamp(min=2.0**-126)
    values = (blocks * (1 / scale)).round() * scale
    return values.flatten()[: len(flat)].view(weight.shape).to(weight.dtype)


def config_of(setup, zero=None, **extra):
    config = setup.config({"zero_quantized_weights": True, **(zero or {})}, **extra)
    config["shardline"]["share_memory"] = False
    return config


class Quantized(Pair):
    """The reference computes with decoded weights, and updates exact ones."""

    def __init__(self, setup, make=TinyModel, optimizer=SGD, zero=None, **extra):
        super().__init__(config_of(setup, zero, **extra), make, optimizer)
        self.check()

    def exact(self):
        named = zip(self.model.named_parameters(), self.reference.masters, strict=True)
        return {name: master.detach().to(param.dtype) for (name, param), master in named}

    @torch.no_grad()
    def check(self):
        super().check()
        plain = self.reference.model.parameters()
        for ours, theirs, master in zip(
            self.model.parameters(), plain, self.reference.masters, strict=True
        ):
            master.copy_(safe_get_full_fp32_param(ours))  # Or the last bit could change a code.
            theirs.copy_(decoded(master.to(theirs.dtype)))

    def step(self, loss_of=token_loss, between=lambda: None, after=lambda: None):
        """Unlike `train`, it reads no weight."""
        loss = loss_of(self.engine, self.seed(self.rank))
        between()
        self.engine.backward(loss)
        after()
        self.engine.step()

    def settle(self, loss_of=token_loss):
        """Afterwards the ranks follow an order, and no longer ask for each unit."""
        self.train(loss_of, steps=4)


@contextlib.contextmanager
def gathers():
    """Gives the bytes of the gathers of weights, by their kind."""
    found = {"": [], "exact ": [], "secondary ": []}
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        yield found
    for event in profiler.events():
        if match := re.match(r"shardline::all_gather (\d+) B, the (\w* ?)gather of", event.name):
            found[match[2]].append(int(match[1]))


class Recomputed(TinyModel):
    """It returns the last hidden state, and reads one layer's weight in another place too."""

    def __init__(self):
        super().__init__(layers=3)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = checkpoint(layer, hidden, use_reentrant=layer is self.layers[0])
        return hidden + (hidden @ self.layers[1].up.weight.t().sin())[..., :WIDTH]


def head_loss(product, model, seed):
    inputs, targets = batch(seed)
    logits = product(model(inputs).flatten(0, 1), model.head.weight.t())
    return nn.functional.cross_entropy(logits.float(), targets.flatten())


class Chunked(torch.autograd.Function):
    """As fused losses do, it uses the weight where autograd does not record that."""

    @staticmethod
    def forward(context, hidden, weight):
        context.save_for_backward(hidden, weight)
        return hidden @ weight.detach()

    @staticmethod
    def backward(context, gradient):
        hidden, weight = context.saved_tensors
        return gradient @ weight.t(), hidden.t() @ gradient


@setups(stages=[3], paths=["copying"])
def test_training_equals_a_reference_with_decoded_weights(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        Quantized(setup, optimizer=ADAMW, gradient_accumulation_steps=2).settle()
        pair = Quantized(setup, **BF16)
        pair.tolerance = 1e-5
        pair.train(token_loss, steps=2)


def test_recomputation_fused_losses_and_autocast_need_no_exact_gather():
    def autocast_loss(model, seed):
        with torch.autocast(batch(0)[0].device.type, torch.bfloat16):
            return head_loss(torch.mm, model, seed)

    def raw(hidden, weight):
        return RawProduct.apply(hidden, weight, read_by_address)

    @on_ranks(2)
    def _(rank):
        losses = [functools.partial(head_loss, each) for each in (torch.mm, Chunked.apply, raw)]
        for loss_of in (*losses, autocast_loss):
            pair = Quantized(TWO, Recomputed)
            pair.tolerance = 1e-5
            pair.train(loss_of, steps=2)
            with gathers() as found:
                pair.step(loss_of)
                if loss_of is not autocast_loss:
                    with torch.no_grad():
                        loss_of(pair.engine, 0)
            assert found[""] and not found["exact "]


def test_secondary_shards_experts_and_symmetric_memory():
    @on_ranks(4)
    def _(rank):
        for tier in ("none", "cpu") if gpus.MODE else ("none",):
            setup = Setup(3, 4, PATH, (tier, tier))
            pair = Quantized(setup, zero={"zero_hpz_partition_size": 2})
            pair.train(token_loss, steps=2)
            with torch.no_grad():
                token_loss(pair.engine, 0)  # Each weight now has its secondary shards.
                pair.model.layers[0].up.weight.mul_(1.5)
                pair.reference.masters[3].mul_(1.5)
            pair.check()
            with gathers() as found:
                pair.train(token_loss, steps=1)
            assert found["secondary "]
        if gpus.MODE:
            Quantized(Setup(3, 4, PATH), compile={"symmetric_memory": True}).train(token_loss)

        torch.manual_seed(0)
        model = mixture_model().to(batch(0)[0].device)
        plain, exact = copy.deepcopy(model), copy.deepcopy(model.layers[0].up)
        split_experts(model, mesh_of(dp=2, ep=2)["ep"])
        config = config_of(Setup(3, 4, PATH))
        shardline.initialize(model=model, optimizer=SGD(model.parameters()), config=config)
        with torch.no_grad():
            for name, param in plain.named_parameters():
                parts = param.chunk(2 if name.endswith(("up", "down")) else 1)
                param.copy_(torch.cat([decoded(part) for part in parts]))
        torch.testing.assert_close(token_loss(model, rank), token_loss(plain, rank))
        assert torch.equal(model.layers[0].up.full_tensor(), exact)


def test_a_step_gathers_68_bytes_for_64_weights_in_one_launch_for_each_unit():
    def make():
        return nn.Sequential(*(nn.Linear(128, 128) for _ in range(3)))

    def loss_of(model, seed):
        return model(randn(seed, 4, 128).bfloat16()).float().square().mean()

    @on_ranks(2)
    def _(rank):
        pair = Quantized(TWO, make, zero={"stage3_max_reuse_distance": 0}, **BF16)
        for _ in range(4):
            pair.step(loss_of)
        with gathers() as found:
            pair.step(loss_of)
        assert found[""] == [129 * 128 // 64 * 68] * 6 and not found["exact "]


def test_infinities_and_packed_weights_arrive():
    class Shown(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(randn(0, 200))
            self.codes = nn.Parameter(torch.arange(201, dtype=torch.uint8), requires_grad=False)

        def forward(self):
            return self.weight * 1, self.codes + 0

    @on_ranks(2)
    def _(rank):
        model, special = Shown(), [3, 70, 199]
        model.weight.data[special] = torch.tensor([math.inf, -math.inf, math.nan])
        exact = model.weight.detach().clone()
        engine, *_ = shardline.initialize(
            model=model, optimizer=SGD([model.weight]), config=config_of(TWO)
        )
        weight, codes = engine()
        assert model.codes.ds_status.name == "NOT_AVAILABLE" and codes.tolist() == [*range(201)]
        same = functools.partial(torch.testing.assert_close, rtol=0, equal_nan=True)
        same(weight.cpu(), exact.cpu(), atol=exact.nan_to_num(0, 0, 0).abs().max().item() / 250)
        assert not torch.equal(weight[128:192].cpu(), exact[128:192].cpu())
        engine.backward(weight.square().sum())
        engine.step()
        assert engine.skipped_steps == 1
        same(model.weight.detach().cpu(), exact.cpu(), atol=0)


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


@pytest.mark.parametrize("tier", ["none", "nvme"])
def test_reads_and_saves_are_exact_while_decoded_copies_are_held_or_kept(tier, tmp_path):
    @on_ranks(2)
    def _(rank):
        zero = {"stage3_gather_16bit_weights_on_model_save": True}
        zero |= {"stage3_max_live_parameters": 10**6, "stage3_max_reuse_distance": 10**6}
        pair = Quantized(dataclasses.replace(TWO, tiers=(tier, tier)), zero=zero)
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

        pair.reference_backward(token_loss)
        pair.step(between=read_all, after=read_all)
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


@pytest.mark.parametrize("extra", [{}, BF16], ids=["fp32", "bf16"])
def test_writes_start_from_exact_values_and_reach_the_decoded_copies(extra):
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
        pair = Quantized(TWO, **extra)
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
            pair.settle()
            master = pair.reference.masters[[*pair.exact()].index("layers.1.up.weight")]
            for _ in range(2):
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


@pytest.mark.parametrize("where", ["forward", "between", "backward", "after"])
def test_one_rank_reads_a_held_weight_alone(where):
    @on_ranks(3)
    def _(rank):
        pair = Quantized(Setup(3, 3, PATH), functools.partial(TinyModel, layers=4))
        layer, reads = pair.model.layers[1], []

        def read(*_):
            for name in ("embed.weight", "layers.1.up.weight") if rank == 1 and reading else ():
                reads.append(torch.equal(pair.model.get_parameter(name).data, pair.exact()[name]))

        hooks = {
            "forward": layer.register_forward_hook,
            "backward": layer.register_full_backward_pre_hook,
        }
        places = {} if where in hooks else {where: read}
        hooks.get(where, bool)(read)
        for reading in [False] * 4 + [True] * 3 + [False] * 3 + [True]:
            pair.reference_backward(token_loss)
            pair.step(**places)
            pair.reference.step()
            if where in ("between", "after") and reading:  # They may go on to a pass as well.
                pair.check()
                token_loss(pair.engine, 0)
                read()
                pair.engine.backward(token_loss(pair.engine, 0) * 0)
                pair.engine.step()
            pair.check()
        assert all(reads) and len(reads) >= (8 if rank == 1 else 0)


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


@pytest.mark.parametrize("passes", [False, True])
def test_compiled_graphs_compute_with_decoded_weights(passes, request):
    if passes:
        request.getfixturevalue("warm_inductor")

    def make():
        return nn.Sequential(nn.Linear(13, 37, bias=False), nn.Linear(37, 3, bias=False))

    def loss_of(model, seed):
        return model(randn(seed, 4, 13)).square().mean()

    @on_ranks(2, timeout_s=900)
    def _(rank):
        pair = Quantized(TWO, make, compile={"deepcompile": passes})
        pair.engine.compile(backend="inductor" if passes else "aot_eager")
        pair.train(loss_of)


def test_transformers_trains_and_generates_with_decoded_weights_and_saves_exact_ones(tmp_path):
    import transformers

    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 23, "n_positions": 16}
    others = {f"{name}_pdrop": 0 for name in ("attn", "embd", "resid")}
    config = transformers.GPT2Config(**sizes, **others, bos_token_id=0, eos_token_id=None)
    make = functools.partial(transformers.GPT2LMHeadModel, config)

    def loss_of(model, seed):
        return model(batch(seed)[0], labels=batch(seed)[0]).loss

    @on_ranks(2)
    def _(rank):
        pair = Quantized(TWO, make)
        pair.train(loss_of, steps=2)
        options = {"max_new_tokens": 2 + rank, "output_logits": True, "pad_token_id": 0}
        options |= {"return_dict_in_generate": True, "synced_gpus": False}
        with gathers() as found:
            ours = pair.model.generate(batch(rank)[0], **options).logits
        torch.testing.assert_close(
            ours, pair.reference.model.generate(batch(rank)[0], **options).logits
        )
        loss_of(pair.engine, 0)
        assert not found["exact "]
        pair.model.save_pretrained(tmp_path)
        torch.distributed.barrier()
        saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
        assert all(torch.equal(saved[name], exact.cpu()) for name, exact in pair.exact().items())
