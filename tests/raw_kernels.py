"""A layer whose kernel takes raw pointers, as those of Triton, Liger and bitsandbytes do."""

import ctypes
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

SOURCE = r"""
#include <ATen/core/TensorBase.h>

#include <string>

static at::TensorBase Wrap(c10::TensorImpl* impl) {
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  return at::TensorBase::wrap_tensor_impl(Pointer::reclaim_copy(impl));
}

// Returns the error, or null.
extern "C" const char* copy_out(c10::TensorImpl* from, c10::TensorImpl* to, int way) try {
  const at::TensorBase source = Wrap(from);
  const float* in = way == 0   ? source.data_ptr<float>()
                    : way == 1 ? source.const_data_ptr<float>()
                               : static_cast<const float*>(source.data_ptr());
  float* out = Wrap(to).data_ptr<float>();
  for (int64_t i = 0; i < source.size(0); ++i) {
    for (int64_t j = 0; j < source.size(1); ++j) {
      *out++ = in[i * source.stride(0) + j * source.stride(1)];
    }
  }
  return nullptr;
} catch (const c10::Error& error) {
  static std::string text;
  return (text = error.what_without_backtrace()).c_str();
}
"""
WAYS = range(3)


@functools.cache
def extension():
    """Call it before the ranks are forked, so that it is built once."""
    homes = (Path(torch.__file__).parent, Path(sys.prefix))
    with tempfile.TemporaryDirectory() as directory:
        source, library = Path(directory, "kernel.cc"), Path(directory, "kernel.so")
        source.write_text(SOURCE)
        paths = [flag for home in homes for flag in (f"-I{home}/include", f"-L{home}/lib")]
        command = [os.environ.get("CXX", "g++"), "-std=c++20", "-shared", "-fPIC", *paths, source]
        subprocess.run([*command, "-lc10", "-ltorch_cpu", "-o", library], check=True, timeout=600)
        loaded = ctypes.CDLL(str(library))
    loaded.copy_out.restype = ctypes.c_char_p
    loaded.copy_out.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
    return loaded


def read_in_cpp(matrix, way=0):
    """Its values, as a C++ extension finds them."""
    out = torch.empty(matrix.shape)
    if error := extension().copy_out(matrix._cdata, out._cdata, way):
        raise RuntimeError(error.decode())
    return out


def read_by_address(matrix):
    """Its values, as a launcher in Python finds them. It works on a GPU too."""
    address, size = int(matrix.data_ptr()), matrix.numel() * matrix.itemsize
    storage = torch._C._construct_storage_from_data_pointer(address, matrix.device, size)
    plain = torch.empty(0, dtype=matrix.dtype, device=matrix.device)
    return plain.set_(storage, 0, matrix.shape, matrix.stride()).clone()


class RawProduct(torch.autograd.Function):
    """`inputs @ matrix`. Both passes see the matrix only through `read`."""

    @staticmethod
    def forward(ctx, inputs, matrix, read):
        ctx.save_for_backward(inputs, matrix)
        ctx.read = read
        return inputs @ read(matrix)

    @staticmethod
    def backward(ctx, gradient):
        inputs, matrix = ctx.saved_tensors
        return gradient @ ctx.read(matrix).T, inputs.T @ gradient, None


class RawLinear(nn.Linear):
    def __init__(self, inputs, outputs, read):
        super().__init__(inputs, outputs)
        self.read = read

    def forward(self, inputs):
        return RawProduct.apply(inputs, self.weight.t(), self.read) + self.bias
