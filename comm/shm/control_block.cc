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
#include <set>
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
    const absl::Status traced = has_subgroups_ && !cause.ok() ? TraceBack(cause) : cause;
    header().failure_bytes = SerializeFailure(traced, room.size()).copy(room.data(), room.size());
  }
  // Another member may still be writing its report, and may die before it has.
  Poll([&] { return header().failure_bytes != 0; }, kReportTime);
  absl::Status first = status();
  first.Update(cause);
  return first;
}

absl::Status ControlBlock::TraceBack(const absl::Status& cause) const {
  Failure failure = FailureOf(cause);
  const bool is_exit = failure.kind() == Failure::EXIT;
  if (!is_exit && failure.kind() != Failure::TIMEOUT &&
      failure.kind() != Failure::MESSAGE_TIMEOUT) {
    return cause;
  }
  std::vector<RankState> suspects;
  std::set<int> cleared;
  for (const int rank : topology_.members()) {
    const int index = topology_.member_of(rank);
    const bool is_stalled =
        rank != topology_.rank() && !IsGone(index) && !journal_.IsWaiting(index);
    if (is_exit ? HasDied(index) : is_stalled) {
      suspects.push_back(StateOfRank(rank));
    } else {
      cleared.insert(job_rank(rank));
    }
  }
  std::vector<RankState> named;
  std::ranges::copy_if(failure.ranks(), std::back_inserter(named),
                       [&](const RankState& state) { return !cleared.contains(state.rank()); });
  if (named.empty() || (is_exit && !suspects.empty())) named = std::move(suspects);
  if (named.empty()) return cause;
  failure.mutable_ranks()->Assign(named.begin(), named.end());
  return ToStatus(failure);
}

RankState ControlBlock::StateOfRank(int rank) const {
  RankState state;
  if (topology_.host_of(rank) == topology_.host()) {
    state = journal_.Activity(topology_.member_of(rank));
  }
  state.set_rank(job_rank(rank));
  return state;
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
  for (const int rank : ranks) *failure.add_ranks() = StateOfRank(rank);
  *failure.mutable_waiter() = StateOf(topology_.job_rank(topology_.rank()), wait.what);
  failure.set_timeout_s(wait.timeout_s);
  return failure;
}

}  // namespace shardline
