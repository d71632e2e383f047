"""How a script that `launch.run` has started gets its arguments, and leaves its result."""

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist


def start(**types: Callable[[str], object]) -> argparse.Namespace:
    """Joins the ranks over Gloo, with one thread each. Returns these arguments and `directory`."""
    parser = argparse.ArgumentParser()
    for name, convert in (types | {"directory": Path}).items():
        parser.add_argument(name, type=convert)
    args = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    return args


def finish(directory: Path, result: object) -> NoReturn:
    """Collective. Leaves rank 0's result, and ends the process."""
    if dist.get_rank() == 0:
        (directory / "result.json").write_text(json.dumps(result))
    dist.barrier()
    os._exit(0)  # The peers take seconds to shut down.
