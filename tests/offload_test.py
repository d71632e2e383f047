"""What offload adds to the parity suites, which also run in every tier."""

import os
import re
import resource
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from parity import ADAMW, SGD, Pair, mlp, regression
from ranks import Setup, on_ranks
from swapping import scribble, swap_files

import shardline
from shardline.utils import logger, safe_get_full_optimizer_state

PATHS = pytest.mark.parametrize("path", ["shared", "gloo"])


def wide():
    """A shard of its largest weight is several times any buffer of a test."""
    return mlp(13, 301, 401, 3)


def on_disk(directory, stage=3, path="shared", weights=True, **extra):
    disk = {"device": "nvme", "nvme_path": directory}
    zero = {"offload_optimizer": disk} | ({"offload_param": disk} if weights else {})
    return Setup(stage, 0, path).config(zero, **extra)


def expect_on_all_ranks(action, *fragments):
    with pytest.raises(RuntimeError) as caught:
        action()
    for fragment in fragments:
        assert str(fragment) in str(caught.value)


@pytest.mark.parametrize(("stage", "weights"), [(1, False), (2, False), (3, False), (3, True)])
@pytest.mark.parametrize("precision", [{}, {"bf16": {"enabled": True}}], ids=["fp32", "bf16"])
def test_the_disk_changes_no_bit(stage, weights, precision, tmp_path):
    @on_ranks(3)
    def _(rank):
        extra = precision | {"gradient_accumulation_steps": 2}
        results = []
        for config in (
            on_disk(tmp_path, stage, weights=weights, **extra),
            Setup(stage, 3, "shared").config(**extra),
        ):
            torch.manual_seed(0)
            model = wide()
            engine = shardline.initialize(model=model, optimizer=ADAMW, config=config)[0]
            for step in range(6):
                engine.backward(regression(engine, 10 * step + rank))
                engine.step()
            params = list(model.parameters())
            moments = [safe_get_full_optimizer_state(param, "exp_avg_sq") for param in params]
            results.append([param.detach().clone() for param in params] + moments)
        assert all(map(torch.equal, *results))


def test_space_is_taken_at_the_start_and_given_back(tmp_path):
    @on_ranks(2)
    def _(rank):
        def taken():
            sizes = {link.stat().st_ino: link.stat() for link in swap_files(tmp_path)}.values()
            assert all(size.st_mode & 0o077 == 0 for size in sizes)
            return sum(size.st_size for size in sizes), sum(size.st_blocks * 512 for size in sizes)

        pair = Pair(on_disk(tmp_path), wide, ADAMW)
        length, space = taken()
        assert space >= length >= 16 * sum(p.numel() for p in pair.model.parameters()) / 2
        pair.train(steps=2)
        assert taken()[0] == length
        assert list(tmp_path.iterdir()) == []
        pair.engine.destroy()
        assert taken()[0] < length / 3
        weights = [param.detach().clone() for param in pair.model.parameters()]
        torch.testing.assert_close(weights, pair.reference.masters, atol=pair.tolerance, rtol=0)


def test_a_killed_rank_leaves_no_file(tmp_path):
    @on_ranks(2, may_die=[1])
    def _(rank):
        pair = Pair(on_disk(tmp_path), wide, ADAMW)
        pair.train(steps=1)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        expect_on_all_ranks(pair.train, "rank 1")

    assert list(tmp_path.iterdir()) == []


def test_two_jobs_share_a_path_and_need_no_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/proc/no-home")

    @on_ranks(2)
    def _(rank):
        pairs = [Pair(on_disk(tmp_path / "new/swap"), wide, make) for make in (ADAMW, SGD)]
        for pair in pairs * 2:
            pair.train(steps=1)


def test_ranks_may_have_different_paths(tmp_path):
    @on_ranks(2)
    def _(rank):
        pair = Pair(on_disk(tmp_path / str(rank)))
        pair.train(steps=1)
        assert swap_files(tmp_path / str(rank))


@PATHS
@pytest.mark.parametrize("fault", ["limit", "file"])
def test_a_disk_that_one_rank_cannot_use_stops_all_at_the_start(path, fault, tmp_path):
    (tmp_path / "file").touch()

    @on_ranks(3)
    def _(rank):
        directory = tmp_path / "file/swap" if (rank, fault) == (1, "file") else tmp_path
        if (rank, fault) == (1, "limit"):
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 20, 64 << 20))
        model = torch.nn.Linear(4200, 4200) if fault == "limit" else mlp()
        config = on_disk(directory, path=path)
        expect_on_all_ranks(
            lambda: shardline.initialize(model=model, optimizer=ADAMW, config=config),
            *("rank 1 cannot", tmp_path),
            "File too large" if fault == "limit" else "Not a directory",
        )
        assert all(type(param) is torch.nn.Parameter for param in model.parameters())


def truncate(link):
    os.truncate(link, 0)


