"""With zero_quantized_weights, the passes compute with weights that were gathered in int8."""

import copy
import functools
import math

import gpus
import pytest
import safetensors.torch
import torch
from expert_models import mixture_model, split_experts
from mesh_parity import WIDTH, TinyModel, batch, mesh_of, token_loss
from parity import ADAMW, SGD, randn
from quantized_pairs import BF16, PATH, TWO, Quantized, config_of, decoded, gathers
from ranks import Setup, on_ranks, setups
from raw_kernels import RawProduct, read_by_address
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardline

pytestmark = pytest.mark.filterwarnings("ignore:.*Profiler clears events")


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


@setups(stages=[3], ranks=[1, 3], paths=["copying"])
def test_training_equals_a_reference_with_decoded_weights(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        Quantized(setup, optimizer=ADAMW, gradient_accumulation_steps=2).train(token_loss)
        pair = Quantized(setup, **BF16)
        pair.tolerance = 1e-5
        pair.train(token_loss, steps=1)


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
            pair.train(loss_of, steps=1)
            with gathers() as found:
                pair.step(loss_of)
                if loss_of is not autocast_loss:
                    with torch.no_grad():
                        loss_of(pair.engine, 0)
            assert found[""] and not found["exact "]


def test_a_loss_may_cast_the_head():
    def cast(hidden, weight):
        return hidden.float() @ weight.float()

    def recomputed(reentrant):
        return functools.partial(checkpoint, cast, use_reentrant=reentrant)

    @on_ranks(2)
    def _(rank):
        for product in (cast, recomputed(True), recomputed(False)):
            pair = Quantized(TWO, Recomputed, **BF16)
            pair.tolerance = 1e-5
            with gathers() as found:
                loss = head_loss(product, pair.engine, 0)
                pair.engine.backward(loss)
            assert found[""] and not found["exact "]
            assert torch.equal(loss, head_loss(product, pair.reference.model, 0))

        pair.engine(batch(0)[0])
        assert torch.equal(pair.model.head.weight.float(), pair.exact()["embed.weight"].float())


def test_the_backward_pass_follows_its_order_after_an_exact_read_of_the_root():
    """Ranks that follow an order gather the layers that they skip. Ranks that ask do not."""

    @on_ranks(2)
    def _(rank):
        pair = Quantized(TWO, functools.partial(TinyModel, layers=4))
        pair.settle()
        pair.model.layers[-1].register_forward_pre_hook(lambda _, inputs: inputs[0].detach())
        with gathers() as found:
            pair.step(between=pair.model.head.weight.tolist)
        assert (len(found[""]), len(found["exact "])) == (1 + 4 + 4, 1)


def test_kept_units_deferred_sums_and_parked_state():
    def train(budget, gradients):
        config = config_of(TWO, {"zero_quantized_gradients": gradients})
        config["gradient_accumulation_steps"] = 2
        if budget:
            config["shardline"]["memory_budget"] = {"device": "1GiB"}
        torch.manual_seed(0)
        model = Recomputed()
        engine, *_ = shardline.initialize(
            model=model, optimizer=SGD(model.parameters()), config=config
        )
        for step in range(12):
            engine.backward(head_loss(torch.mm, engine, 2 * step + engine.global_rank))
            if budget and step > 6:
                engine.offload_states()
            engine.step()
        assert bool(budget) == bool((engine.memory_report().get("plan") or {}).get("kept"))
        return nn.utils.parameters_to_vector(model.parameters()).detach()

    @on_ranks(2)
    def _(rank):
        expected = train(False, False)
        torch.testing.assert_close(train(True, False), expected, atol=1e-3, rtol=0)
        found = train(True, True)
        assert 0 < (found - expected).abs().max() < 0.05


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
        pair = Quantized(TWO, make, **BF16)
        for _ in range(4):
            pair.step(loss_of)
        with gathers() as found:
            pair.step(loss_of)
        assert found[""] == [129 * 128 // 64 * 68] * 6 and not found["exact "]

        def staging(engine):
            tiers = engine.memory_report()["memory"].values()
            return sum(size for tier in tiers for kind, size in tier.items() if "staging" in kind)

        model = make()
        exact, *_ = shardline.initialize(
            model=model, optimizer=SGD(model.parameters()), config=TWO.config(**BF16)
        )
        assert staging(pair.engine) - staging(exact) == found[""][0]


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


@pytest.mark.cpu_only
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
