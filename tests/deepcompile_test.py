"""engine.compile() with our passes, under Inductor."""

import collections
import functools
import json
import re

import pytest
import torch
from parity import ADAMW, Pair, mlp, randint, randn, regression
from ranks import Setup, on_ranks, setups
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from shardline._compile import activations, gradients
from shardline._compile.graph_ops import ops

pytestmark = pytest.mark.usefixtures("warm_inductor")
slow = functools.partial(on_ranks, timeout_s=900)
one_setup = setups(stages=[3], ranks=[2], paths=["copying"], tiers=False)


def compiled(setup, make=mlp, passes=(), keys=None, extra=None, disabled=(), **compile_kwargs):
    config = setup.config(compile={"deepcompile": True, **(keys or {})}, **(extra or {}))
    config["shardline"]["disabled_passes"] = list(disabled)
    pair = Pair(config, make, ADAMW)
    pair.tolerance = 1e-5
    for number, function in enumerate(passes):
        pair.engine.register_compile_pass(str(number), function)
    pair.engine.compile(compile_kwargs=compile_kwargs)
    return pair


def ops_in(code):
    return re.findall(r"torch\.ops\._?shardline\.(\w+)\.default\(", code)


class Odd(nn.Module):
    """Odd sizes through transpose, slice and expand, with a tied and a frozen weight."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(23, 13)
        self.table = nn.Parameter(torch.randn(13, 17))
        self.row = nn.Parameter(torch.randn(1, 37))
        self.frozen = nn.Linear(13, 37).requires_grad_(False)
        self.back = nn.Linear(37, 13)
        self.head = nn.Linear(13, 23, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden = self.embedding(tokens) + self.table.t()[: len(tokens)]
        hidden = self.frozen(hidden).tanh() * self.row.expand(len(tokens), -1)
        return self.head(self.back(hidden))


def language(model, seed, length=8):
    return nn.functional.cross_entropy(
        model(randint(seed, 23, length)), randint(seed + 1, 23, length)
    )


@setups(stages=[1, 2, 3], ranks=[2], paths=["shared", "gloo", "copying"])
def test_the_generated_code_gathers_releases_and_reduces(setup):
    @slow(setup.ranks)
    def _(rank):
        # With nothing kept, each released buffer is filled with NaN.
        extra = {"gradient_accumulation_steps": 2}
        pair = compiled(setup, Odd, extra=extra, disabled=["keep"], fullgraph=True)
        _, (forward, backward) = run_and_get_code(pair.train, language)
        forward, backward = ops_in(forward), ops_in(backward)
        assert backward.count("reduce_grad") == 5
        assert "read_param" not in forward + backward
        if setup.stage == 3:
            assert forward[0] == backward[0] == "prefetch_params_fused"
            for calls, reads in ((forward, 7), (backward, 4)):
                counts = collections.Counter(calls)
                assert counts["allgather_param"] == counts["wait_allgather"] == reads
                assert counts["release_param"] >= reads
                assert calls.index("release_param") < len(calls) - calls[::-1].index(
                    "allgather_param"
                )
            assert backward.index("reduce_grad") < len(backward) - backward[::-1].index(
                "allgather_param"
            )


@setups(stages=[2, 3], ranks=[2], paths=["copying"], tiers=False)
def test_autocast_saves_no_weight_and_returns_no_gradient(setup):
    @slow(setup.ranks)
    def _(rank):
        outputs = {}

        def look(graph, direction):
            nodes = graph.output_node().all_input_nodes
            outputs[direction] = [n.meta["val"].numel() for n in nodes if n.op != "placeholder"]

        def loss(model, seed):
            with torch.autocast(pair.engine.device.type, torch.bfloat16):
                return regression(model, seed)

        pair = compiled(setup, passes=[look], fullgraph=True)
        pair.tolerance = 0.02  # Inductor rounds to bf16 in fewer places.
        pair.train(loss, steps=2)
        assert max(outputs["forward"]) == 4 * 37  # The widest activation.
        assert outputs["backward"] == []


@one_setup
def test_a_hook_that_is_registered_after_compiling_runs(setup):
    @slow(setup.ranks)
    def _(rank):
        pair = compiled(setup, fullgraph=True)
        pair.train(steps=1)
        for model in (pair.model, pair.reference.model):
            model[0].weight.register_hook(lambda grad: None if grad is None else -grad)
        pair.train(steps=1)


@one_setup
def test_lengths_that_change_on_one_rank_in_mid_window(setup):
    @slow(setup.ranks)
    def _(rank):
        def loss(model, seed):
            return language(model, seed, [8, 9, 12, 8][seed % 1000 // 100] if seed % 100 else 8)

        pair = compiled(setup, Odd, extra={"gradient_accumulation_steps": 4}, fullgraph=True)
        pair.train(loss, steps=3)
        assert counters["stats"]["unique_graphs"] == 1 + rank


class Broken(nn.Module):
    """A graph break in the layer loop, a checkpoint, and a disabled block that shares a weight."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(13, 13) for _ in range(3))
        self.head = nn.Linear(13, 3)

    @torch.compiler.disable
    def skipped(self, hidden):
        return hidden + hidden @ self.layers[1].weight

    def block(self, layer, hidden):
        hidden = checkpoint(lambda x: layer(x).tanh().sin(), hidden, use_reentrant=False)
        torch._dynamo.graph_break()
        return hidden

    def forward(self, hidden):
        for layer in self.layers:
            hidden = self.block(layer, hidden)
        return self.head(self.skipped(hidden))


