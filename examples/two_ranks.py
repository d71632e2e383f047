"""Starts finetune.py on two ranks, for `bazel run`."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    script = str(Path(__file__).absolute().with_name("finetune.py"))
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // 2)))
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    os.execv(
        sys.executable, [sys.executable, *torchrun, "--nproc-per-node=2", script, *sys.argv[1:]]
    )
