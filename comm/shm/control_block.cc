#include "comm/shm/control_block.h"

#include <poll.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <utility>

#include "comm/health/deadline.h"
#include "comm/shm/shm_counter.h"
#include "core/base/poll.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

// About what it costs to fall asleep and be woken.
constexpr auto kSpinTime = std::chrono::microseconds(50);
constexpr absl::Duration kReportTime = absl::Seconds(1);
constexpr int kPidfdOpen = 434;  // Newer than the sysroot.

}  // namespace

struct ControlBlock::Header {
  std::array<ShmCounter, kLanes> arrivals;  // Of all members, at all barriers so far.
  std::atomic<bool> failure_claimed;
  std::atomic<size_t> failure_bytes;
  std::array<char, 1 << 20> failure;  // Its pages are taken only when they are written.
};

struct ControlBlock::Member {
  std::array<ShmCounter, kLanes> arrivals;
  std::atomic<pid_t> pid;
  std::atomic<bool> left;
  cpu_set_t processors;
};

int64_t ControlBlock::Bytes(int members) {
  return static_cast<int64_t>(sizeof(Header) + members * sizeof(Member));
}

ControlBlock::ControlBlock(const Topology& topology, Journal& journal, Buffer memory)
    : topology_(topology),
      journal_(journal),
      memory_(std::move(memory)),
      processes_(topology.members().size()) {
  Member& own = member(topology_.member());
  if (sched_getaffinity(0, sizeof(own.processors), &own.processors) != 0) {
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) CPU_SET(cpu, &own.processors);  // There are more.
  }
  own.pid = getpid();
}

ControlBlock::~ControlBlock() { Leave(); }

void ControlBlock::Leave() {
  Member& own = member(topology_.member());
  if (own.pid == getpid()) own.left = true;  // Not in a forked child.
}

ControlBlock::Header& ControlBlock::header() const { return *memory_.as<Header>(); }

ControlBlock::Member& ControlBlock::member(int index) const {
  return reinterpret_cast<Member*>(memory_.data() + sizeof(Header))[index];
}

absl::Status ControlBlock::Join(double timeout_s) {
  SHARDLINE_RETURN_IF_ERROR(Barrier({kSideLane, "the start", timeout_s}));
  cpu_set_t all = {};  // A launcher may have bound each member to its own.
  for (int peer = 0; peer < size(); ++peer) {
    processes_[peer] =
        FileDescriptor(static_cast<int>(syscall(kPidfdOpen, member(peer).pid.load(), 0)));
    CPU_OR(&all, &all, &member(peer).processors);
  }
  if (CPU_COUNT(&all) >= size()) spin_time_ = kSpinTime;
  return absl::OkStatus();
}

absl::Status ControlBlock::status() const {
  const size_t bytes = header().failure_bytes;
  return bytes == 0 ? absl::OkStatus() : ParseFailure({header().failure.data(), bytes});
}

absl::Status ControlBlock::Fail(const absl::Status& cause) {
  if (!header().failure_claimed.exchange(true)) {
    auto& room = header().failure;
    header().failure_bytes = SerializeFailure(cause, room.size()).copy(room.data(), room.size());
  }
  // Another member may still be writing its report, and may die before it has.
  Poll([&] { return header().failure_bytes != 0; }, kReportTime);
  absl::Status first = status();
  first.Update(cause);
  return first;
}

absl::Status ControlBlock::Barrier(const Wait& wait) {
  SHARDLINE_RETURN_IF_ERROR(status());
  ShmCounter& all = header().arrivals[wait.lane];
  ShmCounter& own = member(topology_.member()).arrivals[wait.lane];
  const uint32_t count = own.value() + 1;
  const uint32_t complete = count * size();
  const bool last = all.Add(1) == complete;
  own.Add(1);  // Second, so that a member that is stopped in between counts as absent.
  if (last) {
    all.Wake();
    return absl::OkStatus();
  }
  if (all.Spin(complete, spin_time_)) return absl::OkStatus();
  for (Deadline deadline(journal_, wait.timeout_s); !all.Nap(complete);) {
    const bool late = deadline.HasPassed();
    absl::Status failure = status();
    if (failure.ok()) failure = Inspect(wait, count, late);
    // A member may have arrived and left meanwhile.
    if (!failure.ok() && !all.Reached(complete)) return Fail(failure);
  }
  return absl::OkStatus();
}

absl::Status ControlBlock::Inspect(const Wait& wait, uint32_t count, bool late) const {
  std::vector<int> gone;
  std::vector<int> absent;
  for (int peer = 0; peer < size(); ++peer) {
    const int rank = topology_.members()[peer];
    if (IsGone(peer)) {
      gone.push_back(rank);
    } else if (!member(peer).arrivals[wait.lane].Reached(count)) {
      absent.push_back(rank);
    }
  }
  if (!gone.empty() && (!wait.for_all || absent.empty())) {
    return ToStatus(FailureOfWait(Failure::EXIT, wait, gone));
  }
  if (!late) return absl::OkStatus();
  Failure timeout = FailureOfWait(Failure::TIMEOUT, wait, absent);
  for (const int rank : gone) timeout.add_exited(topology_.job_rank(rank));
  return ToStatus(timeout);
}

bool ControlBlock::IsGone(int index) const {
  if (member(index).left) return true;
  if (processes_[index]) {
    pollfd exit = {processes_[index].get(), POLLIN, 0};
    return poll(&exit, 1, 0) > 0;
  }
  const pid_t pid = member(index).pid;
  return pid != 0 && kill(pid, 0) != 0 && errno == ESRCH;
}

bool ControlBlock::HasDied(int index) const { return IsGone(index) && !member(index).left; }

Failure ControlBlock::FailureOfWait(Failure::Kind kind, const Wait& wait,
                                    std::span<const int> ranks) const {
  Failure failure = MakeFailure(kind);
  for (const int rank : ranks) {
    RankState& state = *failure.add_ranks();
    if (topology_.host_of(rank) == topology_.host()) {
      state = journal_.Activity(topology_.member_of(rank));
    }
    state.set_rank(topology_.job_rank(rank));
  }
  *failure.mutable_waiter() = StateOf(topology_.job_rank(topology_.rank()), wait.what);
  failure.set_timeout_s(wait.timeout_s);
  return failure;
}

}  // namespace shardline
