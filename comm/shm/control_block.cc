#include "comm/shm/control_block.h"

#include <poll.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <iterator>
#include <utility>

#include "core/base/poll.h"

namespace shardline {
namespace {

// About what it costs to fall asleep and be woken.
constexpr auto kSpinTime = std::chrono::microseconds(50);
constexpr absl::Duration kReportTime = absl::Seconds(1);
constexpr int kPidfdOpen = 434;  // Newer than the sysroot.

}  // namespace

struct ControlBlock::Header {
  std::atomic<bool> failure_claimed;
  std::atomic<size_t> failure_bytes;
  std::array<char, 1 << 20> failure;  // Its pages are taken only when they are written.
};

struct ControlBlock::Member {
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

void ControlBlock::WatchMembers() {
  cpu_set_t all = {};  // A launcher may have bound each member to its own.
  for (int peer = 0; peer < size(); ++peer) {
    processes_[peer] =
        FileDescriptor(static_cast<int>(syscall(kPidfdOpen, member(peer).pid.load(), 0)));
    CPU_OR(&all, &all, &member(peer).processors);
  }
  if (CPU_COUNT(&all) >= size()) spin_time_ = kSpinTime;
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

absl::Status ControlBlock::ExitOf(std::vector<int> gone, const Wait& wait) const {
  std::vector<int> dead;
  std::ranges::copy_if(topology_.members(), std::back_inserter(dead),
                       [&](int rank) { return HasDied(topology_.member_of(rank)); });
  if (has_subgroups_ && !dead.empty()) gone = std::move(dead);
  return ToStatus(FailureOfWait(Failure::EXIT, wait, gone));
}

absl::Status ControlBlock::TimeoutOf(std::vector<int> absent, std::span<const int> gone,
                                     const Wait& wait) const {
  const auto is_stalled = [&](int rank) {
    return !RankIsGone(rank) && !journal_.IsWaiting(topology_.member_of(rank));
  };
  if (has_subgroups_) {
    std::vector<int> stalled;
    std::ranges::copy_if(absent, std::back_inserter(stalled), is_stalled);
    if (stalled.empty()) {
      std::ranges::copy_if(topology_.members(), std::back_inserter(stalled), is_stalled);
    }
    if (!stalled.empty()) absent = std::move(stalled);
  }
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
