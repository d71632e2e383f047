"""The Trainer in a job that is restarted: from snapshots, the hosts' own disks and other hosts."""

import contextlib
import json
import os

import pytest
import torch
import transformers
from hf_runs import arguments, auto_config, load, save_tiny_model, texts, unedited_arguments
from ranks import Setup, as_torchrun, on_ranks
from restarting import Job
from safetensors.torch import load_file
from transformers.trainer_utils import get_last_checkpoint

from shardline import hf
from shardline._job import elastic

pytestmark = pytest.mark.cpu_only

STEPS = 8
LOGGED = ("step", "loss", "learning_rate", "eval_loss")


class Killed(BaseException):
    pass


class Kill(transformers.TrainerCallback):
    """In the middle of the step after `step`."""

    def __init__(self, began_at, step):
        self.began_at, self.step, self.trainer = began_at, step, None

    def on_train_begin(self, args, state, control, **_):
        assert state.global_step == self.began_at

    def on_substep_end(self, args, state, control, **_):
        if state.global_step == self.step:
            self.trainer.engine.wait_for_checkpoint()
            raise Killed


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


def life(tiny, result, began_at=0, until=STEPS, own=None, unedited=False, dropout=True, **extra):
    def body(rank):
        as_torchrun()
        os.environ["GROUP_WORLD_SIZE"] = os.environ["WORLD_SIZE"]
        if extra.get("save_on_each_node"):
            os.environ["LOCAL_RANK"] = "0"
        config = auto_config(Setup(3, 2, "copying"))
        config["shardline"] |= own or {}
        settings = {"output_dir": result.with_suffix(".run"), "max_steps": STEPS} | extra
        settings = {"save_steps": 3, "eval_strategy": "no"} | settings
        os.makedirs(directory := settings.pop("output_dir"), exist_ok=True)
        args = (unedited_arguments if unedited else arguments)(directory, config, **settings)
        model = transformers.GPT2LMHeadModel.from_pretrained(tiny) if dropout else load(tiny)
        kind = transformers.Trainer if unedited else hf.Trainer
        kill = Kill(began_at, until)
        kill.trainer = trainer = kind(
            model, args, train_dataset=texts(24), eval_dataset=texts(7), callbacks=[kill]
        )
        with contextlib.suppress(Killed):
            trainer.train(args.resume_from_checkpoint or get_last_checkpoint(directory))
            trainer.save_model(str(result))
            if rank == 0:
                logs = trainer.state.log_history[:-1]
                (result / "log").write_text(
                    json.dumps([[log.get(k) for k in LOGGED] for log in logs])
                )

    return body


def assert_same(first, second, **tolerance):
    weights = (load_file(path / "model.safetensors") for path in (first, second))
    torch.testing.assert_close(*weights, **tolerance or {"rtol": 0, "atol": 0})
    logs = [json.loads((path / "log").read_text()) for path in (first, second)]
    assert [log[0] for log in logs[0]] == [log[0] for log in logs[1]]
    assert tolerance or logs[0] == logs[1]


@pytest.mark.parametrize("unedited", [False, True])
def test_it_goes_on_from_a_snapshot_or_a_newer_checkpoint(unedited, tiny, tmp_path):
    on_ranks(2)(life(tiny, tmp_path / "unbroken", unedited=unedited))
    with Job(tmp_path, [0, 1]) as job:
        for began_at, until, every_steps in [(0, 2, 1), (2, 4, 1), (4, 6, 5), (6, STEPS, 1)]:
            own = {"snapshot": {"every_steps": every_steps}}
            job.attempt(life(tiny, tmp_path / "broken", began_at, until, own, unedited))
            job.lose(began_at // 2 % 2)
    assert_same(tmp_path / "broken", tmp_path / "unbroken")


def test_it_goes_on_from_the_hosts_own_disks_with_its_best_model(tiny, tmp_path):
    best = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}
    best |= {"greater_is_better": True, "metric_for_best_model": "loss"}
    on_ranks(3)(life(tiny, tmp_path / "unbroken", **best))
    local = best | {"save_on_each_node": True, "output_dir": "run"}
    with Job(tmp_path, [0, 1, 2]) as job:
        job.attempt(life(tiny, tmp_path / "broken", 0, 7, **local))
        job.lose(0)
        # As if host 2 had been killed just before it renamed its checkpoint.
        (staging := job.disk(2) / "run/.checkpoint.partial").mkdir()
        (job.disk(2) / "run/checkpoint-6").rename(staging / "checkpoint-6")
        job.attempt(life(tiny, tmp_path / "broken", 6, **local))
    assert_same(tmp_path / "broken", tmp_path / "unbroken")


def test_a_shared_directory_and_a_checkpoint_that_has_gone_do_no_harm(tiny, tmp_path):
    own = {"snapshot": {"every_steps": 1}}
    settings = {"save_on_each_node": True, "save_total_limit": 1}
    result, gone = tmp_path / "broken", str(tmp_path / "broken.run/checkpoint-3")
    with Job(tmp_path, [0, 1]) as job:
        job.attempt(life(tiny, result, 0, 7, own, **settings))
        assert os.listdir(tmp_path / "broken.run") == ["checkpoint-6"]
        job.attempt(life(tiny, result, 7, STEPS, own, resume_from_checkpoint=gone, **settings))
    assert (result / "model.safetensors").exists()


def test_fewer_hosts_keep_the_global_batch(tiny, tmp_path, monkeypatch):
    on_ranks(2)(life(tiny, tmp_path / "unbroken", dropout=False))
    monkeypatch.setenv(elastic.VARIABLE, "1,2")
    own = {"snapshot": {"every_steps": 1}}
    with Job(tmp_path, [0, 1]) as job:
        for hosts, began_at, until in [([0, 1], 0, 2), ([1], 2, 5), ([1, 2], 5, STEPS)]:
            job.hosts = hosts
            job.attempt(life(tiny, tmp_path / "broken", began_at, until, own, dropout=False))
    assert_same(tmp_path / "broken", tmp_path / "unbroken", rtol=1e-4, atol=1e-5)
