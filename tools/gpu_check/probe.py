"""Describes the GPUs and finds torch's NCCL, or exits with what is missing."""

import re
from pathlib import Path

import child
import torch

from shardline._job.gpu import require_gpu


def main() -> None:
    description = f"A rehearsal on simulated GPUs and the CPU, with torch {torch.__version__}"
    if not child.REHEARSAL:
        try:
            require_gpu(0, "the checks need a GPU", "--rehearse runs without one")
        except ValueError as error:
            raise SystemExit(str(error)) from None
        description = (
            f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)}, "
            f"torch {torch.__version__}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"
        )
    nccl = re.search(r"(/\S*)/libnccl\.so", Path("/proc/self/maps").read_text())
    child.report({"description": description, "nccl_directory": nccl[1] if nccl else ""})


if __name__ == "__main__":
    main()
