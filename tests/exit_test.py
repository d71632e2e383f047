"""A script may end right after a Gloo collective, without destroying the group."""

import pytest
from interpreter import run_python

START = """
import ctypes, sys, threading, time, torch, torch.distributed as dist, shardline

shardline.init_distributed("gloo")
"""

# The main thread keeps the GIL, so the workers are still waiting for it at the end.
WAITING_WORKERS = """
sys.setswitchinterval(100)
totals = [torch.ones(4_000_000) for _ in range(8)]
for total in totals:
    dist.all_reduce(total, async_op=True)
end = time.monotonic() + 0.3
while time.monotonic() < end:
    pass
"""

# A native thread that never comes to rest: its function spins on a lock that is taken.
RESTLESS_THREAD = """
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
lock, thread = ctypes.c_void_p(libc.malloc(8)), ctypes.c_ulong()
assert libc.pthread_spin_init(lock, 0) == libc.pthread_spin_lock(lock) == 0
assert libc.pthread_create(ctypes.byref(thread), None, libc.pthread_spin_lock, lock) == 0
"""


@pytest.mark.parametrize("ending", [WAITING_WORKERS, RESTLESS_THREAD], ids=["waiting", "restless"])
def test_the_process_exits_cleanly(ending):
    done = run_python("-c", START + ending, timeout_s=120)
    assert "Traceback" not in done.stderr
