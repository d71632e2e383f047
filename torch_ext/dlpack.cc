#include "torch_ext/dlpack.h"

#include <memory>
#include <utility>

namespace shardline {
namespace {

constexpr const char* kFresh = "dltensor";
constexpr const char* kConsumed = "used_dltensor";

struct Export {
  Buffer buffer;
  int64_t size;
  int64_t stride = 1;
  DLManagedTensor managed = {.dl_tensor = {.device = {kDLCPU, 0}}};
};

void Delete(DLManagedTensor* managed) {
  if (managed->deleter != nullptr) managed->deleter(managed);
}

void DeleteIfFresh(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, kFresh) == 0) return;
  Delete(static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, kFresh)));
}

}  // namespace

Buffer FromDlpack(const pybind11::capsule& capsule, DLDevice device) {
  auto* managed = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), kFresh));
  if (managed == nullptr) throw pybind11::error_already_set();
  const DLTensor& tensor = managed->dl_tensor;
  const bool here = tensor.device.device_type == device.device_type &&
                    (device.device_type == kDLCPU || tensor.device.device_id == device.device_id);
  if (!here) throw pybind11::value_error("the tensor is not on the engine's device");
  int64_t numel = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (tensor.strides != nullptr && tensor.shape[axis] > 1 && tensor.strides[axis] != numel) {
      throw pybind11::value_error("not a contiguous tensor");
    }
    numel *= tensor.shape[axis];
  }
  PyCapsule_SetName(capsule.ptr(), kConsumed);
  return {static_cast<char*>(tensor.data) + tensor.byte_offset, numel * (tensor.dtype.bits / 8),
          std::shared_ptr<DLManagedTensor>(managed, Delete)};
}

pybind11::capsule ToDlpack(Buffer buffer, DLDevice device) {
  const int64_t size = buffer.size();
  auto* exported = new Export{std::move(buffer), size};
  exported->managed = {
      .dl_tensor = {.data = exported->buffer.data(),
                    .device = device,
                    .ndim = 1,
                    .dtype = {kDLUInt, 8, 1},
                    .shape = &exported->size,
                    .strides = &exported->stride,
                    .byte_offset = 0},
      .manager_ctx = exported,
      .deleter = [](DLManagedTensor* self) { delete static_cast<Export*>(self->manager_ctx); }};
  return pybind11::capsule(&exported->managed, kFresh, DeleteIfFresh);
}

}  // namespace shardline
