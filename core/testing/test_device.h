#ifndef SHARDLINE_CORE_TESTING_TEST_DEVICE_H_
#define SHARDLINE_CORE_TESTING_TEST_DEVICE_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/base/test_matchers.h"
#include "core/cuda/cuda_device.h"
#include "core/device/device.h"
#include "core/testing/fake_gpu.h"
#include "gtest/gtest.h"

namespace shardline {

// What the conformance suites run on. tools/gpu_check selects their cases by the name "Gpu".
enum class DeviceKind : uint8_t { kCpu, kQueuedCpu, kSimulated, kGpu };
std::string NameOf(DeviceKind kind);

// A device with seeded delays, and what must outlive it. CUDA devices get an allocator that reuses
// memory at once, as torch's does. At the end, a simulated GPU must have no violation or leak.
class TestDevice {
 public:
  // Fails, with what is missing, only if there is no real GPU. On that, `seed` picks the card.
  static absl::StatusOr<std::unique_ptr<TestDevice>> Create(DeviceKind kind, int seed = 0);
  static std::unique_ptr<TestDevice> Simulate(const FakeGpu::Options& options);
  ~TestDevice();

  Device& device() { return *device_; }
  CudaDevice& cuda() { return static_cast<CudaDevice&>(*device_); }
  FakeGpu& gpu() { return *gpu_; }
  Stream& compute() { return device_->compute_stream(); }

  // For an owner that this object outlives. device() stays valid while that lives.
  std::unique_ptr<Device> Take() { return std::move(owned_); }
  void AllowViolations() { allows_violations_ = true; }

  // Copies on the compute stream, without waiting for it.
  template <typename T>
  Buffer Upload(const std::vector<T>& values) {
    return UploadBytes(values.data(), static_cast<int64_t>(values.size() * sizeof(T)));
  }
  // Returns host memory that will hold `bytes` of `from` once the compute stream has got here.
  Buffer Fetch(const void* from, int64_t bytes);

  template <typename T>
  std::vector<T> Download(const Buffer& buffer) {
    const Buffer host = Fetch(buffer.data(), buffer.size());
    EXPECT_OK(compute().Synchronize());
    const std::span<const T> values(host.as<T>(), host.size() / sizeof(T));
    return {values.begin(), values.end()};
  }

 private:
  TestDevice() = default;

  absl::Status OpenCuda(const CudaApi& api, int ordinal);
  Buffer Stage(int64_t bytes);
  Buffer UploadBytes(const void* from, int64_t bytes);

  std::unique_ptr<FakeGpu> gpu_;
  bool allows_violations_ = false;
  std::vector<Buffer> staging_;
  std::unique_ptr<Device> owned_;
  Device* device_ = nullptr;
};

}  // namespace shardline

#endif  // SHARDLINE_CORE_TESTING_TEST_DEVICE_H_
