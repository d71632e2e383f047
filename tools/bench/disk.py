"""The disk benchmark: direct I/O on one file, against fio and DeepSpeed's handle.

docs/performance.md has the method. It needs fio, and for DeepSpeed a compiler and libaio's headers.
"""

import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import launch
import peers
import tables

BLOCK, DEPTH = 1 << 20, 32
CASES = ("new file", "overwrite", "read")
# fio is measured with each, and gets the best.
FIO_ENGINES = {
    "fio io_uring": ["--ioengine=io_uring"],
    "fio io_uring, registered": ["--ioengine=io_uring", "--fixedbufs", "--registerfiles"],
    "fio io_uring, registered, huge pages": [
        "--ioengine=io_uring",
        "--fixedbufs",
        "--registerfiles",
    ],
    "fio libaio": ["--ioengine=libaio"],
}
HANDLES = ["shardline pinned", "deepspeed pinned", "shardline unpinned", "deepspeed unpinned"]
RIVALS = {
    "shardline pinned": ["deepspeed pinned", *FIO_ENGINES],
    "shardline threads": ["deepspeed pinned", *FIO_ENGINES],
    "shardline unpinned": ["deepspeed unpinned"],
}

Speeds = dict[str, float]  # GiB/s, by case.


def _fio(system: str, path: Path, size: int) -> Speeds:
    tunables = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} if "huge" in system else {}

    def speed(direction: str) -> float:
        command = ["fio", "--name=job", f"--filename={path}", f"--rw={direction}", f"--size={size}"]
        command += [f"--bs={BLOCK}", f"--iodepth={DEPTH}", "--direct=1", "--output-format=json"]
        output = subprocess.run(
            command + FIO_ENGINES[system],
            env=os.environ | tunables,
            check=True,
            capture_output=True,
            timeout=600,
        )
        return float(json.loads(output.stdout)["jobs"][0][direction]["bw_bytes"]) / 2**30

    return {case: speed("read" if case == "read" else "write") for case in CASES}


def table(runs: dict[str, list[Speeds]]) -> str:
    def median(system: str, case: str) -> float:
        return statistics.median(run[case] for run in runs[system])

    def cell(system: str, case: str) -> str:
        text = tables.spread([run[case] for run in runs[system]])
        if system in RIVALS:
            best = max(median(rival, case) for rival in RIVALS[system])
            text += f" **{median(system, case) / best:.2f}**"
        return text

    rows = [[system, *(cell(system, case) for case in CASES)] for system in runs]
    return tables.table(["System", *map(str.capitalize, CASES)], rows)


def main() -> None:
    parser = peers.make_parser(__doc__, swap=True)
    parser.add_argument("--rounds", type=peers.positive, default=3)
    parser.add_argument("--mib", type=peers.positive, default=2048, help="the file's size")
    args = parser.parse_args()
    if not shutil.which("fio"):
        parser.error("fio is not on the PATH")

    python, size = peers.prepare(args.environment, args.wheel), args.mib << 20
    args.swap.mkdir(parents=True, exist_ok=True)
    runs: dict[str, list[Speeds]] = {s: [] for s in [*HANDLES, "shardline threads", *FIO_ENGINES]}
    for _ in range(args.rounds):
        for system, done in runs.items():
            with tempfile.TemporaryDirectory(dir=args.swap) as directory:
                path = Path(directory, "file")
                if system in FIO_ENGINES:
                    done.append(_fio(system, path, size))
                else:
                    arguments: list[object] = [*system.split(), path, size, BLOCK, DEPTH]
                    speeds = launch.run(python, "disk_run.py", arguments, ranks=1)
                    done.append(dict(zip(CASES, speeds, strict=True)))
            time.sleep(1)  # The file system frees the file in the background.
    peers.save_json(args.json, runs)
    print(table(runs))


if __name__ == "__main__":
    main()
