"""DeepSpeed's I/O handle, on both back ends. //aio:io_test injects the faults of system calls."""

import errno
import gc
import logging
import os
import random
import resource
import sys
import threading
import time
import weakref

import pytest
import torch
from ranks import on_ranks

import shardline
from shardline.aio import aio_handle

BLOCK = 16384


@pytest.fixture(params=["auto", "threads"])
def make(request):
    def make(threads=1, **options):
        return aio_handle(BLOCK, 4, False, True, threads, backend=request.param, **options)

    return make


def noise(size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (size,), dtype=torch.uint8, generator=generator)


def raw(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("size", [0, 1, 511, 513, BLOCK + 1, 7 * BLOCK + 5])
def test_any_size_address_and_offset(make, tmp_path, size, threads):
    handle = make(threads)
    for offset, skew in [(0, 0), (3, 1), (4096, 7), (BLOCK - 1, 0)]:
        path = tmp_path / f"{offset}"
        data = noise(size + skew, offset)[skew:]
        assert handle.sync_pwrite(data, path, offset) == 1
        assert path.read_bytes() == (bytes(offset) + raw(data) if size else b"")
        back = torch.zeros(size + skew + 1, dtype=torch.uint8)
        assert handle.sync_pread(back[skew:-1], path, offset) == 1
        assert torch.equal(back[skew:-1], data)
        assert not back[:skew].any() and back[-1] == 0


@pytest.mark.parametrize("offset", [2**31 - 5, 2**32 - 5, 2**32 + 4096])
def test_offsets_past_two_and_four_gibibytes(make, tmp_path, offset):
    handle, data, back = make(), noise(BLOCK + 9), torch.empty(BLOCK + 9, dtype=torch.uint8)
    handle.sync_pwrite(data, tmp_path / "sparse", offset)
    handle.sync_pread(back, tmp_path / "sparse", offset)
    assert torch.equal(back, data)
    with open(tmp_path / "sparse", "rb") as file:
        file.seek(offset)
        assert file.read() == raw(data)


def test_overlapping_requests_act_in_their_order(make, tmp_path):
    handle, path, draw = make(3), tmp_path / "file", random.Random(0)
    model = bytearray(8 * BLOCK)
    path.write_bytes(model)
    reads = []
    for number in range(300):
        offset, size = draw.randrange(5 * BLOCK), draw.choice([1, 4096, draw.randrange(3 * BLOCK)])
        data = noise(size, number)
        if draw.random() < 0.5:
            model[offset : offset + size] = raw(data)
            handle.async_pwrite(data, path, offset)
        else:
            reads.append((data, bytes(model[offset : offset + size])))
            handle.async_pread(data, path, offset)
    assert handle.wait() == 300
    assert all(raw(data) == expected for data, expected in reads)
    assert path.read_bytes() == model


def test_a_read_through_a_copy_keeps_its_turn_at_the_tensor(make, tmp_path):
    handle, tensor = make(), torch.zeros(300, 300)
    for number in (1, 2):
        handle.sync_pwrite(torch.full_like(tensor, number), tmp_path / str(number))
    handle.async_pread(tensor.t(), tmp_path / "1")
    handle.async_pread(tensor, tmp_path / "2")
    handle.wait()
    assert (tensor == 2).all()
    handle.async_pwrite(tensor, tmp_path / "copy")
    handle.read(tensor.t(), tmp_path / "1", False)
    handle.wait()
    assert (tmp_path / "copy").read_bytes() == (tmp_path / "2").read_bytes()


def test_deepspeeds_arguments_and_return_values(tmp_path):
    builder = shardline.ops.op_builder.AsyncIOBuilder()
    assert builder.is_compatible()
    handle = builder.load().aio_handle(
        block_size=8192,
        queue_depth=3,
        single_submit=True,
        overlap_events=True,
        intra_op_parallelism=2,
    )
    getters = [
        "block_size",
        "queue_depth",
        "single_submit",
        "overlap_events",
        "intra_op_parallelism",
    ]
    assert [getattr(handle, f"get_{name}")() for name in getters] == [8192, 3, True, True, 2]
    assert [getattr(aio_handle(), f"get_{name}")() for name in getters] == [2**20, 128, 0, 0, 1]

    path, data, back = str(tmp_path / "file"), torch.randn(1000), torch.empty(1000)
    assert handle.wait() == 0
    assert handle.write(data, path, True) == 0
    assert handle.read(back, path, True) == 0
    assert torch.equal(back, data)
    assert handle.pwrite(data, path, True, False, 4000) == 1
    assert handle.pread(back, path, validate=True, file_offset=4000, **{"async": True}) == 0
    assert handle.async_pwrite(data, path, 8000) == 0
    assert handle.async_pread(back, path, 8000) == 0
    assert handle.wait() == 3
    assert handle.wait() == 0


def test_locked_tensors(make, tmp_path):
    handle = make()
    locked = handle.new_cpu_locked_tensor(50_000, torch.empty(0, dtype=torch.bfloat16))
    assert (locked.shape, locked.dtype, locked.data_ptr() % 4096) == ((50_000,), torch.bfloat16, 0)
    assert handle.is_pinned(locked) and handle.is_pinned(locked[7:9])
    assert not handle.is_pinned(torch.empty(5))
    data = torch.randn(50_000).bfloat16()
    handle.sync_pwrite(locked.copy_(data), tmp_path / "file")
    handle.sync_pread(locked.zero_(), tmp_path / "file")
    assert not handle.free_cpu_locked_tensor(data)
    assert handle.free_cpu_locked_tensor(locked)
    assert not handle.free_cpu_locked_tensor(locked)
    del handle
    assert torch.equal(locked, data)


def test_a_tensor_that_the_caller_drops_lives_until_its_request_ends(make, tmp_path):
    handle, data = make(), noise(200 * BLOCK)
    expected, storage = raw(data), weakref.ref(data.untyped_storage())
    handle.async_pwrite(data, tmp_path / "file")
    del data
    gc.collect()
    assert storage() is not None
    handle.wait()
    assert storage() is None
    assert (tmp_path / "file").read_bytes() == expected


def test_tensors_that_are_not_plain_memory_go_through_torchs_copy(make, tmp_path):
    class Foreign(torch.Tensor):
        pass

    handle, data = make(), torch.randn(30, 50)
    for index, (source, target) in enumerate(
        [(data.t(), torch.zeros(30, 50).t()), (data.as_subclass(Foreign), Foreign(30, 50))]
    ):
        handle.sync_pwrite(source, tmp_path / str(index))
        assert (tmp_path / str(index)).read_bytes() == raw(source)
        handle.sync_pread(target, tmp_path / str(index))
        assert torch.equal(target, source)


def test_each_request_has_its_own_future(make, tmp_path):
    handle, path = make(), tmp_path / "file"
    write = handle.submit_write(noise(100), path, durable=True)
    beyond = handle.submit_read(torch.empty(100, dtype=torch.uint8), path, 50)
    within = handle.submit_read(back := torch.empty(50, dtype=torch.uint8), path, 50)
    within.wait(timeout=60)
    assert torch.equal(back, noise(100)[50:]) and within.done()
    write.wait()
    with pytest.raises(OSError, match=rf"offset 50 of '{path}'"):
        beyond.wait()
    assert handle.wait() == 0


def test_a_descriptor_may_be_closed_at_once(make, tmp_path):
    handle = make()
    with open(tmp_path / "file", "wb") as file:
        handle.async_pwrite(noise(3 * BLOCK), file.fileno(), 5)
    handle.wait()
    assert (tmp_path / "file").read_bytes()[5:] == raw(noise(3 * BLOCK))


def test_failures_name_the_path_and_leave_the_handle_usable(make, tmp_path):
    handle, data = make(), noise(10)
    with pytest.raises(FileNotFoundError, match="absent"):
        handle.sync_pread(data, tmp_path / "absent")
    with pytest.raises(OSError, match=tmp_path.name):
        handle.sync_pwrite(data, tmp_path)
    (tmp_path / "short").write_bytes(b"123")
    handle.async_pread(data, tmp_path / "short")
    handle.async_pwrite(noise(10), tmp_path / "good")
    with pytest.raises(OSError, match="short"):
        handle.wait()
    assert (tmp_path / "good").read_bytes() == raw(noise(10))
    assert handle.sync_pread(data, tmp_path / "good") == 1


def test_a_file_size_limit_is_an_error_and_no_signal(make, tmp_path):
    @on_ranks(1)
    def _(rank):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 * BLOCK, 2 * BLOCK))
        with pytest.raises(OSError, match=r"offset .*limited'.*too large") as caught:
            make().sync_pwrite(noise(4 * BLOCK), tmp_path / "limited")
        assert caught.value.errno == errno.EFBIG


