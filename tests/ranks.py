"""Runs a test's body on several forked ranks."""

import dataclasses
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import gpus
import pytest
import torch
import torch._dynamo  # torch.optim imports it on first use; once here is faster than in each rank.
import torch.distributed as dist

PATHS = {
    "shared": {"transport": "shm"},
    "copying": {"transport": "shm", "share_memory": False},
    "gloo": {"transport": "gloo"},
}
# Otherwise each stage runs on each path, and below stage 3 the numbers of ranks take turns.
EVERY_SETUP = bool(os.environ.get("SHARDLINE_EVERY_SETUP"))
RESIDENT = ("none", "none")


@dataclasses.dataclass(frozen=True)
class Setup:
    stage: int
    ranks: int
    path: str
    # The devices of offload_optimizer and offload_param.
    tiers: tuple[str, str] = RESIDENT

    def __str__(self):
        tiers = "" if self.tiers == RESIDENT else "-" + "-".join(self.tiers)
        return f"stage{self.stage}-{self.ranks}ranks-{self.path}{tiers}"

    def _offload(self):
        return {
            name: {"device": device}
            | ({"nvme_path": tempfile.gettempdir()} if device == "nvme" else {})
            for name, device in zip(("offload_optimizer", "offload_param"), self.tiers, strict=True)
            if device != "none"
        }

    def _own_keys(self):
        if self.path != "gpu":
            return PATHS[self.path]
        return {"transport": "nccl", **({"share_memory": False} if self.stage == 3 else {})}

    def config(self, zero=None, timeout_s=60, **extra):
        """Small buckets and windows, so that tiny models take the paths that large ones do."""
        return {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0,
            "zero_optimization": {
                "stage": self.stage,
                "reduce_bucket_size": 2000,
                **(
                    {"stage3_param_persistence_threshold": 30, "stage3_prefetch_bucket_size": 3000}
                    if self.stage == 3
                    else {}
                ),
                **self._offload(),
                **(zero or {}),
            },
            "shardline": {"timeout_s": timeout_s, **self._own_keys()},
            **extra,
        }


def _offloaded(stages, ranks, paths):
    """Each stage with each tier that it has. Sizes and paths take turns, to keep it short."""
    devices = ["cpu", "nvme"] if gpus.MODE else ["nvme"]
    cases = [(stage, (devices[stage % len(devices)], "none")) for stage in stages if 0 < stage < 3]
    if 3 in stages:
        cases += [(3, (devices[0], "none")), *((3, (device, device)) for device in devices)]
    cases = cases[::-1]
    return [
        Setup(stage, ranks[::-1][i % len(ranks)], list(paths)[(i + 2) % len(paths)], tiers)
        for i, (stage, tiers) in enumerate(cases)
    ]


def setups(stages=range(4), ranks=(1, 2, 3), paths=PATHS, gpu=True, tiers=True):
    """GPUs run what the copying path does. They start slowly, so only stage 3 gets every size."""
    matrix = [
        Setup(stage, size, path)
        for stage in stages
        for turn, path in enumerate(paths, stage)
        for size in (ranks if EVERY_SETUP or stage == 3 else [ranks[turn % len(ranks)]])
    ]
    if gpus.MODE:
        if not gpu or "copying" not in paths:
            return pytest.mark.cpu_only
        matrix = [
            Setup(stage, size, "gpu")
            for stage in stages
            for size in (ranks if stage == 3 else [ranks[stage % len(ranks)]])
        ]
    if tiers:
        matrix += _offloaded(stages, ranks, ["gpu"] if gpus.MODE else paths)
    return pytest.mark.parametrize("setup", matrix, ids=str)


def _main(body, rank, size, directory, stress):
    try:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        if stress:
            os.environ["_SHARDLINE_STRESS_SEED"] = "1"
        torch.set_num_threads(1)
        store = dist.FileStore(str(directory / "store"), size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        gpus.start(rank, size)
        body(rank)
        gpus.check()
        (directory / f"{rank}.done").touch()
    except BaseException:
        (directory / f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    time.sleep(60)  # Until the test ends it: leaving now could fail a slower rank.
    os._exit(0)


def on_ranks(size, *, stress=True, may_die=(), timeout_s=240):
    """Decorates `body(rank)`, and runs it at once. Ranks in `may_die` need not finish."""

    def run(body):
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            fork = multiprocessing.get_context("fork")
            processes = [
                fork.Process(target=_main, args=(body, rank, size, directory, stress))
                for rank in range(size)
            ]
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                for process in processes:
                    process.start()
            waiting = set(range(size)) - set(may_die)
            deadline = time.monotonic() + timeout_s
            try:
                while waiting := {r for r in waiting if not (directory / f"{r}.done").exists()}:
                    if any(processes[rank].exitcode is not None for rank in waiting):
                        time.sleep(0.2)
                        errors = [f"{p.name}:\n{p.read_text()}" for p in directory.glob("*.error")]
                        codes = [process.exitcode for process in processes]
                        pytest.fail(f"exit codes {codes}\n" + "\n".join(errors), pytrace=False)
                    assert time.monotonic() < deadline, f"ranks {waiting} hang"
                    time.sleep(0.01)
            finally:
                for process in processes:
                    process.kill()
                for process in processes:
                    process.join()

    return run
