"""Checkpoints on the hosts' own disks, and their rotation."""

import os

import pytest
from ranks import on_ranks
from restarting import Job, assert_same_files
from snapshot_runs import STEPS, life, start, train

pytestmark = pytest.mark.cpu_only

LOCAL = {"checkpoint": {"use_node_local_storage": True}, "every_steps": None}


def local_life(began_at, until, path=None, **own):
    def body(rank):
        engine = start(own=own, **LOCAL)
        engine.load_checkpoint("run")
        assert engine.global_steps == began_at
        train(engine, until, lambda: engine.save_checkpoint("run"))
        if path:
            engine.save_16bit_model(path.parent, path.name)

    return body


@pytest.mark.parametrize("async_save", [False, True])
def test_a_job_without_a_shared_disk_outlives_each_of_its_hosts(async_save, tmp_path):
    on_ranks(4)(life(0, STEPS, tmp_path / "unbroken", every_steps=None))
    with Job(tmp_path, [0, 1, 1, 2]) as job:
        for host, (began_at, until) in enumerate([(0, 1), (1, 3), (3, 4)]):
            job.attempt(local_life(began_at, until, async_save=async_save, keep_checkpoints=2))
            job.lose(host)
        job.attempt(local_life(4, STEPS, tmp_path / "broken", keep_checkpoints=2))
        for host, ranks in enumerate([(0, 3), (0, 1, 2), (1, 2, 3)]):
            run = job.disk(host) / "run"
            assert sorted(os.listdir(run)) == ["global_step5", "global_step6", "latest"]
            files = (run / "global_step6").glob("*.safetensors")
            assert sorted(int(file.stem[-5:]) for file in files) == list(ranks)
    assert_same_files(tmp_path / "broken", tmp_path / "unbroken")


def test_it_loads_on_other_hosts_and_two_lost_ones_are_an_error(tmp_path):
    def loads(rank):
        engine = start(**LOCAL)
        assert engine.load_checkpoint("run")[0].endswith("run/global_step2")
        engine.save_16bit_model(tmp_path, "loaded")

    def is_refused(rank):
        with pytest.raises(RuntimeError, match=r"run/global_step2' is not whole.*such as rank 0"):
            start(**LOCAL).load_checkpoint("run")

    def saves(rank):
        engine = start(**LOCAL)
        train(engine, 2, lambda: (engine.save_checkpoint("run"), engine.save_16bit_model(tmp_path)))

    with Job(tmp_path, [0, 1, 2]) as job:
        job.attempt(saves)
        job.hosts = [2, 1]
        job.attempt(loads)
        job.hosts = [2, 3]
        job.attempt(is_refused)
    assert_same_files(tmp_path / "loaded", tmp_path / "pytorch_model.bin")


def test_the_error_for_a_directory_that_is_not_shared_names_the_key(tmp_path):
    def body(rank):
        with pytest.raises(RuntimeError, match=r"or set checkpoint\.use_node_local"):
            start(every_steps=None).save_checkpoint("run")

    with Job(tmp_path, [0, 1]) as job:
        job.attempt(body)


def test_rotation_keeps_the_last_of_each_kind_and_nothing_else_is_touched(tmp_path):
    run = tmp_path / "run"
    for name in ("global_step1/notes", ".global_step2.partial/shard", "../outside/manifest.txtpb"):
        (run / name).parent.mkdir(parents=True)
        (run / name).touch()
    (run / "global_step3").symlink_to(tmp_path / "outside")

    @on_ranks(2)
    def _(rank):
        engine = start(every_steps=None, own={"keep_checkpoints": 2})
        engine.save_checkpoint(run, "best")
        for step in (9, 10, 11, 8):  # The last is that of a run that has gone back.
            engine.save_checkpoint(run, f"global_step{step}")
        engine.save_checkpoint(run, "epoch1-loss0.5")
        for epoch in (2, 3, 4):
            engine.save_checkpoint(run, f"epoch{epoch}-loss0.25", save_latest=False)
        assert engine.load_checkpoint(run)[0].endswith("epoch1-loss0.5")

    assert sorted(os.listdir(run)) == [
        *("best", "epoch1-loss0.5", "epoch3-loss0.25", "epoch4-loss0.25"),
        *("global_step1", "global_step11", "global_step3", "global_step8", "latest"),
    ]
    assert (tmp_path / "outside/manifest.txtpb").exists()
