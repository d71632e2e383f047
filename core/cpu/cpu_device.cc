#include "core/cpu/cpu_device.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "core/base/cpu_count.h"
#include "core/base/status_macros.h"
#include "core/cpu/cpu_kernels.h"
#include "core/cpu/cpu_stream.h"
#include "core/device/host_memory.h"

namespace shardline {
namespace {

class CpuDevice final : public Device {
 public:
  CpuDevice(const CpuDeviceOptions& options, std::unique_ptr<Allocator> allocator)
      : options_(options),
        allocator_(std::move(allocator)),
        kernels_(MakeCpuKernels(SupportedVectorOps().front(), KernelThreads(options))),
        next_seed_(options.delay_seed()),
        compute_(options.queue_compute() ? Queue() : MakeInlineStream()) {}

  bool is_host() const override { return true; }
  Stream& compute_stream() override { return *compute_; }
  absl::StatusOr<std::unique_ptr<Stream>> CreateStream() override { return Queue(); }
  Kernels& kernels() override { return *kernels_; }

  absl::StatusOr<Buffer> Allocate(int64_t bytes, std::string_view purpose) override {
    SHARDLINE_ASSIGN_OR_RETURN(Buffer buffer, allocator_->Allocate(bytes, purpose));
    return Adopt(std::move(buffer));
  }

  absl::StatusOr<Buffer> AllocatePinned(int64_t bytes, std::string_view purpose) override {
    return allocator_->Allocate(bytes, purpose);
  }

  Buffer Adopt(Buffer buffer) override {
    if (!options_.queue_compute()) return buffer;
    return buffer.OnRelease([compute = std::weak_ptr(compute_)](const Buffer& memory) {
      if (const auto stream = compute.lock())
        stream->Enqueue([memory] { return absl::OkStatus(); });
    });
  }

 private:
  std::unique_ptr<Stream> Queue() {
    return MakeQueuedStream(absl::Microseconds(options_.max_delay_us()), next_seed_++);
  }

  const CpuDeviceOptions options_;
  const std::unique_ptr<Allocator> allocator_;
  const std::unique_ptr<Kernels> kernels_;
  std::atomic<uint64_t> next_seed_;
  const std::shared_ptr<Stream> compute_;
};

}  // namespace

int KernelThreads(const CpuDeviceOptions& options) {
  if (options.threads() > 0) return options.threads();
  return std::max(1, UsableCpus() / std::max(1, options.ranks_on_host()));
}

std::unique_ptr<Device> MakeCpuDevice(const CpuDeviceOptions& options,
                                      std::unique_ptr<Allocator> allocator) {
  if (allocator == nullptr) allocator = std::make_unique<HostAllocator>();
  return std::make_unique<CpuDevice>(options, std::move(allocator));
}

}  // namespace shardline
