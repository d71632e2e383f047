"""`shardline doctor --train` finds faults. gpu_check_test runs all of it, from the wheel."""

import json
import os
import socket
import subprocess
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks

import shardline
from shardline._cli.main import main
from shardline._doctor import rank_process, supervisor, training
from shardline._doctor.reference import MismatchError

# It stands for a rank, and starts at once. FAULTS has a statement for each "scenario rank".
RANK = """
import faulthandler, json, os, signal, sys, time
from multiprocessing.connection import Connection
faulthandler.enable(all_threads=False)
faulthandler.register(signal.SIGRTMIN, all_threads=False)
connection, rank = Connection(int(sys.argv[1])), os.environ["RANK"]
def stuck(): time.sleep(600)
def fail(text): connection.send((False, text)); stuck()
open(sys.argv[2] + "/litter", "w").close()
while name := connection.recv():
    exec(json.loads(os.environ["FAULTS"]).get(f"{name} {rank}", ""))
    if name == "killed_rank":
        os.kill(os.getpid(), 9) if rank == "1" else sys.exit("rank 1 exited")
    if name == "plain_exit":
        break
    connection.send((True, "fine"))
"""


@pytest.fixture
def doctor(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(rank_process, "PROGRAM", (sys.executable, "-S", "-c", RANK))
    monkeypatch.setattr(supervisor, "_AFTER_FAILURE_S", 0.5)

    def run(arguments, faults, code=1):
        monkeypatch.setenv("FAULTS", json.dumps(faults))
        assert main(["doctor", "--train", *arguments.split()]) == code
        assert os.listdir() == []
        return capfd.readouterr().out

    return run


def rows_of(text):
    return {row["name"]: row for row in json.loads(text)["rows"]}


def test_it_goes_on_after_an_error_and_a_crash(doctor, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth7")
    for name in ("NCCL_PLUGIN_TOKEN", "HF_TOKEN"):
        monkeypatch.setenv(name, "hunter2")
    faults = {"stage3 1": "fail('no such thing')", "stage3 0": "stuck()"}
    text = doctor("", faults | {"stage1 0": "os.abort()"})
    assert "--- stage3\nrank 1: failed\nno such thing\n\n" in text
    assert "--- stage1\nrank 0: died: Aborted\nFatal Python error" in text
    assert "pass     stage2" in text and "pass     plain_exit" in text
    assert text.endswith("\nFAILED: stage3, stage1.\n")
    assert "NCCL_SOCKET_IFNAME=eth7" in text and "hunter2" not in text
    assert f"Shardline {shardline.__version__}, torch {torch.__version__}" in text


def test_a_hang_fails_with_its_place_and_what_had_no_time_is_not_passed(doctor):
    faults = {"stage3 1": "stuck()", "stage2 1": "stuck()"}
    rows = rows_of(doctor("--json --timeout 6 --only stage3 stage2 stage1", faults))
    assert [row["outcome"] for row in rows.values()] == ["pass", "FAIL", "not run", "not run"]
    assert "rank 1: was still running" in rows["stage3"]["details"]
    assert "in stuck" in rows["stage3"]["details"]


def test_a_launchers_sigterm_leaves_no_rank_and_no_file(doctor, tmp_path_factory, capfd):
    note = tmp_path_factory.mktemp("note") / "pid"
    fault = f"print(os.getpid(), file=open('{note}', 'w'), flush=True); os.kill(os.getppid(), 15)"
    with pytest.raises(SystemExit, match="143"):
        doctor("", {"stage3 0": f"{fault}; stuck()"})
    assert os.listdir() == [] and not os.path.exists(f"/proc/{int(note.read_text())}")
    text = capfd.readouterr().out
    assert "\npass     start" in text and "INCOMPLETE: stage3, stage2" in text


def test_tasks_that_do_not_meet_still_report():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    secrets = {"NCCL_PLUGIN_PWD": "hunter2", "NCCL_PLUGIN_CREDS": "hunter2"}
    variables = {name: str(value) for name, value in (job | secrets).items()}
    command = [sys.executable, "-m", "shardline", "doctor", "--train", "--only", "start"]
    result = subprocess.run(
        [*command, "--timeout", "1"],
        env=os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )
    assert result.returncode == 1 and result.stdout.endswith("FAILED: launch.\n"), result.stderr
    assert "NCCL_PLUGIN_PWD=(hidden)" in result.stdout and "hunter2" not in result.stdout


def test_a_slow_import_is_no_failure(doctor, tmp_path_factory):
    ((directory := tmp_path_factory.mktemp("site")) / "slow.py").write_text(
        "__import__('time').sleep(600)"
    )
    faults = {"stage3 0": f"sys.path.append('{directory}'); import slow"}
    text = doctor("--timeout 4 --only stage3", faults)
    assert "rank 0: was still importing" in text and "INCOMPLETE: " in text


def test_nothing_runs_if_the_ranks_do_not_start(doctor):
    rows = rows_of(doctor("--json --only stage3", {"start 0": "fail('no network')"}))
    assert [row["outcome"] for row in rows.values()] == ["FAIL", "not run"]


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("killed_rank", "stuck()"),
        ("killed_rank", "print('rank 1 exited'); sys.exit(0)"),
        ("killed_rank", "sys.exit('NCCL WARN rank 1\\nsomething broke')"),
        ("killed_rank", "print('rank 1 exited', file=sys.stderr, flush=True); os.abort()"),
        ("plain_exit", "stuck()"),
        ("plain_exit", "os.abort()"),
    ],
)
def test_a_rank_that_exits_wrongly_fails(doctor, monkeypatch, name, fault):
    monkeypatch.setattr(supervisor, "_AFTER_EXIT_S", 1.0)
    assert doctor(f"--only {name}", {f"{name} 0": fault}).endswith(f"FAILED: {name}.\n")