@PATHS
@pytest.mark.parametrize("weights", [False, True])
@pytest.mark.parametrize("harm", [truncate, scribble])
def test_a_damaged_swap_file_stops_all_ranks(path, weights, harm, tmp_path):
    @on_ranks(3)
    def _(rank):
        pair = Pair(on_disk(tmp_path, path=path, weights=weights), wide, ADAMW)
        pair.train(steps=2)
        for link in swap_files(tmp_path) if rank == 2 else ():
            harm(link)
        dist.barrier()
        expect_on_all_ranks(pair.train, "rank 2 cannot read", f"the swap file in '{tmp_path}'")


def test_destroy_reports_a_failure_of_the_last_update(tmp_path):
    @on_ranks(1)
    def _(rank):
        config = on_disk(tmp_path, weights=False)
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
        pair = Pair(config, wide, ADAMW)
        pair.train(steps=1)
        for link in swap_files(tmp_path):
            os.truncate(link, 0)
        pair.engine.backward(regression(pair.engine, 0))
        pair.engine.step()
        with pytest.raises(RuntimeError, match="cannot read"):
            pair.engine.destroy()
        pair.engine.destroy()


@pytest.mark.parametrize("offloaded", [False, True])
def test_a_budget_that_is_too_small_is_refused_with_one_that_is_enough(offloaded, tmp_path):
    @on_ranks(2)
    def _(rank):
        def config(budget):
            sizes = {"reduce_bucket_size": 5e8, "stage3_prefetch_bucket_size": 5e7}
            whole = on_disk(tmp_path) if offloaded else Setup(3, 2, "copying").config()
            whole["zero_optimization"] |= sizes
            whole["shardline"]["memory_budget"] = {"host": budget}
            return whole

        with pytest.raises(ValueError, match=r"memory_budget\.host is 1024 bytes") as caught:
            Pair(config("1 KiB"), wide, ADAMW)
        least = int(re.search(r"can be met is (\d+) bytes", str(caught.value))[1])
        with pytest.raises(ValueError, match=f"can be met is {least} bytes"):
            Pair(config(least - 1), wide, ADAMW)
        peaks = []
        for budget in (least, "1GB"):
            pair = Pair(config(budget), wide, ADAMW)
            pair.train(steps=2)
            waiting = pair.engine._session.runtime.native.peaks()[1]
            peaks.append(pair.engine.memory_report()["peak"]["device"] + waiting)
        assert peaks[0] <= least < peaks[1]


@pytest.mark.parametrize(
    ("zero", "extra", "idle"),
    [
        ({"stage": 2, "offload_param": {"device": "nvme"}}, {}, {"offload_param"}),
        ({"offload_optimizer": {"device": "cpu", "pin_memory": True}}, {}, {"offload_optimizer"}),
        ({"stage": 1, "offload_optimizer": {"device": "CPU"}}, {}, {"offload_optimizer"}),
        ({}, {"aio": {"queue_depth": 8, "use_gds": True}}, {"aio"}),
        ({}, {"shardline": {"memory_budget": {"device": 1, "host": "1GiB"}}}, {"device"}),
        ({"offload_param": {"device": "none", "buffer_size": "auto"}}, {"aio": None}, set()),
        (
            {"stage": 1, "offload_optimizer": {"device": "nvme", "nvme_path": ".", "ratio": 0.5}},
            {"aio": {"block_size": 4096, "single_submit": True, "use_gds": True}},
            {"ratio", "use_gds"},
        ),
    ],
)
def test_keys_that_change_nothing_are_reported_once(zero, extra, idle, caplog, tmp_path):
    @on_ranks(1)
    def _(rank):
        os.chdir(tmp_path)
        logger.addHandler(caplog.handler)
        base = {"train_batch_size": 1, "gradient_clipping": 0, "zero_optimization": zero}
        Pair(base | extra).train(steps=1)
        keys = [record.args[0] for record in caplog.records if "no effect" in record.msg]
        assert sorted(key.rpartition(".")[2] for key in keys) == sorted(idle)


def mapped_bytes():
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


@pytest.mark.cpu_only
def test_a_forked_child_reads_the_weights_and_gets_no_optimizer_state():
    @on_ranks(1)
    def _(rank):
        pair = Pair(Setup(2, 1, "shared").config(), lambda: mlp(13, 1500, 1500, 3), ADAMW)
        pair.engine.backward(regression(pair.engine, 0))
        pair.engine.step()
        weight = pair.model[2].weight
        expected, parents = weight.detach().clone(), mapped_bytes()
        if (child := os.fork()) == 0:
            code = 1
            try:
                assert parents - mapped_bytes() > 2.5 * weight.nbytes  # Gradients and two moments.
                assert torch.equal(weight, expected)
                with pytest.raises(RuntimeError, match="a forked process"):
                    safe_get_full_optimizer_state(weight, "exp_avg")
                pair.engine._session.runtime.close()
                code = 0
            finally:
                os._exit(code)
        assert os.waitpid(child, 0)[1] == 0
        assert safe_get_full_optimizer_state(weight, "exp_avg").any()
