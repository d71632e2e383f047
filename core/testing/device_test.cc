// What every Device must do.

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/synchronization/notification.h"
#include "core/base/math.h"
#include "core/base/test_matchers.h"
#include "core/cpu/cpu_device.h"
#include "core/testing/test_device.h"
#include "gtest/gtest.h"

namespace shardline {
namespace {

using ::testing::Each;

class DeviceTest : public testing::TestWithParam<DeviceKind> {
 protected:
  void SetUp() override {
    auto created = TestDevice::Create(GetParam());
    if (!created.ok()) GTEST_SKIP() << created.status().message();
    test_ = *std::move(created);
    side_ = *device().CreateStream();
  }

  Device& device() { return test_->device(); }
  Kernels& kernels() { return device().kernels(); }
  Stream& compute() { return test_->compute(); }

  std::unique_ptr<TestDevice> test_;
  std::unique_ptr<Stream> side_;
};

TEST_P(DeviceTest, EventsOrderHostTasks) {
  std::vector<int> order;
  for (int i = 0; i < 40; ++i) {
    Stream& stream = i % 2 == 0 ? *side_ : compute();
    stream.WaitFor(i % 2 == 0 ? compute() : *side_);
    stream.Enqueue([&order, i] {
      order.push_back(i);
      return absl::OkStatus();
    });
  }
  ASSERT_OK(compute().Synchronize());
  ASSERT_EQ(order.size(), 40U);
  EXPECT_TRUE(std::ranges::is_sorted(order));
}

TEST_P(DeviceTest, EventsOrderKernels) {
  const Buffer ones = test_->Upload(std::vector<float>(50'000, 1));
  const Buffer sum = test_->Upload(std::vector<float>(50'000, 0));
  for (int i = 0; i < 10; ++i) {
    Stream& stream = i % 2 == 0 ? *side_ : compute();
    stream.WaitFor(i % 2 == 0 ? compute() : *side_);
    kernels().Convert(stream, {{{ones.data()}, {sum.data()}, 50'000, 1, /*add=*/true}});
  }
  EXPECT_THAT(test_->Download<float>(sum), Each(10));
}

TEST_P(DeviceTest, StreamsRunBesideTheCaller) {
  absl::Notification go;
  side_->Enqueue([&] {
    go.WaitForNotification();
    return absl::OkStatus();
  });
  const EventPtr event = side_->Record();
  EXPECT_OK(compute().Synchronize());
  EXPECT_FALSE(event->Reached());
  go.Notify();
  EXPECT_OK(event->Synchronize());
  EXPECT_TRUE(event->Reached());
}

TEST_P(DeviceTest, AnErrorDropsLaterWorkAndSpreadsToWaiters) {
  std::atomic<bool> ran = false;
  side_->Enqueue([] { return absl::InternalError("first"); });
  side_->Enqueue([] { return absl::InternalError("second"); });
  compute().WaitFor(*side_);
  compute().Enqueue([&] {
    ran = true;
    return absl::OkStatus();
  });
  EXPECT_THAT(compute().Synchronize(), FailsWith("first"));
  EXPECT_THAT(compute().status(), FailsWith("first"));
  EXPECT_FALSE(ran);
}

TEST_P(DeviceTest, AnUpdateThatIsQueuedBeforeAnErrorDoesNotRunAfterIt) {
  struct Memory {
    double squares = 1;
    StepState state;
    float weight = 1;
    float gradient = 1;
    int64_t steps = 0;
  };
  const Buffer buffer = test_->Upload(std::vector<Memory>(1));
  auto* memory = buffer.as<Memory>();
  ASSERT_OK(device().compute_stream().Synchronize());
  absl::Notification queued;
  side_->Enqueue([&] {
    queued.WaitForNotification();
    return absl::InternalError("a collective was aborted");
  });
  kernels().Decide(*side_, &memory->squares, {}, &memory->state);
  kernels().Update(*side_,
                   {{.hyper = {Algorithm::kSgd, 1},
                     .gradient = {&memory->gradient},
                     .weight = {&memory->weight},
                     .steps = &memory->steps,
                     .count = 1}},
                   &memory->state);
  queued.Notify();
  EXPECT_THAT(side_->Synchronize(), FailsWith("aborted"));
  float weight = 0;
  if (device().is_host()) {
    weight = memory->weight;
  } else {  // A device that has failed drops copies, and the driver waits for this one.
    ASSERT_OK(test_->cuda().context()->Call("read a weight", [&](const CudaApi& api) {
      return api.cuMemcpyAsync(DevicePointer(&weight), DevicePointer(&memory->weight), 4, nullptr);
    }));
  }
  EXPECT_EQ(weight, 1);
}

TEST_P(DeviceTest, MemoryLivesUntilTheComputeStreamIsPastIt) {
  std::vector<Buffer> lasts;
  for (const int64_t bytes : {int64_t{100}, 3 * kMiB, 3 * kMiB}) {
    const Buffer buffer = *device().Allocate(bytes, "a test");
    EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer.data()) % 64, 0U);
    kernels().Fill(compute(), buffer.data(), lasts.size(), bytes);
    lasts.push_back(test_->Fetch(buffer.data() + bytes - 1, 1));
  }
  ASSERT_OK(compute().Synchronize());
  for (int i = 0; i < 3; ++i) EXPECT_EQ(*lasts[i].data(), i);
}

TEST_P(DeviceTest, CopiesReachPageableMemory) {
  const std::vector<int> values = {1, 2, 3};
  std::vector<int> back(3);
  const Buffer buffer = *device().Allocate(12, "a test");
  kernels().Copy(compute(), values.data(), buffer.data(), 12);
  kernels().Copy(compute(), buffer.data(), back.data(), 12);
  kernels().Copy(compute(), nullptr, nullptr, 0);
  ASSERT_OK(compute().Synchronize());
  EXPECT_EQ(back, values);
}

TEST_P(DeviceTest, FailedAllocationNamesItsPurposeAndHarmsNothing) {
  const absl::Status status = device().Allocate(int64_t{1} << 60, "moments").status();
  EXPECT_THAT(status, FailsWith("for moments"));
  EXPECT_TRUE(absl::IsResourceExhausted(status));
  EXPECT_OK(device().Allocate(0, "nothing"));
  EXPECT_OK(compute().Synchronize());
}

INSTANTIATE_TEST_SUITE_P(All, DeviceTest,
                         testing::Values(DeviceKind::kCpu, DeviceKind::kQueuedCpu,
                                         DeviceKind::kSimulated, DeviceKind::kGpu),
                         [](const auto& info) { return NameOf(info.param); });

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
