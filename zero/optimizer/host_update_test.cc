// Where the host's update runs, and where its memory lies. zero/offload_test.cc checks its values.

#include "zero/optimizer/host_update.h"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <filesystem>
#include <memory>
#include <span>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "aio/test_files.h"
#include "comm/testing/test_ranks.h"
#include "core/base/cpu_count.h"
#include "core/base/poll.h"
#include "core/base/test_matchers.h"
#include "core/cpu/cpu_device.h"
#include "core/cuda/cuda_device.h"
#include "core/device/host_memory.h"
#include "core/testing/fake_cuda.h"
#include "gtest/gtest.h"
#include "zero/layout/test_options.h"
#include "zero/state/buffer_table.h"

namespace shardline {
namespace {

using MemoryKind = BufferTable::MemoryKind;

constexpr int64_t kElements = 100000;

EngineOptions Offloaded() {
  EngineOptions options = TestOptions(2, {kElements});
  Offload(options, Tier::HOST, Tier::DEVICE);
  return options;
}

// What a lone rank's engine has around the update.
struct Surroundings {
  explicit Surroundings(Device& given, OffloadResources resources = {.host = MakeCpuDevice({})})
      : device(given), tiers(device, ledger, sizes, std::move(resources)) {}

  Buffer Allocate(MemoryKind kind, MemoryCategory category, int64_t bytes) const {
    return AllocateIn(kind, context, category, bytes, "a test").value();
  }

  Device& device;
  const EngineOptions options = Offloaded();
  const Layout layout{options, 0, 1};
  const Sizes sizes = {.max_width = 1024, .chunk_bytes = options.chunk_bytes()};
  Ledger ledger{layout, device, {}, 0};
  Tiers tiers;
  Group group;
  Subgroups subgroups;
  Ranges ranges;
  Stream& stream = device.compute_stream();
  const Context context = {options, layout,           sizes,  device,    ledger,
                           tiers,   device.kernels(), group,  subgroups, ranges,
                           stream,  stream,           stream, stream,    stream};
};

// Holds the first upload up, on the GPU, until the second download has run.
struct Crossing {
  static CUresult Copy(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    FakeGpu& gpu = *CurrentFakeGpu();
    const bool up = Contains(weight, std::bit_cast<char*>(to), 1);
    const bool second_down = !up && ++downloads == 2;
    if (up && !uploading) {
      const auto hold = [] { crossed = Poll([] { return came_down.load(); }, absl::Seconds(10)); };
      gpu.Submit(stream, {"a slow upload", {}, hold});
      uploading = true;
    }
    if (second_down) {
      EXPECT_TRUE(Poll([] { return uploading.load(); }, absl::Seconds(30)));
    }
    const CUresult result = FakeCudaApi().cuMemcpyAsync(to, from, bytes, stream);
    if (second_down) gpu.Submit(stream, {"a mark", {}, [] { came_down = true; }});
    return result;
  }

