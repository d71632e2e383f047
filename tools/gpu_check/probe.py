"""Describes the GPUs and finds torch's NCCL, or exits with what is missing."""

import re
from pathlib import Path

import child

from shardline._doctor import machine
from shardline._job.gpu import require_gpu


def main() -> None:
    if not child.REHEARSAL:
        try:
            require_gpu(0, "the checks need a GPU", "--rehearse runs without one")
        except ValueError as error:
            raise SystemExit(str(error)) from None
        if machine.count_gpus() == 0:
            raise SystemExit("the checks need a GPU, but DS_ACCELERATOR is 'cpu'. Unset it")
    facts = machine.describe()
    if child.REHEARSAL:
        facts["GPUs"] = "none: this is a rehearsal on simulated GPUs and the CPU"
    nccl = re.search(r"(/\S*)/libnccl\.so", Path("/proc/self/maps").read_text())
    description = "\n".join(f"- {name}: {value}" for name, value in facts.items())
    child.report({"description": description, "nccl_directory": nccl[1] if nccl else ""})


if __name__ == "__main__":
    main()
