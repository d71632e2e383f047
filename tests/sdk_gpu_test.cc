// The SDK's engine on simulated GPUs, whose memory the host can read, with the caller's allocator.

#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <memory>
#include <string>

#include "gtest/gtest.h"
#include "shardline/zero.h"

namespace shardline::sdk {
namespace {

constexpr const char* kLibrary = "tests/libsimulated_gpu.so";
constexpr int64_t kElements = 1024;

void Train(const Job& job) {
  void* library = dlopen(kLibrary, RTLD_NOW);
  ASSERT_NE(library, nullptr);
  reinterpret_cast<void (*)(uint64_t, bool)>(dlsym(library, "SimulateGpu"))(job.rank, false);
  const auto allocated = std::make_shared<std::atomic<int64_t>>();
  const auto allocate = [allocated](int64_t bytes) {
    *allocated += bytes;
    const std::shared_ptr<void> memory(std::aligned_alloc(64, (bytes + 63) / 64 * 64), std::free);
    return Buffer{memory.get(), bytes, memory};
  };
  const EngineOptions options = {
      .parameters = {{"w", {kElements}}},
      .gradient_clipping = 0,
      .persistence_threshold = 0,
      .gpu = Gpu{.allocate = allocate, .driver = kLibrary, .nccl = kLibrary}};
  auto created = Engine::Create(job, options, [](int /*parameter*/, void* values) {
    std::fill_n(static_cast<float*>(values), kElements, 5);
    return Status();
  });
  ASSERT_TRUE(created.ok()) << created.status().message();
  Engine& engine = **created;
  EXPECT_GT(*allocated, 4 * kElements);

  const Buffer gradient = allocate(4 * kElements);
  std::fill_n(static_cast<float*>(gradient.data), kElements, 1 + 2 * job.rank);
  const ParameterGroup sgd = {.algorithm = ParameterGroup::Algorithm::kSgd, .learning_rate = 1};
  ASSERT_TRUE(engine.UseStream(nullptr).ok() && engine.BeginBackward(true).ok() &&
              engine.Reduce(0, gradient).ok() && engine.Step({&sgd, 1}).ok());
  EXPECT_EQ(static_cast<const float*>(*engine.Gather(0))[kElements - 1], 3);
  EXPECT_TRUE(engine.Release(0).ok());
  EXPECT_STREQ(reinterpret_cast<const char* (*)()>(dlsym(library, "SimulatedViolations"))(), "");
}

TEST(SdkTest, TrainsOnTwoSimulatedCards) {
  Job job = {.size = 2, .name = testing::TempDir() + std::to_string(getpid()), .timeout_s = 60};
  const pid_t child = fork();
  job.rank = child == 0 ? 1 : 0;
  Train(job);
  if (child == 0) _exit(HasFailure() ? 1 : 0);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace shardline::sdk
