"""The representation of sharded parameters holds under torch.compile."""

import re
from unittest import mock

import pytest
import torch
from parity import Pair, mlp, randn, regression
from ranks import on_ranks, setups
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.utils import run_and_get_code
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from shardline._compile import alignment
from shardline._compile.inductor_options import for_passes
from shardline._compile.passes import PostGradPasses
from shardline.utils import logger

pytestmark = pytest.mark.usefixtures("warm_inductor")
READ = torch.ops._shardline.read_param.default


class Sliced(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()
        self.table = nn.Parameter(torch.randn(13, 9))

    def forward(self, inputs):
        return self.layers(inputs + self.table.t()[: len(inputs)])


@setups(stages=[3], ranks=[2], tiers=False)
def test_whole_graph_gathers_in_both_passes_and_saves_no_weight(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        graphs = []

        def keep(graph, inputs):
            graphs.append(graph.graph)
            return graph

        pair = Pair(setup.config(), Sliced)
        backend = aot_autograd(fw_compiler=keep, partition_fn=min_cut_rematerialization_partition)
        pair.engine.compile(backend, {"fullgraph": True})
        pair.train()

        forward, backward = graphs
        assert len(forward.find_nodes(op="call_function", target=READ)) == 5
        assert len(backward.find_nodes(op="call_function", target=READ)) == 3
        saved = [node.meta["val"].numel() for node in backward.find_nodes(op="placeholder")]
        assert max(saved) == 4 * 37  # The widest activation.


@setups(stages=[3], ranks=[2], paths=["copying"], tiers=False)
def test_inductor(setup):
    @on_ranks(setup.ranks, timeout_s=600)
    def _(rank):
        pair = Pair(setup.config(), Sliced)
        pair.engine.compile(compile_kwargs={"fullgraph": True})
        pair.train()
        assert torch._dynamo.utils.counters["aot_autograd"]["ok"] == 1


@setups(stages=[3], ranks=[2], paths=["shared", "copying"], tiers=False)
def test_graph_breaks_dynamic_shapes_and_evaluation(setup):
    class Broken(Sliced):
        def forward(self, inputs):
            view = self.table.t()
            torch._dynamo.graph_break()
            return self.layers(inputs + view[: len(inputs)])

    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), Broken)
        pair.engine.compile("aot_eager", {"dynamic": True})
        pair.train(regression, steps=2)
        with torch.no_grad():
            inputs = randn(0, 5 + rank, 13)
            torch.testing.assert_close(pair.engine(inputs), pair.reference.model(inputs))
        with pytest.raises(ValueError, match="schedule"):
            pair.engine.compile(schedule=[])


@setups(stages=[3], ranks=[2], paths=["copying"], tiers=False)
def test_a_mode_with_cuda_graphs_does_not_gather_the_whole_model_first(setup, caplog):
    @on_ranks(setup.ranks, timeout_s=600)
    def _(rank):
        logger.addHandler(caplog.handler)
        pair = Pair(setup.config())
        pair.engine.compile(compile_kwargs={"fullgraph": True, "mode": "reduce-overhead"})
        assert "'triton.cudagraphs' is turned off" in caplog.text
        with torch.no_grad():
            inputs = randn(0, 4, 13)
            result, (code,) = run_and_get_code(pair.engine, inputs)
            torch.testing.assert_close(result, pair.reference.model(inputs))
        calls = re.findall(r"(read_param)\.default\(\w|extern_kernels\.(addmm|mm)\(", code)
        reads = [place for place, (read, _) in enumerate(calls) if read]
        assert reads != list(range(len(reads))), "every gather comes before the first product"


def cuda_code(function, *shapes):
    """What Inductor makes of `function` and our passes, for an H100 that need not exist.

    It gets a bf16 tensor of each shape, and then a token.
    """
    from torch._inductor import config, debug, graph, scheduler, virtualized
    from torch._inductor.fx_passes import post_grad

    card = mock.Mock(major=9, minor=0, multi_processor_count=132, warp_size=32)
    card.configure_mock(name="H100", regs_per_multiprocessor=65536, L2_cache_size=50 << 20)
    card.configure_mock(max_threads_per_block=1024, max_threads_per_multi_processor=2048)
    interface = torch._dynamo.device_interface.CudaInterface
    for owner in (torch.cuda, interface, interface.Worker):
        owner.get_device_properties = mock.Mock(return_value=card)
        owner.get_device_capability = mock.Mock(return_value=(9, 0))
        owner.current_device = mock.Mock(return_value=0)
    interface.raise_if_triton_unavailable = scheduler.has_triton = mock.Mock()
    torch.utils._triton.triton_hash_with_backend = mock.Mock(return_value="")

    alignment.register()
    options = for_passes(None, {}) | {"post_grad_custom_post_pass": PostGradPasses((), [])}
    state, mode = virtualized.V, FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with mode:
        inputs = [torch.empty(shape, dtype=torch.bfloat16, device="cuda:0") for shape in shapes]
        inputs.append(torch.empty(1, dtype=torch.int64))
        module = make_fx(function, torch._inductor.decomposition.select_decomp_table())(*inputs)
    module.graph.eliminate_dead_code()
    with config.patch(options), state.set_fake_mode(mode), debug.DebugContext():
        post_grad.view_to_reshape(module)
        post_grad.post_grad_passes(module, False)
        lowering = graph.GraphLowering(module, inputs, shape_env=mode.shape_env, is_backward=True)
        with state.set_graph_handler(lowering), state.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            return lowering.codegen()[0].value


@pytest.mark.cpu_only
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="torch is built without CUDA")
def test_code_for_cuda_keeps_weights_aligned_and_gradients_dense_and_untouched():
    aten, cast = torch.ops.aten, torch.ops.prims.convert_element_type.default

    def backward(incoming, token):
        width = incoming.shape[1]
        weight = READ(token, width * width, incoming.dtype, incoming.device, 0)
        hidden = aten.mm(incoming, aten.view(weight, [width, width]))
        for row in range(5):  # Too dear for Inductor to compute once for each user.
            hidden = aten.add(hidden, aten.select(incoming, 0, row))
        torch.ops.shardline.reduce_grad(cast(hidden, torch.float32), token)
        # Inductor may merge this cast with the gradient's, and then multiply it in place.
        again = aten.squeeze(cast(aten.unsqueeze(hidden, 0), torch.float32), 0)
        later = aten.select(aten.view(aten.mm(again, aten.t(again)), [-1]), 0, 0)
        return (aten.mul(again, later),)

    @on_ranks(1, timeout_s=600)
    def _(rank):
        for width in (1024, 1025):  # On a GPU, Inductor pads rows of the second length.
            code = cuda_code(backward, (512, width)).partition("def call(")[2]
            calls = re.findall(r"= torch\.ops\.shardline\.(\w+)|extern_kernels\.(mm)\(", code)
            expected = ["allgather_param", "wait_allgather", "mm", "release_param", "mm"]
            assert ["".join(call) for call in calls] == expected
            assert len(re.findall(r"assert_alignment\(.*shardline", code)) == 3
            (gradient,) = re.findall(r"reduce_grad\.default\((\w+),", code)
            assert f"{gradient} = empty_strided_cuda((512, {width}), ({width}, 1)," in code
            assert not re.search(rf"= .*\b{gradient}\b.*# reuse", code)
