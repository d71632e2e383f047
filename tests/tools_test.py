"""`shardline doctor` and `bench`, and what all commands have in common."""

import json
import os
import subprocess

import gpus
import pytest

from shardline._cli import hardware, native
from shardline._cli.main import main

ACTIONS = ["doctor", "doctor --train", "plan", "run", "rendezvous"]
ACTIONS += [f"bench {name}" for name in ("comm", "aio", "optimizer", "train")]
ACTIONS += [f"checkpoint {name}" for name in ("inspect", "verify", "export", "import")]


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, code=0):
        try:
            status = main(command.split())
        except SystemExit as stop:
            status = stop.code
        output = capfd.readouterr()
        assert status == code, output
        return json.loads(output.out) if "--json" in command else output.out + output.err

    return run


@pytest.mark.parametrize("action", ACTIONS)
def test_help_and_errors(run, action):
    text = run(f"{action} --help")
    assert "--json" in text and f"shardline {action} " in text.partition("example:")[2]
    error = run(f"{action} --no-such-flag", code=2)
    assert error.startswith("shardline: ") and error.count("\n") == 1


def test_doctor(run):
    found = run("doctor --json --driver no-driver.so")
    assert found["vector instructions"]["ok"] and found["shared memory"]["ok"]
    assert "no-driver.so" in found["GPU"]["detail"] and "driver" in found["GPU"]["remedy"]
    assert "FAILED  disk" in run("doctor --directory absent", code=1)
    assert os.listdir() == []


def test_doctor_finds_a_low_limit():
    command = ["bash", "-c", 'ulimit -v 50000; exec "$0" doctor --json', native._PROGRAM]
    result = subprocess.run(command, capture_output=True, timeout=120, check=False)
    assert result.returncode == 1
    assert "ulimit -v" in json.loads(result.stdout)["shared memory"]["remedy"]


def test_the_gpus_tools_on_a_simulated_one(run, monkeypatch):
    monkeypatch.setenv("SHARDLINE_SIMULATE_GPU", "1")
    found = run(f"doctor --json --driver {gpus.LIBRARY} --nccl {gpus.LIBRARY}")
    assert found["GPU"]["ok"] and found["NCCL"]["ok"], found
    result = run(f"bench optimizer --json --gpu 0 --elements 9000 --driver {gpus.LIBRARY}")
    profile = hardware.find(result["profile"], 2)
    assert not profile.on_host and profile.memory_rate == result["rows"][0]["bytes_per_second"]
    assert "is a GPU's" in run("bench comm", code=2)


def test_the_benchmarks_fill_the_profile_that_the_planner_reads(run, tmp_path):
    comm = run("bench comm --json --ranks 3 --max-bytes 20KiB")
    assert {(row["wrong"], row["size"] % 12) for row in comm["rows"]} == {(0, 0)}
    last = comm["rows"][-1]
    assert last["busbw"] == pytest.approx(last["size"] / last["time_us"] / 1e3 * 2 / 3)
    aio = run("bench aio --json --size 2MiB")
    assert {"block_size", "queue_depth"} < aio["written"].pop("aio").keys()
    update = run("bench optimizer --json --elements 10000")
    train = run("bench train --json --ranks 2 --layers 1 --width 64 --tokens 8 --steps 1")
    assert os.listdir() == ["shardline-profile.json"]

    profile = vars(hardware.find("shardline-profile.json", 2))
    written = comm["written"] | aio["written"] | update["written"] | train["written"]
    assert {"link_rate", "disk_rate", "memory_rate", "fp32_flops"} < written.keys()
    assert written.items() <= profile.items()


@pytest.mark.parametrize("name", ["comm", "aio", "optimizer", "train"])
def test_a_file_that_is_no_profile_is_left_alone(run, name, tmp_path):
    (tmp_path / "config.json").write_text('{"train_batch_size": 8}')
    assert "config.json" in run(f"bench {name} --profile config.json", code=2)
    assert (tmp_path / "config.json").read_text() == '{"train_batch_size": 8}'
