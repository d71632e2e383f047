"""Runs a test's body on several forked ranks."""

import dataclasses
import itertools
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
import torch.distributed.pipelining  # The same for every start of a session.

PATHS = {
    "shared": {"transport": "shm"},
    "copying": {"transport": "shm", "share_memory": False},
    "gloo": {"transport": "gloo"},
}
# Each stage runs on each path at every size, and not only pairwise.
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
        if self.path != "gpu" and not gpus.CUDA:  # A CUDA model can take no other path.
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
                    {"stage3_param_persistence_threshold": 30, "stage3_prefetch_bucket_size": 600}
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


def _resident(stage, ranks, paths):
    """A stage on each path, while the sizes take turns."""
    if stage < 3:
        return [
            Setup(stage, ranks[turn % len(ranks)], path) for turn, path in enumerate(paths, stage)
        ]
    # Each path has its own way to hold a sharded weight, which a lone rank would not show.
    several = sorted((size for size in ranks if size > 1), reverse=True)
    cases = [(several[turn % len(several)], path) for turn, path in enumerate(paths) if several]
    main = "copying" if "copying" in paths else next(iter(paths))
    cases += [(size, main) for size in ranks if size not in dict(cases)]
    return [Setup(stage, size, path) for size, path in cases]


def setups(stages=range(4), ranks=(1, 2, 3), paths=PATHS, gpu=True, tiers=True):
    """Parametrizes a test by `setup`, so that each pair of stage, size, path and offload meets.

    With `gpu`, GPUs run what the copying path does.
    """
    if gpus.MODE:
        if not gpu or "copying" not in paths:
            return pytest.mark.cpu_only
        paths = ["gpu"]
    if EVERY_SETUP:
        matrix = [Setup(*values) for values in itertools.product(stages, ranks, paths)]
    else:
        matrix = [setup for stage in stages for setup in _resident(stage, ranks, paths)]
    if tiers:
        matrix += _offloaded(stages, ranks, paths)
    return pytest.mark.parametrize("setup", matrix, ids=str)


def as_torchrun():
    """Sets the variables by which libraries know their rank."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.setdefault("LOCAL_RANK", rank)  # On GPUs it names the rank's card already.
    os.environ.update(OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")


def _main(body, rank, size, directory, stress):
    try:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        if stress:
            os.environ["_SHARDLINE_STRESS_SEED"] = "1"
        torch.set_num_threads(1)
        store = dist.FileStore(str(directory / "store"), size)
        backend = "cpu:gloo,cuda:nccl" if gpus.MODE == "real" else "gloo"  # As `initialize` would.
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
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