  static inline Buffer weight;
  static inline std::atomic<int> downloads = 0;
  static inline std::atomic<bool> uploading = false;
  static inline std::atomic<bool> came_down = false;
  static inline std::atomic<bool> crossed = false;
};

TEST(HostUpdate, OneChunkComesDownWhileAnotherGoesUp) {
  const FakeGpu gpu({});
  CudaApi api = FakeCudaApi();
  api.cuMemcpyAsync = Crossing::Copy;
  const auto device = CudaDevice::Create(api, gpu.ordinal()).value();
  Surroundings around(*device);
  constexpr int64_t kBytes = kElements * kFloatBytes;
  const Buffer weight = around.Allocate(MemoryKind::kDevice, MemoryCategory::kWholeWeights, kBytes);
  const Buffer gradient =
      around.Allocate(MemoryKind::kHost, MemoryCategory::kGradientShards, kBytes);
  Crossing::weight = {weight.data(), kBytes, nullptr};
  std::fill_n(gradient.as<float>(), kElements, 1);
  device->kernels().Fill(around.stream, weight.data(), 0, kBytes);

  const auto update = HostUpdate::Create(around.context).value();
  const HostUpdate::Job job = {.hyper = {Algorithm::kSgd, 1},
                               .count = kElements,
                               .arrays = {Location{Tier::HOST, kBytes, gradient.data()},
                                          Location{Tier::DEVICE, kBytes, weight.data()}}};
  for (int step = 0; step < 2; ++step) {
    const EventPtr end = update->Start({&job, 1}, {.gradient_scale = 1}, around.stream.Record())[0];
    ASSERT_OK(end->Synchronize());
  }
  EXPECT_TRUE(Crossing::crossed);
  EXPECT_EQ(std::ranges::count(std::span(weight.as<float>(), kElements), -2), kElements);
  EXPECT_THAT(gpu.violations(), testing::IsEmpty());
}

int AllowedCpus() {
  cpu_set_t mask;
  return sched_getaffinity(0, sizeof(mask), &mask) == 0 ? CPU_COUNT(&mask) : 0;
}

// -1 if Linux does not say.
int PolicyOf(const Buffer& memory) {
  int policy = -1;
  syscall(SYS_get_mempolicy, &policy, nullptr, 0, memory.data(), MPOL_F_ADDR);
  return policy;
}

TEST(HostUpdate, ItsStateAndThreadsAreOnTheGpusNodeIfThatHasProcessorsEnough) {
  const int cpus = UsableCpus();
  const int allowed = AllowedCpus();
  if (cpus < 2) GTEST_SKIP() << "it needs two processors";
  const TestDirectory root;  // Node 0 has one processor, and node 1 none that may be used.
  std::filesystem::create_directories(
      root / absl::StrCat("sys/devices/system/node/node0/cpu", sched_getcpu()));
  RunRanks({1, DeviceKind::kCpu}, [&](Group group, TestDevice& /*test*/, int /*rank*/) {
    for (const auto& [node, ranks, placed] :
         {std::tuple(0, cpus, true), {0, 1, false}, {1, cpus, false}, {-1, cpus, false}}) {
      SCOPED_TRACE(absl::StrCat("node ", node, " and ", ranks, " ranks"));
      const auto gpu = TestDevice::Simulate({.numa_node = node});
      Surroundings around(gpu->device(), {.root = root.path()});
      EngineOptions options = around.options;
      options.set_ranks_on_host(ranks);
      ASSERT_OK(around.tiers.Open(options, around.layout, group));
      around.tiers.CreateHostStream().value()->Enqueue([&, placed = placed] {
        EXPECT_EQ(AllowedCpus(), placed ? 1 : allowed);
        return absl::OkStatus();
      });
      EXPECT_EQ(AllowedCpus(), allowed);
      const int policy =
          PolicyOf(around.Allocate(MemoryKind::kHost, MemoryCategory::kOptimizerState, kMiB));
      EXPECT_THAT(policy, testing::AnyOf(placed ? MPOL_PREFERRED : MPOL_DEFAULT, -1));
    }
  });
}

template <typename Check>
bool HoldsInAChild(Check check) {
  const pid_t child = fork();
  if (child == 0) _exit(check() ? 0 : 1);
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

bool IsMapped(char* page) { return msync(page, kPageBytes, MS_ASYNC) == 0; }

bool ChildrenGet(const Buffer& memory) {
  return HoldsInAChild([&] { return IsMapped(memory.data()); });
}

TEST(HostState, ForkedChildrenGetTheWeightsAndNotTheState) {
  const auto device = MakeCpuDevice({});
  Surroundings around(*device);
  const auto inherited = [&](MemoryKind kind, MemoryCategory category) {
    return ChildrenGet(around.Allocate(kind, category, kHugePageBytes));
  };
  EXPECT_FALSE(inherited(MemoryKind::kHost, MemoryCategory::kOptimizerState));
  EXPECT_FALSE(inherited(MemoryKind::kDevice, MemoryCategory::kOptimizerState));
  EXPECT_FALSE(inherited(MemoryKind::kDevice, MemoryCategory::kGradientShards));
  EXPECT_TRUE(inherited(MemoryKind::kDevice, MemoryCategory::kWholeWeights));
  EXPECT_TRUE(inherited(MemoryKind::kDevice, MemoryCategory::kWeightShards));
  EXPECT_FALSE(ChildrenGet(around.tiers.AllocateChunks(around.tiers.state(), 64).value()[1]));
}

TEST(HostState, AChildThatDropsItKeepsWhatItHasMappedThere) {
  Buffer memory = KeepFromChildren(MapZeros(kHugePageBytes, "a test").value());
  EXPECT_TRUE(HoldsInAChild([&] {
    char* place = memory.data();
    if (mmap(place, kPageBytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != place)
      return false;
    memory = {};
    return IsMapped(place);
  }));
}

TEST(HostState, ChildrenGetItsNeighboursAndTheNextUserOfItsPages) {
  const Buffer all = MapZeros(2 * kHugePageBytes, "a test").value();
  Buffer kept = KeepFromChildren(all.Slice(64, kHugePageBytes));
  EXPECT_TRUE(ChildrenGet(all));
  EXPECT_FALSE(ChildrenGet(all.Slice(kPageBytes, 1)));
  EXPECT_TRUE(ChildrenGet(all.Slice(kHugePageBytes, 1)));
  kept = {};
  EXPECT_TRUE(ChildrenGet(all.Slice(kPageBytes, 1)));
}

}  // namespace
}  // namespace shardline