@setups(stages=[1, 3], ranks=[2], paths=["copying"], tiers=False)
def test_graph_breaks_checkpoints_dynamic_shapes_and_evaluation(setup):
    @slow(setup.ranks)
    def _(rank):
        pair = compiled(setup, Broken, dynamic=True)
        _, codes = run_and_get_code(pair.train)
        assert sum(ops_in(code).count("reduce_grad") for code in codes) >= 2
        with torch.no_grad():
            inputs = randn(0, 5 + rank, 13)
            torch.testing.assert_close(pair.engine.eval()(inputs), pair.reference.model(inputs))


@one_setup
def test_habits(setup):
    @slow(setup.ranks)
    def _(rank):
        extra = {"gradient_accumulation_steps": 2}
        pair = compiled(setup, Odd, extra=extra, disabled=["keep"], fullgraph=True)
        engine = pair.engine
        pair.reference_backward(language)
        for micro_step in range(2):
            language(engine, pair.seed(rank, micro_step)).backward()
            engine.step()
        pair.reference_step()

        with pytest.raises(RuntimeError, match=r"cannot return the gradient of 'row'"):
            torch.autograd.grad(language(engine, 0), pair.model.row)
        if engine.device.type == "cpu":  # The graph fails while it holds the embedding.
            with pytest.raises((RuntimeError, IndexError), match="out of"):
                engine(torch.full((8,), 99))
        pair.train(language, steps=1)


@pytest.mark.parametrize("budget", ["1GiB", "tight"])
@one_setup
def test_activations_are_offloaded_as_far_as_the_budget_demands(setup, budget, tmp_path):
    @slow(setup.ranks)
    def _(rank):
        activations.LEAST_BYTES = 1024
        config = setup.config(compile={"deepcompile": True, "offload_activation": True})
        config["zero_optimization"]["offload_optimizer"] = {"device": "nvme", "nvme_path": tmp_path}
        config["shardline"]["memory_budget"] = {"device": "2MiB" if budget == "tight" else budget}
        pair = Pair(config, lambda: mlp(13, 37, 41, 43, 3))
        pair.tolerance = 1e-4
        pair.engine.compile(compile_kwargs={"fullgraph": True, "dynamic": True})

        def loss(model, seed):
            return model(randn(seed, 4000 + seed % 7, 13)).square().mean()

        _, (forward, backward) = run_and_get_code(pair.train, loss, 4)
        assert ops_in(forward).count("offload_tensor") == ops_in(backward).count("wait_reload") == 3
        offloaded = pair.engine.memory_report()["prediction"]["offloaded_activation_bytes"]
        assert (offloaded > 0) == (budget == "tight")


@pytest.mark.cpu_only
def test_what_the_passes_cannot_work_with_is_refused():
    @on_ranks(1)
    def _(rank):
        engine = Pair(Setup(3, 1, "shared").config(compile={"deepcompile": True})).engine
        for arguments, message in (
            ({"backend": "eager"}, "needs the backend 'inductor'"),
            ({"mode": "reduce-overhead"}, "without CUDA graphs"),
            ({"options": {"post_grad_custom_post_pass": print}}, "register_compile_pass"),
        ):
            with pytest.raises(ValueError, match=message):
                engine.compile(compile_kwargs=arguments)
        engine.compile()
        with pytest.raises(RuntimeError, match=r"before compile\(\)"):
            engine.register_compile_pass("late", print)


@one_setup
def test_compiled_code_gathers_a_unit_at_a_time(setup, tmp_path):
    def make():
        return nn.Sequential(*(mlp_block() for _ in range(3)))

    def mlp_block():
        return nn.Sequential(nn.Linear(13, 37), nn.Tanh(), nn.Linear(37, 13))

    def loss_of(model, seed):
        return model(randn(seed, 4, 13)).square().mean()

    @slow(setup.ranks)
    def _(rank):
        pair = compiled(setup, make, disabled=["keep"], fullgraph=True)
        pair.train(loss_of, steps=4)
        with pair.engine.record_timeline(path := tmp_path / str(rank)):
            pair.engine.backward(loss_of(pair.engine, 0))
            pair.engine.step()
        names = [event["name"] for event in json.loads(path.read_text())["traceEvents"]]
        units = [f"the gather of '{i}.0.weight' and 2 more" for i in range(3)]
        assert [name for name in names if "the gather of" in name] == units + units[::-1]


@pytest.mark.parametrize("cast_twice", [False, True])
def test_a_gradient_is_copied_if_inductor_may_merge_its_cast_with_another(cast_twice):
    cast = torch.ops.prims.convert_element_type.default

    def backward(incoming, token):
        ops.reduce_grad(cast(incoming, torch.float32), token)
        return (cast(incoming.view(-1), torch.float32) if cast_twice else incoming) * 2

    inputs = torch.ones(3, 4, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.int64)
    graph = make_fx(backward, tracing_mode="fake")(*inputs).graph
    gradients.isolate(graph)
    (reduction,) = graph.find_nodes(op="call_function", target=ops.reduce_grad.default)
    assert reduction.args[0].target is (torch.ops.aten.clone.default if cast_twice else cast)


@one_setup
def test_a_graph_that_uses_a_stream_of_its_own_gets_none_of_our_waits(setup):
    class OnStream(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(13, 3)

        def forward(self, inputs):
            # How Dynamo marks the operators under `with torch.cuda.stream(...)`.
            with torch.fx.traceback.annotate({"stream": 0}):
                return self.layer(inputs)

    class Seen(Exception):
        pass

    @slow(setup.ranks)
    def _(rank):
        targets = []

        def look(graph, direction):
            targets.extend(str(node.target) for node in graph.nodes)
            raise Seen

        pair = compiled(setup, OnStream, passes=[look], fullgraph=True)
        with pytest.raises(Exception, match="Seen"), torch.no_grad():
            pair.engine(randn(0, 4, 13))
        assert "_shardline.read_param.default" in targets
        assert "shardline.wait_allgather.default" not in targets
