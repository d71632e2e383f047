#include "core/testing/fake_cuda.h"

#include <bit>
#include <cstring>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/cuda/cuda_launches.h"
#include "core/testing/fake_kernels.h"

namespace shardline {
namespace {

// What some kernels of Linux allow in one call.
constexpr size_t kMostPinned = size_t{2} << 30;

thread_local std::vector<FakeGpu*> contexts;
thread_local FakeGpu* in_host_function = nullptr;

// Runs body(gpu), which returns a CUresult or nothing, unless the call has to fail.
template <typename Body>
CUresult On(FakeGpu* gpu, const char* function, Body body) {
  if (in_host_function != nullptr) {
    in_host_function->Violation(absl::StrCat("a host function calls ", function));
    return CUDA_ERROR_NOT_PERMITTED;
  }
  if (gpu == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  if (const int error = gpu->Enter(function)) return static_cast<CUresult>(error);
  if constexpr (std::is_void_v<decltype(body(*gpu))>) {
    body(*gpu);
    return CUDA_SUCCESS;
  } else {
    return body(*gpu);
  }
}

template <typename Body>
CUresult InContext(const char* function, Body body) {
  FakeGpu* gpu = CurrentFakeGpu();
  const CUresult result = On(gpu, function, body);
  return gpu != nullptr && gpu->faulted() ? CUDA_ERROR_ILLEGAL_ADDRESS : result;
}

CUresult Allocate(FakeGpu& gpu, size_t bytes, bool pinned, void*& data) {
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  if (pinned && bytes > kMostPinned) return CUDA_ERROR_INVALID_VALUE;
  data = gpu.Allocate(static_cast<int64_t>(bytes), pinned);
  return data == nullptr ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

// A fat binary starts with a magic number, the size of its header, and that of the rest.
std::string_view ImageBytes(const void* image) {
  struct {
    uint32_t magic;
    uint16_t version;
    uint16_t header_bytes;
    uint64_t bytes;
  } header;
  std::memcpy(&header, image, sizeof(header));
  if (header.magic != 0xBA55ED50) return {};
  return {static_cast<const char*>(image), header.header_bytes + header.bytes};
}

}  // namespace

FakeGpu* CurrentFakeGpu() { return contexts.empty() ? nullptr : contexts.back(); }

CudaApi FakeCudaApi() {
#define SHARDLINE_ADDRESS(name) &::name,
  return {SHARDLINE_CUDA_FUNCTIONS(SHARDLINE_ADDRESS)};
#undef SHARDLINE_ADDRESS
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuInit(unsigned flags) {
  if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
  return FakeGpu::Count() == 0 ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

// That of the newest GPU.
CUresult cuDriverGetVersion(int* version) {
  const FakeGpu* gpu = FakeGpu::Find(FakeGpu::Count() - 1);
  *version = (gpu != nullptr ? gpu->options() : FakeGpu::Options()).driver_version;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "a simulated error";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = FakeGpu::Count();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return On(FakeGpu::Find(ordinal), "cuDeviceGet", [&](FakeGpu&) { *device = ordinal; });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return On(FakeGpu::Find(device), "cuDeviceGetAttribute", [&](FakeGpu& gpu) {
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) {
      *value = gpu.options().compute_capability;
    } else if (attribute == CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID) {
      *value = gpu.options().numa_node;
    } else {
      return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return On(FakeGpu::Find(device), "cuDevicePrimaryCtxRetain", [&](FakeGpu& gpu) {
    gpu.Track("context", 1);
    *context = reinterpret_cast<CUcontext>(&gpu);
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return On(FakeGpu::Find(device), "cuDevicePrimaryCtxRelease",
            [&](FakeGpu& gpu) { gpu.Track("context", -1); });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return On(reinterpret_cast<FakeGpu*>(context), "cuCtxPushCurrent",
            [&](FakeGpu& gpu) { contexts.push_back(&gpu); });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return On(CurrentFakeGpu(), "cuCtxPopCurrent", [&](FakeGpu& gpu) {
    *context = reinterpret_cast<CUcontext>(&gpu);
    contexts.pop_back();
  });
}

CUresult cuCtxSynchronize() {
  return InContext("cuCtxSynchronize", [&](FakeGpu& gpu) { gpu.AwaitAll(); });
}

CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  return InContext("cuCtxGetStreamPriorityRange", [&](FakeGpu&) {
    *lowest = 0;
    *highest = -5;
  });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (ImageBytes(image).empty()) return CUDA_ERROR_INVALID_IMAGE;
  return InContext("cuModuleLoadData", [&](FakeGpu& gpu) {
    gpu.Track("module", 1);
    *module = static_cast<CUmodule>(const_cast<void*>(image));
  });
}

CUresult cuModuleUnload(CUmodule /*module*/) {
  return InContext("cuModuleUnload", [&](FakeGpu& gpu) {
    gpu.AwaitAll();
    gpu.Track("module", -1);
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return InContext("cuModuleGetFunction", [&](FakeGpu&) {
    *function = reinterpret_cast<CUfunction>(const_cast<FakeKernel*>(FindFakeKernel(name)));
    const bool compiled =
        ImageBytes(module).find(absl::StrCat(".entry ", name, "(")) != std::string_view::npos;
    return compiled && *function != nullptr ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** arguments, void** extra) {
  if (static_cast<int32_t>(grid_x) < 1 || block_x != kBlockThreads || shared_bytes != 0 ||
      grid_y * grid_z * block_y * block_z != 1 || extra != nullptr) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return InContext("cuLaunchKernel", [&](FakeGpu& gpu) {
    const auto& kernel = *reinterpret_cast<const FakeKernel*>(function);
    FakeKernel::Work work = kernel.prepare(arguments[0], static_cast<int32_t>(grid_x));
    for (const Access& access : work.accesses) {
      if (access.bytes > 0 && gpu.IsRegistered(access.data)) {
        gpu.Violation(absl::StrCat(kernel.name, " uses host memory that is not mapped"));
      }
    }
    gpu.Submit(stream, {kernel.name, std::move(work.accesses), std::move(work.run)});
  });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  if (const FakeGpu* gpu = CurrentFakeGpu(); gpu != nullptr && gpu->faulted()) {
    return CUDA_ERROR_ILLEGAL_ADDRESS;
  }
  return On(CurrentFakeGpu(), "cuLaunchHostFunc", [&](FakeGpu& gpu) {
    gpu.Submit(stream, {"a host function", {}, [&gpu, function, argument] {
                          in_host_function = &gpu;
                          function(argument);
                          in_host_function = nullptr;
                        }});
  });
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int /*priority*/) {
  return InContext("cuStreamCreateWithPriority", [&](FakeGpu& gpu) {
    if (flags != CU_STREAM_NON_BLOCKING) gpu.Violation("a stream waits for the default stream");
    *stream = gpu.CreateStream();
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return InContext("cuStreamDestroy", [&](FakeGpu& gpu) { gpu.DestroyStream(stream); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  return InContext("cuStreamWaitEvent", [&](FakeGpu& gpu) { gpu.Wait(stream, event); });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return InContext("cuEventCreate", [&](FakeGpu& gpu) { *event = gpu.CreateEvent(); });
}

CUresult cuEventDestroy(CUevent event) {
  return InContext("cuEventDestroy", [&](FakeGpu& gpu) { gpu.DestroyEvent(event); });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return InContext("cuEventRecord", [&](FakeGpu& gpu) { gpu.Record(event, stream); });
}

CUresult cuEventQuery(CUevent event) {
  return InContext("cuEventQuery", [&](FakeGpu& gpu) {
    return gpu.Reached(event) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return InContext("cuMemAlloc", [&](FakeGpu& gpu) {
    void* data = nullptr;
    const CUresult result = Allocate(gpu, bytes, /*pinned=*/false, data);
    *address = reinterpret_cast<CUdeviceptr>(data);
    return result;
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return InContext("cuMemFree", [&](FakeGpu& gpu) { gpu.Free(std::bit_cast<void*>(address)); });
}

CUresult cuMemHostAlloc(void** data, size_t bytes, unsigned /*flags*/) {
  return InContext("cuMemHostAlloc",
                   [&](FakeGpu& gpu) { return Allocate(gpu, bytes, /*pinned=*/true, *data); });
}

CUresult cuMemFreeHost(void* data) {
  return InContext("cuMemFreeHost", [&](FakeGpu& gpu) { gpu.Free(data); });
}

CUresult cuMemHostRegister(void* data, size_t bytes, unsigned flags) {
  if (bytes == 0 || bytes > kMostPinned || flags != 0) return CUDA_ERROR_INVALID_VALUE;
  return InContext("cuMemHostRegister", [&](FakeGpu& gpu) {
    if (gpu.IsRegistered(data)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    gpu.Register(data, static_cast<int64_t>(bytes));
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostUnregister(void* data) {
  return InContext("cuMemHostUnregister", [&](FakeGpu& gpu) { gpu.Unregister(data); });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return InContext("cuMemcpyAsync", [&](FakeGpu& gpu) {
    void* target = std::bit_cast<void*>(to);
    const void* source = std::bit_cast<void*>(from);
    std::vector<Access> accesses = {{source, static_cast<int64_t>(bytes), false},
                                    {target, static_cast<int64_t>(bytes), true}};
    if (from < to + bytes && to < from + bytes) gpu.Violation("a copy overlaps itself");
    const size_t pageable = std::erase_if(accesses, [&](const Access& access) {
      if (gpu.Knows(access)) return false;
      if (gpu.IsRegistered(access.data)) gpu.Violation("a copy leaves its registered range");
      return true;
    });
    gpu.Submit(stream, {"a copy", accesses, [=] { std::memmove(target, source, bytes); }});
    if (pageable > 0) gpu.Synchronize(stream);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream) {
  return InContext("cuMemsetD8Async", [&](FakeGpu& gpu) {
    void* target = std::bit_cast<void*>(to);
    gpu.Submit(stream, {"a fill", {{target, static_cast<int64_t>(bytes), true}}, [=] {
                          std::memset(target, byte, bytes);
                        }});
  });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace shardline
