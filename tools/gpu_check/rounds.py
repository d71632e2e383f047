"""Measures systems in alternating rounds, and goes on when one of them fails or hangs."""

import contextlib
import gc
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import child
import torch
import torch._dynamo  # torch.optim imports it on first use, which would be once in each worker.
import trainers
from llama import Shape
from rows import Row, last_lines
from trainers import Run, System

import shardline

# For a new process to import torch and start CUDA.
_START_S = 20
_ROUNDS = 1 if child.REHEARSAL else 3

_T = TypeVar("_T")


class Worker:
    """A forked process. This one never starts CUDA, so it can always fork another."""

    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        self._pid = self.call(60, os.getpid)

    def call(self, seconds: float, function: Callable[..., _T], *arguments: Any) -> _T:
        return self._pool.submit(function, *arguments).result(seconds)

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)
        self._pool.shutdown()


def _measure(system: System, shape: Shape, steps: tuple[int, int]) -> tuple[Run, bool]:
    """Also says whether the run has left the GPU's memory free."""
    shardline.init_distributed(verbose=False)
    run = trainers.measure(system, shape, *steps)
    gc.collect()
    torch.cuda.empty_cache()
    return run, child.REHEARSAL or torch.cuda.memory_allocated() < 2**28


def measure(
    title: str,
    systems: dict[str, System],
    shape: Shape,
    steps: tuple[int, int],
    pins: bool = False,
    most: int = _ROUNDS,
) -> dict[str, list[Run]]:
    """The runs of the systems that work. Each of the others is reported here.

    `steps` are those that warm up, and those that are timed. There are `most` rounds, or as many as
    fit in the time that is left. With `pins`, each run has a process of its own, since torch
    keeps pinned memory.
    """
    runs: dict[str, list[Run]] = {name: [] for name in systems}
    took_s: dict[str, float] = {}
    worker = None
    # So one that hangs leaves time for the others.
    hang_s = child.seconds_left() * min(3 / (len(systems) + 2), 1)
    for _ in range(most):
        began = time.monotonic()
        for name in list(runs):
            worker, reusable = worker or Worker(), False
            limit_s, called = min(hang_s, child.seconds_left()), time.monotonic()
            try:
                run, reusable = worker.call(limit_s, _measure, systems[name], shape, steps)
                runs[name].append(run)
                took_s.setdefault(name, time.monotonic() - called)
                print(name, run, flush=True)
            except Exception as error:
                traceback.print_exc()
                is_late = isinstance(error, TimeoutError)
                if not is_late:
                    details = last_lines(str(error.__cause__ or error).rstrip('"'))
                    child.report(Row(f"{title}: {name}", "FAIL", type(error).__name__, details))
                elif limit_s >= min(hang_s, _START_S + 2 * took_s.get(name, hang_s)):
                    child.report(Row(f"{title}: {name}", "FAIL", f"no end in {limit_s:.0f} s"))
                elif runs[name]:
                    result = f"the time ran out in round {len(runs[name]) + 1}"
                    child.report(Row(f"{title}: {name}", "note", result))
                    continue  # Its earlier rounds count.
                else:
                    child.report(Row(f"{title}: {name}", "not run", "the time ran out"))
                del runs[name]
            finally:
                if pins or not reusable:
                    worker.close()
                    worker = None
        if 1.2 * (time.monotonic() - began) > child.seconds_left():
            break
    if worker:
        worker.close()
    return runs
