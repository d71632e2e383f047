"""Gives torch's CPU build the device "cuda:1", on the simulated GPU.

Tensors on it are CUDA tensors to torch and to Shardline, whose code runs unchanged. Like a real
GPU it refuses to mix them with CPU tensors, runs backward passes on a thread of its own, and
reuses freed memory in the order of a stream. Its streams are the simulator's, so work of torch's
that is not ordered with the engine's is a violation. simulated_cuda.cc has the C++ half.

It lacks sparse tensors, cuDNN, Triton and torch's NCCL backend.
"""

import contextlib
import ctypes
import functools
import os
import types
import warnings
from pathlib import Path

import torch
from torch.distributed import device_mesh
from torch.utils import _pytree as pytree

INDEX = 1


@functools.cache
def simulator():
    path = Path(__file__).with_name("libsimulated_gpu.so")
    library = ctypes.CDLL(str(path), os.RTLD_GLOBAL)
    library.SimulatedCudaViolations.restype = ctypes.c_char_p
    return library


@functools.cache
def _device():
    simulator()
    library = ctypes.CDLL(str(Path(__file__).with_name("libsimulated_cuda.so")))
    for function in (library.AllocatedBytes, library.PeakBytes, library.Capacity):
        function.restype = ctypes.c_int64
    return library


def violations():
    return simulator().SimulatedCudaViolations().decode()


def host_waits():
    """How often this thread has waited for the GPU, in torch or in the engine."""
    return simulator().SimulatedCudaHostWaits()


def set_capacity(size):
    _device().SetCapacity(ctypes.c_int64(size))


class Stream(torch.Stream):
    @property
    def cuda_stream(self):
        return self.stream_id


def _stream(stream_id, index):
    index = torch.cuda._get_device_index(index, optional=True)
    return Stream(stream_id, index, int(torch._C._autograd.DeviceType.CUDA))


def _raw_stream(index):
    return torch._C._accelerator_getStream(index).stream_id


def _current_stream(device=None):
    index = torch.cuda._get_device_index(device, optional=True)
    return _stream(_raw_stream(index), index)


def _lstm_cell(from_input, from_hidden, cell, *biases):
    gates = sum((bias for bias in biases if bias is not None), from_input + from_hidden)
    keep_new, keep_old, new, show = gates.chunk(4, 1)
    cell = keep_old.sigmoid() * cell + keep_new.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    reset, update, _ = (from_input + from_hidden).sigmoid().chunk(3, 1)
    new = (from_input.chunk(3, 1)[2] + reset * from_hidden.chunk(3, 1)[2]).tanh()
    return new.lerp(hidden, update), from_input


# Gloo's, which only the CUDA build has for CUDA tensors. Each writes its first argument.
_COLLECTIVES = (
    *("allreduce_", "broadcast_", "scatter_", "allgather_", "_allgather_base_"),
    *("allgather_into_tensor_coalesced_", "reduce_scatter_tensor_coalesced_"),
    *("_reduce_scatter_base_", "alltoall_base_"),
)


def _on_host(name, *arguments):
    on_host = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, arguments)
    result = getattr(torch.ops.c10d, name)(*on_host)
    work = result[-1] if isinstance(result, tuple) else result
    work.wait()
    pytree.tree_map(lambda tensor, new: tensor.detach().copy_(new), arguments[0], on_host[0])
    return (arguments[0], work) if isinstance(result, tuple) else work


def _send(tensors, *arguments):
    return torch.ops.c10d.send([tensor.cpu() for tensor in tensors], *arguments)


def _receive(tensors, *arguments):
    """It blocks, which the sends never do."""
    on_host = [torch.empty_like(tensor, device="cpu") for tensor in tensors]
    work = torch.ops.c10d.recv_(on_host, *arguments)
    work.wait()
    for tensor, received in zip(tensors, on_host, strict=True):
        tensor.detach().copy_(received)
    done = torch.futures.Future()
    done.set_result(tensors)
    return torch._C._distributed_c10d._create_work_from_future(done).boxed()


def _new_storage(kind, *arguments, **options):
    if torch.device(options.get("device") or "cpu").type != "cuda":
        return torch._C.StorageBase.__new__(kind, *arguments, **options)
    return torch.empty(*arguments or [0], dtype=torch.uint8, **options).untyped_storage()


@functools.cache
def _kernels():
    """Those that only the CUDA build has. They last as long as the result."""
    aten, c10d = (torch.library.Library(name, "IMPL") for name in ("aten", "c10d"))
    with warnings.catch_warnings(action="ignore"):  # That they replace torch's.
        for key in ("CUDA", "AutogradCUDA"):
            aten.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
            aten.impl("_thnn_fused_gru_cell", _gru_cell, key)
        for name in _COLLECTIVES:
            c10d.impl(name, functools.partial(_on_host, name), "CUDA")
        c10d.impl("send", _send, "CUDA")
        c10d.impl("recv_", _receive, "CUDA")
    return aten, c10d


def install(seed):
    """For the rest of the process's life. The current device is 0, which is another rank's."""
    for _ in range(INDEX + 1):
        simulator().SimulateGpu(ctypes.c_uint64(seed), ctypes.c_bool(False))
    device, core = _device(), torch._C
    device.InstallDevice()
    _kernels()
    device_mesh.get_backend = lambda *_: "cpu:gloo,cuda:nccl"  # Or a mesh starts torch's NCCL.

    # What torch's CUDA build binds in C++, and what it builds on that.
    torch.version.cuda = "12.8"
    torch.UntypedStorage.__new__ = _new_storage
    vars(core).update(
        _cuda_getDeviceCount=lambda: INDEX + 1,
        _cuda_getDevice=core._accelerator_getDeviceIndex,
        _cuda_setDevice=core._accelerator_setDeviceIndex,
        _cuda_getCurrentRawStream=_raw_stream,
        _cuda_synchronize=lambda: core._accelerator_synchronizeDevice(torch.cuda.current_device()),
        _cuda_emptyCache=lambda: None,
    )
    properties = types.SimpleNamespace(
        name="simulated", uuid=os.getpid(), major=9, minor=0, total_memory=device.Capacity()
    )
    vars(torch.cuda).update(
        _initialized=True,
        _cached_device_count=INDEX + 1,
        _exchange_device=core._accelerator_exchangeDevice,
        _maybe_exchange_device=core._accelerator_maybeExchangeDevice,
        default_generators=(torch.Generator("cuda"),) * (INDEX + 1),
        get_device_properties=lambda _=None: properties,
        is_current_stream_capturing=lambda: False,
        Event=torch.Event,
        Stream=Stream,
        stream=lambda stream: stream or contextlib.nullcontext(),
        current_stream=_current_stream,
        default_stream=lambda device=None: _stream(0, device),
        memory_allocated=lambda _=None: device.AllocatedBytes(),
        memory_reserved=lambda _=None: device.AllocatedBytes(),
        max_memory_allocated=lambda _=None: device.PeakBytes(),
        memory_stats_as_nested_dict=lambda _=None: {
            "allocated_bytes": {
                "all": {
                    "current": device.AllocatedBytes(),
                    "peak": device.PeakBytes(),
                    "allocated": 0,
                }
            }
        },
        reset_peak_memory_stats=lambda _=None: device.ResetPeak(),
        mem_get_info=lambda _=None: (
            device.Capacity() - device.AllocatedBytes(),
            device.Capacity(),
        ),
    )