def test_what_cannot_run_is_skipped_with_its_reason(doctor, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    text = doctor("--ranks 1 --only lora killed_rank", {}, code=0)
    assert "not installed: peft" in text and "it needs two ranks" in text
    assert text.endswith("No GPU was checked. Skipped: lora, killed_rank.\n")


def test_wrong_numbers_are_found(tmp_path):
    @on_ranks(2, stress=False)
    def _(rank):
        setting = training.Setting(tmp_path, tmp_path, 60)
        assert "losses within" in training.stage2(setting)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(MismatchError, match="norms"):
            backward = training.Engine.backward  # Adam and clipping hide a factor from the weights.
            patch.setattr(training.Engine, "backward", lambda self, loss: backward(self, 2 * loss))
            training.stage2(setting)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(MismatchError, match="losses"):
            patch.setattr(shardline.zero, "load_safetensors", lambda *_: None)
            training.safetensors(setting)

        def lose_a_shard(engine):
            weights = finish(engine)
            weights["blocks.2.up.weight"][:97] = training.LanguageModel().blocks[2].up.weight[:97]
            return weights

        finish, training.finish = training.finish, lose_a_shard
        with pytest.raises(MismatchError, match=r"blocks\.2\.up\.weight differs"):
            training.stage3(setting)
        dist.barrier()


# The real ranks, of which rank 1 has a fault in one scenario.
FAULTY = """
import sys
from shardline._cli.main import main
from shardline._doctor import rank_process
rank_process.PROGRAM = (sys.executable, "-c", '''
import os, runpy
from shardline._doctor import training
if os.environ["RANK"] == "1":
    training.stage2 = lambda _: 1 / 0
runpy.run_module("shardline._doctor.rank", run_name="__main__")
''')
sys.exit(main())
"""


def test_the_tasks_of_a_launcher_outlive_their_ranks_and_make_one_report(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        slurm = {"MASTER_PORT": str(free.getsockname()[1]), "SLURM_STEP_NUM_NODES": "1"}
    slurm |= {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    slurm["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    arguments = "--local_rank=0 doctor --train --timeout 600 --only stage2 checkpoint killed_rank"
    tasks = []
    for task in "01":
        (directory := tmp_path / task).mkdir()
        own = {"SLURM_PROCID": task, "SLURM_LOCALID": task, "TMPDIR": str(directory)}
        tasks.append(
            subprocess.Popen(
                [sys.executable, "-c", FAULTY, *arguments.split(), "--json"],
                cwd=directory,
                env=os.environ | slurm | own | {"GLOO_SOCKET_IFNAME": "lo"},
                stdout=subprocess.PIPE,
            )
        )
    first, second = (task.communicate(timeout=900)[0] for task in tasks)
    assert [task.returncode for task in tasks] == [1, 1] and not second
    rows = rows_of(first)
    assert [row["outcome"] for row in rows.values()] == ["pass", "FAIL", "skip", "pass"], rows
    assert rows["stage2"]["details"].startswith("rank 1: failed")
    assert "ZeroDivisionError" in rows["stage2"]["details"]
    assert "--directory that all hosts share" in rows["checkpoint"]["result"]
    assert list(tmp_path.glob("*/*")) == []
