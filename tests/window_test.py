"""On the copying path, gathered weights and unreduced gradients do not grow with the model."""

import pytest
from parity import Pair, randn
from ranks import on_ranks, setups
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

WIDTH = 64
LAYER_BYTES = 4 * (WIDTH + 1) * WIDTH
LAYERS = 32


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        self.used = LAYERS

    def forward(self, seed):
        hidden = randn(seed, 2, WIDTH)
        for layer in self.layers[: self.used]:
            hidden = hidden + 0.1 * layer(hidden).tanh()
        return hidden.square().mean()


@setups(stages=[3], ranks=[2, 3], paths=["copying", "gloo"])
@pytest.mark.parametrize("used", [(32, 32, 32), (31, 31, 31), (1, 1, 32)], ids=str)
def test_window_is_fixed(setup, used):
    @on_ranks(setup.ranks)
    def _(rank):
        window = {
            "reduce_bucket_size": WIDTH * WIDTH + 256,
            "stage3_prefetch_bucket_size": 2 * WIDTH * WIDTH,
            "stage3_param_persistence_threshold": WIDTH,
        }
        pair = Pair(setup.config(window, gradient_accumulation_steps=2), Deep)

        # Counted from torch's side as well: how many gradients' storage is alive at once.
        gradients, alive = [], []

        def count(gradient):
            gradients.append(StorageWeakRef(gradient.untyped_storage()))
            alive.append(sum(not storage.expired() for storage in gradients))

        for layer in pair.model.layers:
            layer.weight.register_hook(count)
        for pair.model.used in used:
            pair.reference.model.used = pair.model.used
            pair.train(lambda model, seed: model(seed), steps=1)

        gathered, waiting = pair.engine._session.runtime.native.peaks()
        assert 2 * LAYER_BYTES < gathered < 3.2 * LAYER_BYTES  # The one in use, and two ahead.
        assert 0 < waiting < 6 * LAYER_BYTES  # Four buckets, and the newcomer.
        assert 0 < max(alive) <= 6
