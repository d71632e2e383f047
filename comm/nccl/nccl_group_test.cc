// What only the NCCL group does, shown on simulated GPUs.

#include "comm/nccl/nccl_group.h"

#include <sys/wait.h>

#include <csignal>
#include <cstdlib>
#include <latch>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "comm/health/failure.h"
#include "comm/testing/fake_nccl.h"
#include "comm/testing/test_ranks.h"
#include "core/base/poll.h"
#include "core/base/test_matchers.h"
#include "gtest/gtest.h"

namespace shardline {
namespace {

using Kind = Collective::Kind;
using ::testing::AllOf;

constexpr DeviceKind kSimulated = DeviceKind::kSimulated;

// Sets one of NCCL's variables to 1 for a test.
class Variable {
 public:
  // NOLINTBEGIN(concurrency-mt-unsafe): no rank runs meanwhile.
  explicit Variable(const char* name) : name_(name) { setenv(name, "1", 1); }
  ~Variable() { unsetenv(name_); }
  // NOLINTEND(concurrency-mt-unsafe)

 private:
  const char* name_;
};

void AwaitAbort(TestDevice& test) {
  EXPECT_TRUE(Poll([&] { return test.gpu().calls("ncclCommAbort") > 0; }, absl::Seconds(40)));
}

// Makes every call of NCCL that a healthy group needs.
absl::Status Exercise(absl::StatusOr<Group>& group, TestDevice& test) {
  if (!group.ok()) return group.status();
  const absl::StatusOr<Buffer> memory = group->symmetric_memory->Allocate(16, "a test");
  if (!memory.ok()) return memory.status();
  for (const Kind kind : {Kind::kBroadcast, Kind::kAllGather, Kind::kAllToAll, Kind::kReduceScatter,
                          Kind::kAllReduce}) {
    group->gather->Launch(test.compute(), {kind, "a test", memory->data(), memory->data() + 8, 4});
  }
  absl::Status status = group->control->Run({.label = "the step"});
  status.Update(test.compute().Synchronize());
  return status;
}

// The watchdog's poll can be the one that takes a call to its stream.
TEST(FakeNccl, ACallFollowsWhatItsCallerHasAwaitedWhoeverPolls) {
  const auto test = TestDevice::Simulate({});
  FakeGpu& gpu = test->gpu();
  const NcclApi nccl = FakeNcclApi();
  ncclComm_t comm = nullptr;
  const auto ready = [&] {
    ncclResult_t state = ncclInProgress;
    return nccl.ncclCommGetAsyncError(comm, &state) == ncclSuccess && state == ncclSuccess;
  };
  void* data = gpu.Allocate(4, /*pinned=*/false);
  CUstream writer = gpu.CreateStream();
  CUstream reader = gpu.CreateStream();
  EXPECT_OK(test->cuda().context()->Call("broadcast", [&](const CudaApi&) {
    ncclUniqueId id;
    ncclConfig_t config = {.blocking = 0};
    nccl.ncclGetUniqueId(&id);
    nccl.ncclCommInitRankConfig(&comm, 1, id, 0, &config);
    EXPECT_TRUE(Poll(ready, absl::Seconds(60)));
    gpu.Submit(writer, {"a write", {{data, 4, true}}, [] {}});
    gpu.Synchronize(writer);
    nccl.ncclGroupStart();
    nccl.ncclBroadcast(data, data, 1, ncclFloat32, 0, comm, reader);
    EXPECT_EQ(nccl.ncclGroupEnd(), ncclInProgress);
    std::thread([&] { EXPECT_TRUE(Poll(ready, absl::Seconds(60))); }).join();
    gpu.Synchronize(reader);
    nccl.ncclCommAbort(comm);
    return CUDA_SUCCESS;
  }));
  EXPECT_THAT(gpu.violations(), testing::IsEmpty());
  gpu.DestroyStream(writer);
  gpu.DestroyStream(reader);
  gpu.Free(data);
}

TEST(NcclGroup, EachFailedCallReachesEveryRank) {
  for (const std::string function :
       {"ncclGetUniqueId", "ncclCommInitRankConfig", "ncclCommGetAsyncError", "ncclGroupStart",
        "ncclGroupEnd", "ncclBroadcast", "ncclAllGather", "ncclAllReduce", "ncclReduceScatter",
        "ncclSend", "ncclRecv", "ncclCommWindowRegister", "nccl background"}) {
    const auto plant = [&](TestDevice& test, int rank) {
      if (rank == 0) test.gpu().FailCall(function, ncclSystemError);
    };
    TryRanks({.kind = kSimulated, .symmetric_memory = true, .before_connecting = plant},
             [&](absl::StatusOr<Group> group, TestDevice& test, int /*rank*/) {
               EXPECT_THAT(Exercise(group, test), FailsWith("on rank 0: NCCL failed in"))
                   << function;
             });
  }
}

TEST(NcclGroup, AsynchronousErrorsAndGpuFaultsEndAWait) {
  for (const bool fault : {false, true}) {
    RunRanks({2, kSimulated}, [&](Group group, TestDevice& test, int rank) {
      ASSERT_OK(group.control->Run({.label = "the start"}));
      if (rank == 0) {
        group.gather->Launch(test.compute(), {.label = "a gather"});
        EXPECT_THAT(test.compute().Synchronize(),
                    FailsWith(fault ? "on rank 1: CUDA failed" : "on rank 1: NCCL failed"));
        return;
      }
      test.gpu().FailCall(fault ? "cuEventQuery" : "nccl background", 2);
      if (fault) test.compute().Synchronize().IgnoreError();
      AwaitAbort(test);
    });
  }
}

TEST(NcclGroup, HasOneCommunicatorUnlessNcclOrdersTheLaunches) {
  RunRanks({2, kSimulated}, [](Group /*group*/, TestDevice& test, int /*rank*/) {
    EXPECT_EQ(test.gpu().calls("ncclCommInitRankConfig"), 1);
  });
}

TEST(NcclGroup, RefusesCallsThatBlock) {
  const Variable blocking("NCCL_COMM_BLOCKING");
  TryRanks({.kind = kSimulated}, [](const absl::StatusOr<Group>& group, TestDevice&, int) {
    EXPECT_THAT(group, FailsWith("NCCL_COMM_BLOCKING is 1"));
  });
}

TEST(NcclGroup, AnAbortReachesTheKernelThatHoldsUpALaunch) {
  const Variable ordered("NCCL_LAUNCH_ORDER_IMPLICIT");
  RunRanks({1, kSimulated, /*timeout_s=*/1}, [](Group group, TestDevice& test, int /*rank*/) {
    const auto side = *test.device().CreateStream();
    test.gpu().FailCall("nccl kernel", 1);
    group.reduce->Launch(*side, {.label = "a round"});
    test.gpu().FailCall("nccl launch", 1);
    group.gather->Launch(test.compute(), {.label = "a gather"});
    EXPECT_THAT(side->Synchronize(), FailsWith("waited 1 s in a round"));
    EXPECT_FALSE(test.cuda().context()->lost());
  });
}

TEST(NcclGroup, ALostRankIsNoticedWhileTheDriverDoesNotAnswer) {
  RunRanks({2, kSimulated}, [](Group group, TestDevice& test, int rank) {
    if (rank == 0) {
      test.gpu().Block("cuEventQuery");
      const int queries = test.gpu().calls("cuEventQuery");
      group.gather->Launch(test.compute(), {.label = "a gather"});
      Poll([&] { return test.gpu().calls("cuEventQuery") > queries; }, absl::Seconds(40));
    }
    EXPECT_OK(group.background->Run({.label = "the driver is stuck"}));
    if (rank == 1) return group.gather->Abort();
    AwaitAbort(test);
    test.gpu().Block("cuEventQuery", false);
    EXPECT_THAT(test.compute().Synchronize(), FailsWith("rank 1 exited"));
  });
}

// As one whose failure is being explained in Python, while another thread has Python's lock.
class StuckChannel final : public Channel {
 public:
  explicit StuckChannel(const absl::Notification& freed) : freed_(freed) {}
  int rank() const override { return 0; }
  int size() const override { return 1; }
  int job_rank(int rank) const override { return rank; }
  void Abort() override {}
  absl::Status Run(const Collective& /*collective*/) override {
    freed_.WaitForNotification();
    return absl::AbortedError("too late");
  }

