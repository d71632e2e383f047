#include "core/cpu_device.h"

#include <atomic>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/synchronization/notification.h"
#include "core/host_memory.h"
#include "core/test_matchers.h"
#include "gtest/gtest.h"

namespace shardline {
namespace {

// The parameter says whether the compute stream is a queue.
class CpuDeviceTest : public testing::TestWithParam<bool> {
 protected:
  static CpuDeviceOptions Options() {
    CpuDeviceOptions options;
    options.set_max_delay_us(200);
    options.set_queue_compute(GetParam());
    return options;
  }

  std::unique_ptr<Device> device_ = MakeCpuDevice(Options());
  std::unique_ptr<Stream> side_ = *device_->CreateStream();
  Stream& compute_ = device_->compute_stream();
};

TEST_P(CpuDeviceTest, EventsOrderStreams) {
  std::vector<int> order;
  for (int i = 0; i < 40; ++i) {
    Stream& stream = i % 2 == 0 ? *side_ : compute_;
    stream.WaitFor(i % 2 == 0 ? compute_ : *side_);
    stream.Enqueue([&order, i] {
      order.push_back(i);
      return absl::OkStatus();
    });
  }
  ASSERT_OK(compute_.Synchronize());
  ASSERT_EQ(order.size(), 40U);
  EXPECT_TRUE(std::ranges::is_sorted(order));
}

TEST_P(CpuDeviceTest, StreamsRunBesideTheCaller) {
  absl::Notification go;
  side_->Enqueue([&] {
    go.WaitForNotification();
    return absl::OkStatus();
  });
  const EventPtr event = side_->Record();
  EXPECT_OK(compute_.Synchronize());
  EXPECT_FALSE(event->Reached());
  go.Notify();
  EXPECT_OK(event->Synchronize());
  EXPECT_TRUE(event->Reached());
}

TEST_P(CpuDeviceTest, AnErrorDropsLaterWorkAndSpreadsToWaiters) {
  std::atomic<bool> ran = false;
  side_->Enqueue([] { return absl::InternalError("first"); });
  side_->Enqueue([] { return absl::InternalError("second"); });
  compute_.WaitFor(*side_);
  compute_.Enqueue([&] {
    ran = true;
    return absl::OkStatus();
  });
  EXPECT_THAT(compute_.Synchronize(), FailsWith("first"));
  EXPECT_FALSE(ran);
}

TEST_P(CpuDeviceTest, MemoryLivesUntilTheComputeStreamIsPastIt) {
  uint8_t last = 0;
  for (const int64_t bytes : {int64_t{100}, 3 * kMiB}) {
    const Buffer buffer = *device_->Allocate(bytes, "a test");
    EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer.data()) % 64, 0U);
    device_->kernels().Fill(compute_, buffer.data(), 7, bytes);
    device_->kernels().Copy(compute_, buffer.data() + bytes - 1, &last, 1);
  }
  ASSERT_OK(compute_.Synchronize());
  EXPECT_EQ(last, 7);
}

INSTANTIATE_TEST_SUITE_P(All, CpuDeviceTest, testing::Bool());

TEST(CpuDevice, FailedAllocationNamesItsPurpose) {
  EXPECT_THAT(MakeCpuDevice({})->Allocate(int64_t{1} << 60, "moments"), FailsWith("for moments"));
}

TEST(CpuDevice, UsesTheInjectedAllocator) {
  struct Refusing : Allocator {
    absl::StatusOr<Buffer> Allocate(int64_t /*bytes*/, std::string_view purpose) override {
      return absl::ResourceExhaustedError(purpose);
    }
  };
  EXPECT_THAT(MakeCpuDevice({}, std::make_unique<Refusing>())->Allocate(1, "this"),
              FailsWith("this"));
}

}  // namespace
}  // namespace shardline
