#include "core/base/thread_pool.h"

#include <thread>
#include <vector>

#include "absl/synchronization/notification.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace shardline {
namespace {

TEST(ThreadPool, RunsEachIndexOnceForConcurrentCallers) {
  ThreadPool pool(3);
  const auto caller = [&] {
    for (int count = 0; count < 200; ++count) {
      std::vector<int> visits(count);
      pool.ParallelFor(count, [&](int64_t index) { ++visits[index]; });
      EXPECT_THAT(visits, testing::Each(1));
    }
  };
  const std::jthread other(caller);
  caller();
}

TEST(ThreadPool, RunsIndicesAtTheSameTime) {
  absl::Notification second_started;
  ThreadPool(2).ParallelFor(2, [&](int64_t index) {
    if (index == 1) second_started.Notify();
    EXPECT_TRUE(second_started.WaitForNotificationWithTimeout(absl::Seconds(30)));
  });
}

}  // namespace
}  // namespace shardline
