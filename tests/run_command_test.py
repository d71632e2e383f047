"""`shardline run`, and restarts under it."""

import argparse

import pytest
from interpreter import run_python

from shardline._cli import run
from shardline._config.config import Config
from shardline._job import elastic

SCRIPT = """
import os, sys, time, torch, deepspeed, shardline
attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]
if attempt == "1" and rank == "1":
    time.sleep(2)  # Rank 0 then finds only the address of this rank's predecessor.
shardline.init_distributed()
total = torch.ones(1)
deepspeed.comm.all_reduce(total)
if attempt == "0":
    os._exit(1)
with open(os.path.join(sys.argv[-1], rank), "w") as file:
    print(*sys.argv[1:-1], int(total), file=file)
"""


def test_ranks_get_their_arguments_and_meet_again_after_a_restart(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    flags = ["--num_gpus=2", "--max_restarts", "1", tmp_path / "train.py", "--num_gpus", tmp_path]
    run_python("-m", "shardline", "run", *flags, timeout_s=200)
    for rank in "01":
        assert (tmp_path / rank).read_text() == f"--local_rank={rank} --num_gpus 2\n"


def translate(line, gpus=4, **environment):
    parser = argparse.ArgumentParser()
    run.add_to(parser.add_subparsers())
    flags, variables = run.for_torchrun(
        parser.parse_args(["run", "--module", *line.split(), "script"]), gpus, environment
    )
    return " ".join(flags), variables


def test_slots_and_hosts(tmp_path):
    assert "--nproc-per-node=4 " in translate("")[0]
    assert translate("-i localhost:3,1")[1] == {"CUDA_VISIBLE_DEVICES": "1,3"}
    assert translate("-e localhost:0", 3, CUDA_VISIBLE_DEVICES="4,5,7")[1] == {
        "CUDA_VISIBLE_DEVICES": "5,7"
    }
    (tmp_path / "hosts").write_text("a slots=4 # first\n\nb slots=2\nc slots=4\n")
    flags, _ = translate(f"-H {tmp_path}/hosts -e a --no_ssh --node_rank 0 --no_local_rank")
    assert flags == (
        "--nproc-per-node=2 --max-restarts=0 --nnodes=2 --node-rank=0 --master-addr=b "
        "--master-port=29500 --module -- script"
    )


def test_a_range_of_hosts_in_either_spelling():
    flags, variables = translate("--num_nodes 2:4 --rdzv_endpoint a:29500")
    assert "--max-restarts=10 --nnodes=2:4 --rdzv-backend=c10d --rdzv-endpoint=a:29500 " in flags
    assert variables == {"_SHARDLINE_RENDEZVOUS": "a:29500 default", elastic.VARIABLE: "2,3,4"}
    theirs = "--elastic_training --min_elastic_nodes 2 --max_elastic_nodes 4 --master_addr a"
    assert translate(theirs) == (flags, variables)
    assert translate("--num_nodes 8,2,4 --rdzv_endpoint [::1] --rdzv_id job")[1] == {
        "_SHARDLINE_RENDEZVOUS": "[::1]:29400 job",
        elastic.VARIABLE: "2,4,8",
    }


def batch_sizes(monkeypatch, hosts, given):
    """On hosts of two ranks, of which there may be four."""
    monkeypatch.setenv(elastic.VARIABLE, "1,2,3,4")
    monkeypatch.setenv("GROUP_WORLD_SIZE", str(hosts))
    keys = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
    source = {key: value for key, value in zip(keys, given, strict=True) if value}
    config = Config(source, 2 * hosts, is_job=True)
    return tuple(config[key] for key in keys)


@pytest.mark.parametrize("given", [(48, 2, 3), (48, 2, 5), (48, 2, 0), (48, 0, 3), (0, 2, 3)])
def test_only_the_accumulation_changes_with_the_hosts(monkeypatch, given):
    for hosts in range(1, 5):
        assert batch_sizes(monkeypatch, hosts, given) == (48, 2, 12 // hosts)


def test_hosts_that_cannot_keep_the_batch(monkeypatch):
    for hosts, given in [(3, (0, 2, 0)), (4, (0, 2, 0)), (3, (16, 2, 0)), (1, (16, 2, 0))]:
        with pytest.raises(ValueError, match=r"may have 3 host.*--num_nodes 1,2,4$"):
            batch_sizes(monkeypatch, hosts, given)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--num_gpus 5", "5 ranks need as many GPUs"),
        ("--num_gpus 0", "--num_gpus must be at least 1"),
        ("-i localhost:4", "there is no GPU 4"),
        ("-i other:0", "'other:0' is no HOST"),
        ("--num_nodes 2", "on each of the 2 hosts with --node_rank"),
        ("--num_nodes 2 --node_rank 1", "need --master_addr"),
        ("--num_nodes 2 --node_rank 2", "counted from 0"),
        ("--num_nodes 1:2", "a range of hosts needs --rdzv_endpoint"),
        ("--num_nodes 3:2 --rdzv_endpoint a", "--num_nodes must be at least 1.*'3:2'"),
        ("--num_nodes 0,2 --rdzv_endpoint a", "--num_nodes must be at least 1"),
        ("--rdzv_endpoint a:0", "'a:0' is no HOST or HOST:PORT"),
        ("--rdzv_endpoint a --node_rank 0", "omit --node_rank"),
        ("--rdzv_endpoint a --master_port 1", "replaces --master_addr and --master_port"),
        ("--rdzv_endpoint a --rdzv_id a/b", "--rdzv_id may have letters"),
        ("--rdzv_endpoint a --rdzv_conf timeout=1", "no key 'timeout'. It has join_timeout"),
        ("--rdzv_endpoint a --rdzv_conf join_timeout=nan", "must be a positive number"),
        ("--rdzv_endpoint a --rdzv_conf is_host=2", "must be true or false"),
        ("--rdzv_conf join_timeout=1", "--rdzv_conf needs --rdzv_endpoint"),
        ("--rdzv_id a", "--rdzv_id needs --rdzv_endpoint"),
        ("--max_restarts -1", "--max_restarts must be at least 0"),
        ("--min_elastic_nodes 2", "need --elastic_training"),
        ("--elastic_training --master_addr a", "needs --max_elastic_nodes"),
        ("--elastic_training --num_nodes 2", "needs --master_addr or --rdzv_endpoint"),
    ],
)
def test_bad_flags(line, message):
    with pytest.raises(ValueError, match=message):
        translate(line)
