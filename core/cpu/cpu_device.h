#ifndef SHARDLINE_CORE_CPU_CPU_DEVICE_H_
#define SHARDLINE_CORE_CPU_CPU_DEVICE_H_

#include <memory>

#include "core/cpu/options.pb.h"
#include "core/device/allocator.h"
#include "core/device/device.h"

namespace shardline {

// The host as a Device. Memory comes from `allocator`, or from a HostAllocator if that is null.
std::unique_ptr<Device> MakeCpuDevice(const CpuDeviceOptions& options,
                                      std::unique_ptr<Allocator> allocator = nullptr);

// How many threads run the kernels of such a device.
int KernelThreads(const CpuDeviceOptions& options);

}  // namespace shardline

#endif  // SHARDLINE_CORE_CPU_CPU_DEVICE_H_
