"""The representation of sharded parameters holds under torch.compile."""

import pytest
import torch
from parity import Pair, mlp, randn, regression
from ranks import on_ranks, setups
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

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
