#include "core/testing/test_device.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "absl/memory/memory.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "core/cpu/cpu_device.h"
#include "core/testing/fake_cuda.h"

namespace shardline {
namespace {

// Hands a freed block straight out again, for work on the stream that it was made for.
class CachingAllocator final : public Allocator,
                               public std::enable_shared_from_this<CachingAllocator> {
 public:
  explicit CachingAllocator(std::shared_ptr<CudaContext> context) : context_(std::move(context)) {}

  absl::StatusOr<Buffer> Allocate(int64_t bytes, std::string_view purpose) override {
    const Pool pool = {compute == nullptr ? nullptr : compute->handle(), RoundUp(bytes, 512)};
    Buffer block;
    {
      const absl::MutexLock lock(&mutex_);
      if (auto cached = free_.extract(pool)) block = cached.mapped();
    }
    if (!block) {
      SHARDLINE_ASSIGN_OR_RETURN(block, context_->Allocate(pool.second, purpose));
    }
    const auto give_back = [self = shared_from_this(), pool, block](void* /*data*/) {
      const absl::MutexLock lock(&self->mutex_);
      self->free_.emplace(pool, block);
    };
    return Buffer(block.data(), bytes, std::shared_ptr<void>(block.data(), give_back));
  }

  const CudaStream* compute = nullptr;

 private:
  using Pool = std::pair<CUstream, int64_t>;

  const std::shared_ptr<CudaContext> context_;
  absl::Mutex mutex_;
  std::multimap<Pool, Buffer> free_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::string NameOf(DeviceKind kind) {
  return std::array{"Cpu", "QueuedCpu", "Simulated", "Gpu"}[static_cast<int>(kind)];
}

absl::StatusOr<std::unique_ptr<TestDevice>> TestDevice::Create(DeviceKind kind, int seed) {
  if (kind == DeviceKind::kSimulated) return Simulate({.seed = static_cast<uint64_t>(seed)});
  auto test = absl::WrapUnique(new TestDevice());
  if (kind == DeviceKind::kGpu) {
    SHARDLINE_ASSIGN_OR_RETURN(const CudaApi api, LoadCudaApi());
    SHARDLINE_RETURN_IF_ERROR(FindGpu(api, 0).status());
    int count = 1;
    api.cuDeviceGetCount(&count);
    SHARDLINE_RETURN_IF_ERROR(test->OpenCuda(api, seed % count));
    return test;
  }
  CpuDeviceOptions options;
  options.set_threads(1);
  options.set_queue_compute(kind == DeviceKind::kQueuedCpu);
  options.set_max_delay_us(20);
  options.set_delay_seed(uint64_t{10} * seed);
  test->owned_ = MakeCpuDevice(options);
  test->device_ = test->owned_.get();
  return test;
}

std::unique_ptr<TestDevice> TestDevice::Simulate(const FakeGpu::Options& options) {
  auto test = absl::WrapUnique(new TestDevice());
  test->gpu_ = std::make_unique<FakeGpu>(options);
  EXPECT_OK(test->OpenCuda(FakeCudaApi(), test->gpu_->ordinal()));
  return test;
}

absl::Status TestDevice::OpenCuda(const CudaApi& api, int ordinal) {
  SHARDLINE_ASSIGN_OR_RETURN(auto context, CudaContext::Open(api, ordinal));
  const auto allocator = std::make_shared<CachingAllocator>(std::move(context));
  SHARDLINE_ASSIGN_OR_RETURN(owned_, CudaDevice::Create(api, ordinal, nullptr, allocator));
  device_ = owned_.get();
  allocator->compute = &CudaStream::From(compute());
  return absl::OkStatus();
}

TestDevice::~TestDevice() {
  owned_.reset();
  staging_.clear();
  if (gpu_ == nullptr) return;
  if (!allows_violations_) {
    EXPECT_THAT(gpu_->violations(), testing::IsEmpty());
  }
  EXPECT_THAT(gpu_->open(), testing::IsEmpty());
}

// Pinning is slow, so small pieces share a block.
Buffer TestDevice::Stage(int64_t bytes) {
  const int64_t step = RoundUp(bytes, 64);
  if (staging_.empty() || staging_.back().size() < step) {
    staging_.push_back(*device_->AllocatePinned(std::max(step, kMiB / 4), "a test"));
  }
  Buffer& block = staging_.back();
  const Buffer piece = block.Slice(0, bytes);
  block = block.Slice(step, block.size() - step);
  return piece;
}

Buffer TestDevice::UploadBytes(const void* from, int64_t bytes) {
  const Buffer host = Stage(bytes);
  if (bytes > 0) std::memcpy(host.data(), from, bytes);
  const Buffer buffer = *device_->Allocate(bytes, "a test");
  device_->kernels().Copy(compute(), host.data(), buffer.data(), bytes);
  return buffer;
}

Buffer TestDevice::Fetch(const void* from, int64_t bytes) {
  const Buffer host = Stage(bytes);
  device_->kernels().Copy(compute(), from, host.data(), bytes);
  return host;
}

}  // namespace shardline
