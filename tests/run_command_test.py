"""`shardline run`, and restarts under it."""

import argparse

import pytest
from interpreter import run_python

from shardline._cli import run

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
    ],
)
def test_bad_flags(line, message):
    with pytest.raises(ValueError, match=message):
        translate(line)
