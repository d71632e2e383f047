#ifndef SHARDLINE_COMM_TESTING_TEST_RANKS_H_
#define SHARDLINE_COMM_TESTING_TEST_RANKS_H_

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/collective/group.h"
#include "comm/collective/options.pb.h"
#include "core/testing/test_device.h"

namespace shardline {

// Options for rank 0 of a new group, with slots so small that most transfers take many turns.
ConnectionOptions TestConnectionOptions(int size, double timeout_s);

absl::StatusOr<HostChannels> ConnectOneHost(const ConnectionOptions& options, int data_ranks = 0);

struct TestJob {
  int size = 2;
  // CPUs talk through shared memory, and GPUs through NCCL, simulated or real.
  DeviceKind kind = DeviceKind::kQueuedCpu;
  double timeout_s = 60;
  bool symmetric_memory = false;
  double exit_after_s = 0;
  // What the group is told about the ranks of each host, in place of the truth.
  std::vector<std::vector<int>> hosts;
  // For simulated GPUs.
  std::function<FakeGpu::Options(int rank)> options;
  std::function<void(TestDevice&, int rank)> before_connecting;
  // As in MeshOptions. The body's `rank` counts the ranks of all parts.
  int data_ranks = 0;
};

// Runs `body` for each rank of a new group, on a thread of its own. With real GPUs each rank is a
// process instead; without one, the test is skipped.
void RunRanks(const TestJob& job, const std::function<void(Group, TestDevice&, int rank)>& body);
// The same for a test that expects the connection to fail.
void TryRanks(const TestJob& job,
              const std::function<void(absl::StatusOr<Group>, TestDevice&, int rank)>& body);

}  // namespace shardline

#endif  // SHARDLINE_COMM_TESTING_TEST_RANKS_H_
