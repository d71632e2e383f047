// What only the CUDA device does, and what only a simulated GPU can show.

#include "core/cuda/cuda_device.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <string>
#include <vector>

#include "core/base/test_matchers.h"
#include "core/base/wait_hook.h"
#include "core/cuda/cuda_pinning.h"
#include "core/testing/fake_cuda.h"
#include "core/testing/test_device.h"
#include "gtest/gtest.h"

namespace shardline {
namespace {

using ::testing::Contains;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

TEST(CudaDevice, SaysWhatIsMissing) {
  EXPECT_THAT(LoadCudaApi("libabsent.so"), FailsWith("NVIDIA's driver is not installed"));
  EXPECT_THAT(LoadCudaApi("libm.so.6"), FailsWith("too old: it has no cuInit"));
  const FakeGpu turing({.compute_capability = 7});
  EXPECT_THAT(CudaDevice::Create(FakeCudaApi(), turing.ordinal()), FailsWith("capability 7.x"));
  EXPECT_THAT(CudaDevice::Create(FakeCudaApi(), 9999), FailsWith("there is no GPU 9999"));
  const FakeGpu old({.driver_version = 11080});
  EXPECT_THAT(CudaDevice::Create(FakeCudaApi(), old.ordinal()), FailsWith("supports CUDA 11.8"));
}

// Uses every call that can fail in a way that the caller has to hear of.
absl::Status Exercise(int ordinal) {
  const auto device = CudaDevice::Create(FakeCudaApi(), ordinal);
  if (!device.ok()) return device.status();
  const auto side = (*device)->CreateStream();
  if (!side.ok()) return side.status();
  const auto memory = (*device)->Allocate(16, "a test");
  if (!memory.ok()) return memory.status();
  if (const auto pinned = (*device)->AllocatePinnedSlabs(1, "a test"); !pinned.ok()) {
    return pinned.status();
  }
  Kernels& kernels = (*device)->kernels();
  Stream& compute = (*device)->compute_stream();
  kernels.Fill(compute, memory->data(), 0, 8);
  kernels.Copy(compute, memory->data(), memory->data() + 8, 8);
  kernels.Convert(compute, {{{}, {memory->data()}, 4}});
  compute.Enqueue([] { return absl::OkStatus(); });
  return compute.Synchronize();
}

TEST(CudaDevice, ReportsEachFailedCallAndLeaksNothing) {
  for (const std::string function :
       {"cuDeviceGet", "cuDeviceGetAttribute", "cuDevicePrimaryCtxRetain", "cuCtxPushCurrent",
        "cuCtxGetStreamPriorityRange", "cuModuleLoadData", "cuModuleGetFunction", "cuLaunchKernel",
        "cuLaunchHostFunc", "cuStreamCreateWithPriority", "cuStreamWaitEvent", "cuEventCreate",
        "cuEventRecord", "cuEventQuery", "cuMemAlloc", "cuMemHostAlloc", "cuMemcpyAsync",
        "cuMemsetD8Async", "cuMemHostRegister"}) {
    FakeGpu gpu({});
    gpu.FailCall(function, CUDA_ERROR_UNKNOWN);
    EXPECT_THAT(Exercise(gpu.ordinal()), FailsWith("(error 999)")) << function;
    EXPECT_THAT(gpu.open(), IsEmpty()) << function;
    EXPECT_OK(Exercise(gpu.ordinal())) << function;
    EXPECT_EQ(CurrentFakeGpu(), nullptr);
  }
}

TEST(CudaDevice, AFaultOnTheGpuEndsWaits) {
  const auto test = TestDevice::Simulate({});
  const EventPtr event = test->compute().Record();
  test->gpu().Fault();
  EXPECT_THAT(event->Synchronize(), FailsWith("(error 700)"));
}

TEST(CudaDevice, PinsInSlabsAndCopiesAcrossThem) {
  const auto test = TestDevice::Simulate({});
  const int before = test->gpu().calls("cuMemHostRegister");
  const absl::StatusOr<Buffer> pinned =
      test->device().AllocatePinnedSlabs(5 * kSlabBytes / 2, "a test");
  ASSERT_OK(pinned);
  EXPECT_GE(test->gpu().calls("cuMemHostRegister") - before, 3);
  auto* across =
      reinterpret_cast<float*>(pinned->data() + BytesInSlab(pinned->data(), kSlabBytes)) - 1;
  const Buffer memory = test->Upload(std::vector<float>{1, 2, 0, 0});
  test->device().kernels().Copy(test->compute(), memory.data(), across, 8);
  test->device().kernels().Copy(test->compute(), across, memory.data() + 8, 8);
  EXPECT_THAT(test->Download<float>(memory), testing::ElementsAre(1, 2, 1, 2));
}

TEST(CudaDevice, PinsOnTheNodeOfTheGpu) {
  for (const int node : {-1, 0}) {
    const auto test = TestDevice::Simulate({.numa_node = node});
    const Buffer pinned = *test->device().AllocatePinnedSlabs(1, "a test");
    int policy = -1;
    if (syscall(SYS_get_mempolicy, &policy, nullptr, 0, pinned.data(), MPOL_F_ADDR) != 0) {
      GTEST_SKIP() << "this kernel or container has no NUMA policies";
    }
    EXPECT_EQ(policy, node < 0 ? MPOL_DEFAULT : MPOL_PREFERRED);
  }
}

TEST(CudaDevice, AForkedChildHasNoPinnedMemory) {
  const auto test = TestDevice::Simulate({});
  const Buffer pinned = *test->device().AllocatePinnedSlabs(1, "a test");
  const pid_t child = fork();
  if (child == 0) _exit(madvise(pinned.data(), 1, MADV_NORMAL) == 0 ? 1 : 0);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

// Returns whether the wait ended with the hook's error. Nothing can be destroyed afterwards.
bool InterruptAStuckGpuAndLeaveIt() {
  auto* gpu = new FakeGpu({});
  auto device = *CudaDevice::Create(FakeCudaApi(), gpu->ordinal());
  const auto side = *device->CreateStream();
  const Buffer pinned = *device->AllocatePinnedSlabs(1, "a test");
  const Buffer whole = *device->AllocatePinned(1, "a test");
  const Buffer memory = *device->Allocate(1, "a test");
  gpu->Stall(nullptr);
  const auto interrupt = [] {
    if (const WaitHook::End* end = WaitHook::Stalled()) (*end)(absl::CancelledError("Ctrl-C"));
  };
  const WaitHook hook(interrupt);
  return absl::IsCancelled(device->compute_stream().Synchronize());
}

TEST(CudaDeviceDeathTest, AHookEndsAStalledWaitAndTeardownLeavesALostGpuAlone) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(_exit(InterruptAStuckGpuAndLeaveIt() ? 0 : 1), testing::ExitedWithCode(0), "");
}

// The caller fills memory on one stream, moves to another, reads and frees it there, and then
// reuses it on the first without telling the device.
std::vector<std::string> ChangeStreams(int dropped_wait) {
  const auto test = TestDevice::Simulate({});
  test->AllowViolations();
  const auto other = *test->device().CreateStream();
  CudaStream first(test->cuda().context(), nullptr);
  test->gpu().DropWait(dropped_wait);
  Buffer memory = test->Upload(std::vector<float>(1000, 1));
  void* address = memory.data();
  test->cuda().Join(CudaStream::From(*other).handle());
  const Buffer seen = test->Fetch(address, 4000);
  memory = {};
  test->device().kernels().Fill(first, address, 0, 4000);
  test->cuda().Join(nullptr);
  EXPECT_OK(first.Synchronize());
  if (dropped_wait < 0) {
    EXPECT_THAT(std::vector(seen.as<float>(), seen.as<float>() + 1000), Each(1));
  }
  return test->gpu().violations();
}

TEST(CudaDevice, FollowsTheCallersStreamAndFreesInOrder) {
  EXPECT_THAT(ChangeStreams(-1), IsEmpty());
  EXPECT_THAT(ChangeStreams(0), Contains("a copy races with a copy"));
  EXPECT_THAT(ChangeStreams(1), Contains("a fill races with a copy"));
}

TEST(FakeGpu, NotesWhatCudaForbids) {
  const auto test = TestDevice::Simulate({});
  test->AllowViolations();
  const Buffer memory = *test->cuda().context()->Allocate(40, "a test");
  test->device().kernels().Convert(test->compute(), {{{}, {memory.data()}, 11}});
  test->compute().Enqueue([&] { return test->device().AllocatePinned(1, "a test").status(); });
  EXPECT_FALSE(test->compute().Synchronize().ok());
  EXPECT_THAT(test->gpu().violations(), testing::ElementsAre(HasSubstr("outside every allocation"),
                                                             HasSubstr("a host function calls")));
  CUevent event = nullptr;
  EXPECT_EQ(FakeCudaApi().cuEventCreate(&event, 0), CUDA_ERROR_INVALID_CONTEXT);
}

}  // namespace
}  // namespace shardline