def test_validation_finds_a_difference(tmp_path):
    handle, data = aio_handle(), noise(100)
    handle.pwrite(data, tmp_path / "file", True, True)
    deadline = time.monotonic() + 60
    while (tmp_path / "file").read_bytes() != raw(data) and time.monotonic() < deadline:
        time.sleep(0.001)
    (tmp_path / "file").write_bytes(bytes(100))
    with pytest.raises(OSError, match="validation failed"):
        handle.wait()


def test_an_error_that_nobody_waited_for_is_logged(tmp_path, caplog):
    (tmp_path / "empty").touch()
    handle = aio_handle()
    handle.async_pread(noise(1), tmp_path / "empty")
    logger = logging.getLogger("shardline")
    logger.addHandler(caplog.handler)
    del handle
    logger.removeHandler(caplog.handler)
    assert "nobody waited for has failed" in caplog.text


def test_another_thread_runs_during_a_wait(make, tmp_path):
    """No thread is made to give up the GIL here, so the other runs only if the wait lets it."""

    @on_ranks(1)
    def _(rank):
        handle, go, ran = make(), threading.Event(), []
        threading.Thread(target=lambda: ran.append(go.wait()), daemon=True).start()
        data = noise(2000 * BLOCK)
        sys.setswitchinterval(1000)
        handle.async_pwrite(data, tmp_path / "file")
        go.set()
        assert not ran
        handle.wait()
        assert ran


def test_a_forked_child_gets_threads_of_its_own(make, tmp_path):
    handle = make()
    handle.sync_pwrite(noise(10), tmp_path / "parent")

    @on_ranks(1)
    def _(rank):
        handle.sync_pwrite(noise(10), tmp_path / "child")

    assert (tmp_path / "child").read_bytes() == raw(noise(10))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path: aio_handle(block_size=0), "block_size"),
        (lambda path: aio_handle(queue_depth=10**6), "queue_depth"),
        (lambda path: aio_handle(intra_op_parallelism=1.5), "intra_op_parallelism"),
        (lambda path: aio_handle(backend="libaio"), "backend"),
        (lambda path: aio_handle().sync_pwrite(noise(1), path, -1), "file_offset"),
        (lambda path: aio_handle().sync_pwrite(b"bytes", path), "must be a tensor"),
        (lambda path: aio_handle().sync_pwrite(torch.empty(1, device="meta"), path), "meta"),
        (lambda path: aio_handle().sync_pread(noise(1).expand(5), path), "expanded"),
        (lambda path: aio_handle().pwrite(noise(1), path, False), "'async' is missing"),
    ],
)
def test_bad_arguments_are_named_and_touch_no_file(tmp_path, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(tmp_path / "file")
    assert not os.listdir(tmp_path)
