#ifndef SHARDLINE_CORE_TESTING_KERNELS_FIXTURE_H_
#define SHARDLINE_CORE_TESTING_KERNELS_FIXTURE_H_

#include <bit>
#include <limits>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "core/cpu/cpu_kernels.h"
#include "core/testing/test_device.h"
#include "gtest/gtest.h"

// What the tests of the kernels share. Each runs on every kind of device.

namespace shardline {

using Floats = std::vector<float>;
using Halves = std::vector<uint16_t>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

inline std::vector<float> Random(int64_t count, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

inline uint16_t ToBFloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

struct Target {
  DeviceKind kind;
  std::optional<VectorOps> ops;
};

inline std::vector<Target> Targets() {
  std::vector<Target> targets = {{DeviceKind::kSimulated}, {DeviceKind::kGpu}};
  for (const VectorOps& ops : SupportedVectorOps()) targets.push_back({DeviceKind::kCpu, ops});
  return targets;
}

inline std::string NameOfTarget(const testing::TestParamInfo<Target>& info) {
  return info.param.ops ? std::string(info.param.ops->instruction_set) : NameOf(info.param.kind);
}

class KernelsTest : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override {
    auto created = TestDevice::Create(GetParam().kind);
    if (!created.ok()) GTEST_SKIP() << created.status().message();
    test_ = *std::move(created);
    if (const auto& ops = GetParam().ops) cpu_kernels_ = MakeCpuKernels(*ops, 3);
  }

  Kernels& kernels() { return cpu_kernels_ ? *cpu_kernels_ : test_->device().kernels(); }
  Stream& stream() { return test_->compute(); }

  // Device memory that lives to the end of the test.
  template <typename T>
  T* Put(const std::vector<T>& values) {
    return buffers_.emplace_back(test_->Upload(values)).template as<T>();
  }

  template <typename T>
  std::vector<T> Get(T* data, int64_t count) {
    return test_->Download<T>({data, count * static_cast<int64_t>(sizeof(T)), nullptr});
  }

  double* PutSquares(double value = 0) { return Put(std::vector{value}); }

  std::unique_ptr<TestDevice> test_;
  std::unique_ptr<Kernels> cpu_kernels_;
  std::vector<Buffer> buffers_;
};

}  // namespace shardline

#endif  // SHARDLINE_CORE_TESTING_KERNELS_FIXTURE_H_
