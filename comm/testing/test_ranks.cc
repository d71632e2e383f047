#include "comm/testing/test_ranks.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "comm/hosts/host_channels.h"
#include "comm/nccl/nccl_group.h"
#include "comm/testing/fake_nccl.h"
#include "core/base/shared_library.h"
#include "core/base/status_macros.h"
#include "core/base/test_matchers.h"

namespace shardline {
namespace {

using Body = std::function<void(absl::StatusOr<Group>, TestDevice&, int)>;

absl::StatusOr<Group> Connect(const TestJob& job, const ConnectionOptions& shm,
                              TestDevice& device) {
  SHARDLINE_ASSIGN_OR_RETURN(HostChannels channels, ConnectOneHost(shm, job.data_ranks));
  if (job.kind < DeviceKind::kSimulated) return MakeHostGroup(std::move(channels));
  if (!job.hosts.empty()) channels.hosts = job.hosts;
  NcclApi api = FakeNcclApi();
  if (job.kind == DeviceKind::kGpu) {
    SHARDLINE_RETURN_IF_ERROR(SharedLibrary::Open("libnccl.so.2").status());
    SHARDLINE_ASSIGN_OR_RETURN(api, FindNcclApi());
  }
  NcclOptions options;
  options.set_timeout_s(job.timeout_s);
  options.set_symmetric_memory(job.symmetric_memory);
  options.set_exit_after_s(job.exit_after_s);
  return ConnectNcclGroup(options, api, device.cuda(), std::move(channels));
}

void RunRank(const TestJob& job, ConnectionOptions shm, int rank, const Body& body) {
  shm.set_rank(rank);
  const auto device =
      job.options ? TestDevice::Simulate(job.options(rank)) : TestDevice::Create(job.kind, rank);
  ASSERT_OK(device);
  if (job.before_connecting) job.before_connecting(**device, rank);
  body(Connect(job, shm, **device), **device, rank);
}

// CUDA does not survive a fork, so the test's own process never starts it.
void RunProcesses(const TestJob& job, const ConnectionOptions& shm, const Body& body) {
  if (const auto api = LoadCudaApi(); !api.ok()) GTEST_SKIP() << api.status().message();
  constexpr int kNoGpu = 77;
  std::fflush(nullptr);
  std::vector<pid_t> children;
  for (int rank = 0; rank < job.size; ++rank) {
    children.push_back(fork());
    if (children.back() != 0) continue;
    alarm(300);
    const CudaApi api = *LoadCudaApi();
    if (!FindGpu(api, 0).ok()) _exit(kNoGpu);
    // NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
    if (!FindGpu(api, job.size - 1).ok()) {
      // NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads them yet.
      setenv("NCCL_HOSTID", absl::StrCat("rank-", rank).c_str(), 1);
      setenv("NCCL_SOCKET_IFNAME", "lo", 1);
      setenv("NCCL_IB_DISABLE", "1", 1);
      // NOLINTEND(concurrency-mt-unsafe)
    }
    RunRank(job, shm, rank, body);
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  std::vector<int> codes;
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    codes.push_back(WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status));
  }
  if (codes.front() == kNoGpu) GTEST_SKIP() << "the driver has no GPU that Shardline supports";
  EXPECT_THAT(codes, testing::Each(0));
}

}  // namespace

ConnectionOptions TestConnectionOptions(int size, double timeout_s) {
  ConnectionOptions options;
  options.set_name(absl::StrCat("test-", getpid(), "-", std::random_device()()));
  options.set_size(size);
  options.set_timeout_s(timeout_s);
  options.set_slot_bytes(1024);
  return options;
}

absl::StatusOr<HostChannels> ConnectOneHost(const ConnectionOptions& options, int data_ranks) {
  SHARDLINE_ASSIGN_OR_RETURN(const auto connection, Connection::Create(options));
  SHARDLINE_ASSIGN_OR_RETURN(HostChannels channels, OpenHostChannels(connection));
  SHARDLINE_RETURN_IF_ERROR(NarrowToPart(connection, data_ranks, channels));
  return channels;
}

void TryRanks(const TestJob& job, const Body& body) {
  const ConnectionOptions shm = TestConnectionOptions(job.size, job.timeout_s);
  if (job.kind == DeviceKind::kGpu) return RunProcesses(job, shm, body);
  std::vector<std::jthread> threads;
  threads.reserve(job.size);
  for (int rank = 0; rank < job.size; ++rank) {
    threads.emplace_back([&, rank] { RunRank(job, shm, rank, body); });
  }
}

void RunRanks(const TestJob& job, const std::function<void(Group, TestDevice&, int)>& body) {
  TryRanks(job, [&](absl::StatusOr<Group> group, TestDevice& device, int rank) {
    ASSERT_OK(group);
    body(*std::move(group), device, rank);
  });
}

}  // namespace shardline
