"""Settings for every test's process, and the choice of cases for GPUs and for short suites."""

import collections
import contextlib
import ctypes
import gc
import os
import re
from pathlib import Path

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only: not for GPUs")
    if os.environ.get("SHARDLINE_TEST_GPU"):
        config.option.markexpr = "not cpu_only"
        # On a GPU, transformers would download kernels.
        os.environ.update(USE_HUB_KERNELS="0", HF_HUB_OFFLINE="1")

    # Gloo's network thread spins while another thread holds a connection's lock. With more ranks
    # than cores it has often preempted that very thread, which this policy rules out. That halves
    # the CPU time of a case over Gloo. Children inherit the policy, and some sandboxes refuse it.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    # A child's garbage collector would write to, and so copy, every page of its parent's objects.
    os.register_at_fork(after_in_child=gc.freeze)


def pytest_collection_modifyitems(config, items):
    """With SHARDLINE_TEST_SAMPLE, each case keeps only one of its set-ups, and these take turns."""
    if not os.environ.get("SHARDLINE_TEST_SAMPLE"):
        return
    cases = collections.defaultdict(list)
    for item in items:
        params = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        setup = params.pop("setup", None) or params.pop("layout", None)
        cases[item.originalname, repr(params)].append((item, str(setup)))
    kept = set()
    for turn, choices in enumerate(cases.values()):
        # These reach the most code.
        best = [pair for pair in choices if re.match("stage3-[^1]|hosts", pair[1])] or choices
        kept.add(best[turn % len(best)][0])
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_collection_finish():
    """Asks for huge pages under the heap, because most of a fork is the copying of page tables."""
    collapse = 25  # MADV_COLLAPSE, which Linux refuses before 6.1.
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, rights, _, _, _, *name = line.split()
        begin, end = (int(address, 16) for address in span.split("-"))
        sparse = end - begin > 1 << 30  # As ASan's shadow is.
        if rights == "rw-p" and name in ([], ["[heap]"]) and not sparse:
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(begin), ctypes.c_size_t(end - begin), collapse
            )


@pytest.fixture(scope="session")
def warm_inductor():
    """Starts Inductor once, so that the ranks forked from this process need not each do it."""
    import torch._inductor.config
    import torch._inductor.cpu_vec_isa

    # Scalar kernels compile in half the time, and each probe for vector code would start a Python.
    torch._inductor.cpu_vec_isa.supported_vec_isa_list.clear()
    torch._inductor.config.compile_threads = 1  # No pool of threads survives a fork.
    if torch.backends.cuda.is_built():  # Compiling would start CUDA and autograd's threads.
        return
    torch.set_num_threads(1)
    torch.compile(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()))(torch.ones(2, 2))
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
