"""The loader for `training_data`."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
from parity import SGD, mlp, regression
from ranks import Setup, on_ranks
from torch.utils.data import DataLoader, DistributedSampler

import shardline
from shardline._job import elastic
from shardline.utils import RepeatingLoader

DATA = list(range(23))


def start(**extra):
    config = Setup(1, 0, "shared").config(train_micro_batch_size_per_gpu=2, **extra)
    arguments = {"training_data": DATA, "collate_fn": list, "config": config}
    return shardline.initialize(model=mlp(), optimizer=SGD, **arguments)[::2]


def of_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.mark.parametrize("drop_last", [False, True])
def test_each_round_has_the_samples_that_a_distributed_sampler_gives(drop_last):
    @on_ranks(3)
    def _(rank):
        data = list(range(20))
        engine, _ = start(dataloader_drop_last=drop_last)
        loader, sampler = engine.deepspeed_io(data), DistributedSampler(data)
        plain = DataLoader(data, 2, sampler=sampler, collate_fn=list, drop_last=drop_last)
        random = torch.get_rng_state()
        epochs = [list(loader) for _ in range(2)]
        assert torch.equal(random, torch.get_rng_state())
        for epoch, batches in enumerate(epochs):
            sampler.set_epoch(epoch)
            assert len(loader) == len(batches) == len(plain)
            for both in zip(batches, plain, strict=True):
                ours, theirs = (sorted(itertools.chain(*of_all_ranks(b))) for b in both)
                assert ours == theirs
        loader.data_sampler.set_epoch(0)
        assert list(loader) == epochs[0]
        assert next(iter(engine.deepspeed_io(data, 1, "eval"))) == [rank]


def test_the_position_resumes_on_other_ranks(tmp_path):
    def train(engine, batches, micro_steps):
        seen = []
        for batch in itertools.islice(batches, micro_steps):
            engine.backward(regression(engine, 0))
            engine.step()
            seen += of_all_ranks(batch)
        return seen

    @on_ranks(2)
    def _(rank):
        engine, loader = start(gradient_accumulation_steps=2)
        batches = RepeatingLoader(loader)
        train(engine, batches, 8)
        later = train(engine, batches, 1)
        engine.save_checkpoint(tmp_path)  # Within a window.
        torch.save(later + train(engine, batches, 2), tmp_path / f"{rank}.pt")

    @on_ranks(1)
    def _(rank):
        engine, loader = start(gradient_accumulation_steps=4)
        batches = RepeatingLoader(loader)
        engine.load_checkpoint(tmp_path)
        assert train(engine, batches, 6) == torch.load(tmp_path / "0.pt")


@pytest.mark.parametrize("drop_last", [False, True])
def test_an_elastic_job_has_the_same_steps_on_any_hosts_at_the_end_of_an_epoch(tmp_path, drop_last):
    per_epoch = 2 if drop_last else 3  # Of 29 samples, 12 in a step.

    def train(hosts, steps, directory):
        @on_ranks(hosts)
        def _(rank):
            os.environ.update({elastic.VARIABLE: "1,2,3", "GROUP_WORLD_SIZE": str(hosts)})
            sizes = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}
            config = Setup(1, 0, "shared").config(dataloader_drop_last=drop_last, **sizes)
            engine, _, loader, _ = shardline.initialize(
                model=mlp(), optimizer=SGD, training_data=range(29), collate_fn=list, config=config
            )
            engine.load_checkpoint(directory)
            assert len(loader) == per_epoch * 6 // hosts
            seen = []
            for batch in itertools.islice(RepeatingLoader(loader), steps * 6 // hosts):
                engine.backward(regression(engine, 0))
                engine.step()
                seen += of_all_ranks(batch)
            torch.save(seen, tmp_path / f"{rank}.pt")
            engine.save_checkpoint(directory)

        return torch.load(tmp_path / "0.pt")

    unbroken = train(3, 7, tmp_path / "unbroken")
    epoch = list(itertools.chain(*unbroken[: 6 * per_epoch]))
    assert (len(epoch), len(set(epoch))) == ((24, 24) if drop_last else (30, 29))
    parts = [train(hosts, steps, tmp_path / "run") for hosts, steps in [(1, 2), (2, 1), (1, 4)]]
    assert list(itertools.chain(*parts)) == unbroken