 private:
  const absl::Notification& freed_;
};

TEST(NcclGroup, AbortsWhileTheHeartbeatIsStuck) {
  const auto test = TestDevice::Simulate({});
  absl::Notification freed;
  HostChannels channels = *ConnectOneHost(TestConnectionOptions(1, 60));
  channels.gather = std::make_unique<StuckChannel>(freed);
  NcclOptions options;
  options.set_timeout_s(60);
  auto group = ConnectNcclGroup(options, FakeNcclApi(), test->cuda(), std::move(channels));
  ASSERT_OK(group);
  test->gpu().FailCall("nccl kernel", 1);
  group->gather->Launch(test->compute(), {.label = "a gather"});
  group->fail(ToStatus(MakeFailure(Failure::EXIT, 7))).IgnoreError();
  AwaitAbort(*test);
  freed.Notify();
  EXPECT_THAT(test->compute().Synchronize(),
              AllOf(FailsWith("rank 7 exited"), FailsWith("needs it for a gather")));
}

TEST(NcclGroup, AbortsBothCommunicatorsAtTheDeadline) {
  const Variable ordered("NCCL_LAUNCH_ORDER_IMPLICIT");
  RunRanks({2, kSimulated, /*timeout_s=*/2}, [](Group group, TestDevice& test, int rank) {
    const auto side = *test.device().CreateStream();
    if (rank == 1) test.gpu().FailCall("nccl kernel", 1);
    group.reduce->Launch(*side, {.label = "a round"});
    group.gather->Launch(test.compute(), {.label = "a gather"});
    EXPECT_THAT(test.compute().Synchronize(), AllOf(FailsWith("waited 2 s in a round"),
                                                    FailsWith("a GPU or a link has stalled")));
    EXPECT_TRUE(test.compute().Record()->Synchronize().code() ==
                absl::StatusCode::kDeadlineExceeded);
    EXPECT_EQ(test.gpu().calls("ncclCommAbort"), 2);
    EXPECT_EQ(test.gpu().calls("cuEventDestroy"), 0);  // It could have blocked the watchdog.
  });
}

TEST(NcclGroup, AStartThatHangsHasADeadline) {
  const auto plant = [](TestDevice& test, int /*rank*/) { test.gpu().FailCall("nccl start", 1); };
  TryRanks({.kind = kSimulated, .timeout_s = 2, .before_connecting = plant},
           [](const absl::StatusOr<Group>& group, TestDevice&, int) {
             EXPECT_THAT(group, FailsWith("waited 2 s in the start of NCCL"));
           });
}

TEST(NcclGroup, ADifferentOrderAcrossChannelsIsAMismatch) {
  for (const bool against_control : {false, true}) {
    RunRanks({2, kSimulated}, [&](Group group, TestDevice& test, int rank) {
      const auto side = *test.device().CreateStream();
      if (rank == 0) group.gather->Launch(*side, {.label = "a gather"});
      if (!against_control) group.reduce->Launch(test.compute(), {.label = "a round"});
      if (!against_control && rank == 1) group.gather->Launch(*side, {.label = "a gather"});
      EXPECT_THAT(group.control->Run({.label = "the step"}),
                  AllOf(FailsWith("rank 0: a gather"),
                        FailsWith(against_control ? "rank 1: the step" : "rank 1: a round")));
    });
  }
}

TEST(NcclGroup, ARankMayLeaveAfterItsLastCollective) {
  RunRanks({2, kSimulated}, [](Group group, TestDevice& test, int rank) {
    group.gather->Launch(test.compute(), {.label = "the last"});
    EXPECT_OK(test.compute().Synchronize());
    if (rank == 0) absl::SleepFor(absl::Seconds(1.5));
    EXPECT_OK(test.compute().Synchronize());
    group = {};
    EXPECT_EQ(test.gpu().calls("ncclCommFinalize"), 1);
  });
}

TEST(NcclGroup, RefusesOldAndDifferingReleases) {
  EXPECT_THAT(FindNcclApi("libabsent.so"), FailsWith("NCCL is missing"));
  for (const int step : {0, 200}) {
    const auto options = [&](int rank) {
      return FakeGpu::Options{.nccl_version = 22605 + (1 + rank) * step};
    };
    TryRanks({.kind = kSimulated, .options = options},
             [&](const absl::StatusOr<Group>& group, TestDevice&, int) {
               EXPECT_THAT(group, FailsWith(step == 0 ? "NCCL 2.26.5, and Shardline needs 2.27.0"
                                                      : "rank 0 has 2.28.5"));
             });
  }
}

TEST(NcclGroup, SymmetricMemorySaysWhereItFallsShort) {
  struct Case {
    FakeGpu::Options options;
    std::string shortfall;
  };
  for (const Case& given : std::vector<Case>{
           {{}, ""},
           {{.maps_peers = false},
            "NCCL finds that these GPUs cannot map each other's memory; gathers use registered "
            "buffers"},
           {{.nccl_version = 22903},
            "peer-mapped buffers need NCCL 2.29.7 and this is 2.29.3; gathers use registered "
            "buffers"}}) {
    TryRanks({.kind = kSimulated,
              .symmetric_memory = true,
              .options = [&](int) { return given.options; }},
             [&](absl::StatusOr<Group> group, TestDevice& test, int /*rank*/) {
               ASSERT_OK(Exercise(group, test));
               EXPECT_EQ(group->symmetric_memory->shortfall(), given.shortfall);
               EXPECT_EQ(test.gpu().calls("ncclCommRegister"), given.shortfall.empty() ? 0 : 1);
             });
  }
}

TEST(NcclGroup, SubgroupsHaveTheirOwnRanksHostsAndMemory) {
  const TestJob job = {
      .size = 4, .kind = kSimulated, .symmetric_memory = true, .hosts = {{0, 1, 3}, {2}}};
  RunRanks(job, [](Group group, TestDevice& test, int rank) {
    const Subgroup shards = *group.split({0, 0, 1, 1}, SubgroupUse::kShards);
    const Subgroup replicas = *group.split({0, 1, 0, 1}, SubgroupUse::kReplicas);
    using Hosts = std::vector<std::vector<int>>;
    EXPECT_EQ(shards.hosts, Hosts());  // The two span different numbers of hosts.
    EXPECT_EQ(replicas.reduce->rank(), rank / 2);
    EXPECT_EQ(replicas.gather, nullptr);
    EXPECT_EQ(test.gpu().calls("ncclCommInitRankConfig"), 3);
    EXPECT_EQ(group.split({0, 0, 0, 0}, SubgroupUse::kShards)->hosts, Hosts({{0, 1, 3}, {2}}));

    const Buffer memory = *shards.symmetric_memory->Allocate(8, "a test");
    float* sums = memory.as<float>();  // The host can reach a simulated GPU's memory.
    sums[0] = sums[1] = static_cast<float>(1 << rank);
    shards.reduce->Launch(test.compute(), {Kind::kAllReduce, "shards", nullptr, &sums[0], 4});
    replicas.reduce->Launch(test.compute(), {Kind::kAllReduce, "replicas", nullptr, &sums[1], 4});
    ASSERT_OK(test.compute().Synchronize());
    EXPECT_EQ(sums[0], rank < 2 ? 3 : 12);
    EXPECT_EQ(sums[1], rank % 2 == 0 ? 5 : 10);
  });
}

TEST(NcclGroup, CommunicatorsTakeTurnsUnlessNcclOrdersTheLaunches) {
  const auto count_waits = [](int expected) {
    RunRanks({2, kSimulated}, [&](Group group, TestDevice& test, int /*rank*/) {
      const Subgroup replicas = *group.split({0, 0}, SubgroupUse::kReplicas);
      const auto side = *test.device().CreateStream();
      const int before = test.gpu().calls("cuStreamWaitEvent");
      replicas.reduce->Launch(*side, {.label = "an average"});
      group.gather->Launch(test.compute(), {.label = "a gather"});
      EXPECT_EQ(test.gpu().calls("cuStreamWaitEvent") - before, expected);
      EXPECT_OK(test.compute().Synchronize());
      EXPECT_OK(side->Synchronize());
    });
  };
  count_waits(1);
  const Variable ordered("NCCL_LAUNCH_ORDER_IMPLICIT");
  count_waits(0);
}

TEST(NcclGroup, PartsHaveTheirOwnLogsAndOneFailure) {
  RunRanks({.size = 4, .kind = kSimulated, .data_ranks = 2},
           [](Group group, TestDevice& test, int rank) {
             if (rank < 2)
               group.gather->Launch(test.compute(), {.label = "only in the first part"});
             EXPECT_OK(group.all().Run({.label = "the norm"}));
             absl::SleepFor(absl::Milliseconds(200));  // For all to have left that call.
             if (rank >= 2)
               group.gather->Launch(test.compute(), {.label = rank == 2 ? "even" : "odd"});
             const auto table = AllOf(FailsWith("rank 2: even"), FailsWith("rank 3: odd"));
             EXPECT_THAT(group.all().Run({.label = "the norm"}), table);
             EXPECT_THAT(test.compute().Synchronize(), table);
           });
}

// Rank 0 has the first deadline. It waits on the host for ranks 2 and 3, and 2's GPU waits for 3.
TEST(NcclGroup, ARankWhoseGpuWaitsIsNotBlamed) {
  std::latch done(4);
  RunRanks({.size = 4, .kind = kSimulated, .data_ranks = 2},
           [&](Group group, TestDevice& test, int rank) {
             const auto blame = FailsWith("in the norm (barrier): rank 3 did not arrive");
             if (rank < 2) {
               EXPECT_THAT(group.all().Run({.label = "the norm", .timeout_s = 3}), blame);
             }
             if (rank == 2) {
               group.gather->Launch(test.compute(), {.label = "a gather"});
               EXPECT_THAT(test.compute().Synchronize(), blame);
             }
             done.arrive_and_wait();
           });
}

// In a suite that runs first, while the process has no other thread and may fork.
TEST(NcclGroupDeathTest, RankKilledInsideACollectiveIsNamed) {
  ConnectionOptions shm = TestConnectionOptions(2, 60);
  const pid_t child = fork();
  shm.set_rank(child == 0 ? 1 : 0);
  const auto test = TestDevice::Simulate({});
  NcclOptions options;
  options.set_timeout_s(60);
  auto group = ConnectNcclGroup(options, FakeNcclApi(), test->cuda(), *ConnectOneHost(shm));
  ASSERT_OK(group);
  if (child == 0) test->gpu().FailCall("nccl kernel", 1);
  group->gather->Launch(test->compute(), {.label = "a gather"});
  EXPECT_OK(group->control->Run({.label = "the step"}));
  if (child == 0) raise(SIGKILL);
  EXPECT_THAT(test->compute().Synchronize(),
              AllOf(FailsWith("rank 1 exited"), FailsWith("rank 0 needs it for a gather")));
  waitpid(child, nullptr, 0);
}

TEST(NcclGroupDeathTest, AProcessWhoseGpuStaysStuckExits) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto wait_in_the_driver = [](Group group, TestDevice& test, int /*rank*/) {
    test.gpu().Stall(nullptr);
    group.gather->Launch(test.compute(), {.label = "a gather"});
    test.gpu().Synchronize(nullptr);
  };
  EXPECT_EXIT(RunRanks({.size = 1, .kind = kSimulated, .timeout_s = 1, .exit_after_s = 1},
                       wait_in_the_driver),
              testing::ExitedWithCode(1), "still stuck 1s after this failure.*in a gather");
}

}  // namespace
}  // namespace shardline
