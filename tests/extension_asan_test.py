"""The suites that run under ASan would notice a fault in the extension's use of memory."""

import ctypes
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from backend_ranks import one_host, run

from shardline import _native


def test_the_extension_is_instrumented():
    assert b"__asan_report_load8" in Path(_native.__file__).read_bytes()


def test_a_read_past_a_tensors_memory_fails_the_test(capfd):
    def reduce_too_much(rank):
        memory = ctypes.create_string_buffer(4096)
        longer = (ctypes.c_char * 4160).from_address(ctypes.addressof(memory))
        dist.all_reduce(torch.frombuffer(longer, dtype=torch.float32))

    with pytest.raises(pytest.fail.Exception):
        run(one_host(2), reduce_too_much)
    report = capfd.readouterr().err
    assert "heap-buffer-overflow" in report
    assert "shardline::" in report
