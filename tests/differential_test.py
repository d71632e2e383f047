"""Random models and loops against one plain process. SHARDLINE_RUN_SEEDS=0-99 runs more."""

import os
import zlib

import pytest
import random_runs
from ranks import on_ranks, setups

from shardline._session.backward_passes import BackwardPasses


def seeds_of(setup):
    if span := os.environ.get("SHARDLINE_RUN_SEEDS"):
        first, last = map(int, span.split("-"))
        return range(first, last + 1)
    first = zlib.crc32(str(setup).encode()) % 1000
    return range(first, first + 2)


@setups(ranks=(2, 3), paths=["copying", "shared"])
def test_random_runs_match_plain_pytorch(setup, tmp_path):
    @on_ranks(setup.ranks)
    def _(rank):
        for seed in seeds_of(setup):
            random_runs.run(setup, seed, tmp_path)


@setups(stages=(3,), ranks=(2,), paths=["copying"], tiers=False)
def test_an_error_of_one_percent_in_one_gradient_is_caught(setup, tmp_path):
    @on_ranks(setup.ranks)
    def _(rank):
        reduce = BackwardPasses._reduce

        def reduce_wrongly(passes, index, gradient):
            wrong = passes._handles[index].name == "head.bias"
            reduce(passes, index, gradient * 1.01 if wrong else gradient)

        for seed in range(4):
            BackwardPasses._reduce = reduce
            random_runs.run(setup, seed, tmp_path)
            BackwardPasses._reduce = reduce_wrongly
            with pytest.raises(AssertionError, match="not close"):
                random_runs.run(setup, seed, tmp_path)
