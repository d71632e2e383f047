"""A GPU that stays stuck holds up neither Ctrl-C nor the exit."""

import os
import signal
import subprocess
import sys
import threading

import gpus
import pytest
from parity import Pair, regression
from ranks import Setup, on_ranks

simulated = pytest.mark.skipif(gpus.MODE != "simulated", reason="it needs the simulated GPU")


@simulated
def test_ctrl_c_ends_a_wait_for_a_collective_that_has_stalled():
    @on_ranks(2)
    def _(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pair = Pair(Setup(2, 2, "gpu").config(timeout_s=600))
        pair.train()
        pair.engine.backward(regression(pair.engine, rank))
        if rank == 1:
            gpus.simulator().SimulateFailure(b"nccl kernel")
            with pytest.raises(RuntimeError, match="rank 0 was interrupted"):
                pair.engine.step()
            return
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            pair.engine.step()


@simulated
def test_ctrl_c_ends_the_wait_of_an_engine_that_is_closing():
    @on_ranks(1)
    def _(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        config = Setup(2, 1, "gpu").config(timeout_s=600)
        config["shardline"]["share_memory"] = False
        pair = Pair(config)
        gpus.simulator().SimulateFailure(b"nccl kernel")
        pair.engine.backward(regression(pair.engine, rank))
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            pair.engine.destroy()


STUCK = """
import sys, time
import gpus, torch.distributed as dist
from parity import Pair
from ranks import Setup

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
gpus.start(0, 1)
pair = Pair(Setup(3, 1, "gpu", ("cpu", "cpu")).config(timeout_s=600))
pair.train(steps=1)
gpus.simulator().SimulateStall()
gpus.simulator().SimulateFailure(b"nccl background")
try:
    pair.train(steps=1000)
except RuntimeError:
    if sys.argv[1] == "lingers":
        time.sleep(600)
    raise
"""


@simulated
@pytest.mark.parametrize("script", ["raises", "lingers"])
def test_a_process_exits_though_a_kernel_of_its_own_never_ends(script):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", STUCK, script]
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=200, check=False
    )
    assert result.returncode == 1, result.stderr
    assert "on rank 0: NCCL failed in" in result.stderr
    assert ("its GPU is still stuck" in result.stderr) == (script == "lingers")
