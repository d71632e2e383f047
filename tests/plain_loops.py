"""Runs one training loop under `shardline.shard`, and in one plain process with all ranks' data."""

import gpus
import torch
import torch.distributed as dist
from parity import ADAMW, mlp, regression

import shardline


def loop_config(setup, **extra):
    config = setup.config(**extra)
    del config["train_micro_batch_size_per_gpu"]
    return config


def sharded(setup, make_model=mlp, make_optimizer=ADAMW, **extra):
    """Every rank starts from different weights."""
    torch.manual_seed(dist.get_rank())
    model = make_model()
    optimizer = make_optimizer(list(model.parameters()))
    return shardline.shard(model, optimizer, setup.stage, config=loop_config(setup, **extra))


def plain(make_model=mlp, make_optimizer=ADAMW):
    torch.manual_seed(0)
    model = make_model().cuda() if gpus.CUDA else make_model()
    return model, make_optimizer(list(model.parameters()))


def own_loss(model, loss_of=regression):
    """A function from a batch's number to this rank's loss."""
    return lambda number: loss_of(model, 100 * number + 2 * dist.get_rank())


def mean_loss(model, loss_of=regression):
    """The same, for the mean of all ranks' losses."""
    ranks = range(dist.get_world_size())
    return lambda number: sum(loss_of(model, 100 * number + 2 * r) for r in ranks) / len(ranks)


def assert_same_weights(model, reference, tolerance=2e-6):
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(
            ours.detach().clone(),
            theirs.detach(),
            atol=tolerance,
            rtol=0,
            msg=f"{name}: {{}}".format,
        )


def compare(setup, loop, make_model=mlp, make_optimizer=ADAMW, loss_of=regression, **extra):
    """`loop(model, optimizer, loss)` may return values, which must be the same as well."""
    reference, its_optimizer = plain(make_model, make_optimizer)
    expected = loop(reference, its_optimizer, mean_loss(reference, loss_of))
    model, optimizer = sharded(setup, make_model, make_optimizer, **extra)
    found = loop(model, optimizer, own_loss(model, loss_of))
    torch.testing.assert_close(found, expected, atol=2e-6, rtol=2e-5, msg=f"{loop}: {{}}".format)
    assert_same_weights(model, reference)
    return model, optimizer
