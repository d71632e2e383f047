#include "comm/shm_board.h"

#include <linux/futex.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <climits>
#include <csignal>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/status_macros.h"

namespace shardline {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kSpinTime = std::chrono::microseconds(20);
constexpr timespec kNap = {.tv_sec = 0, .tv_nsec = 50'000'000};  // Between checks on the others.
constexpr int kPidfdOpen = 434;                                  // Newer than the sysroot.

// Text that another process may be rewriting while it is read.
template <size_t kSize>
struct Text {
  void Set(std::string_view text) { characters[text.copy(characters.data(), kSize - 1)] = 0; }
  std::string Get() const { return {characters.data(), strnlen(characters.data(), kSize)}; }

  std::array<char, kSize> characters;
};

// Counters wrap around.
bool AtLeast(const std::atomic<uint32_t>& counter, uint32_t value) {
  return static_cast<int32_t>(counter.load() - value) >= 0;
}

}  // namespace

struct ShmBoard::Header {
  struct alignas(64) Lane {
    std::atomic<uint32_t> arrivals;  // Of all ranks, at all barriers so far.
    std::atomic<uint32_t> sleepers;
  };

  std::array<Lane, kLanes> lanes;
  std::atomic<bool> failure_claimed;
  std::atomic<absl::StatusCode> failure_code;  // Set after the message.
  Text<4096> failure_message;
};

struct ShmBoard::Member {
  struct alignas(64) Lane {
    std::atomic<uint32_t> arrivals;
    std::atomic<bool> waiting;
    Text<184> label;
  };

  std::array<Lane, kLanes> lanes;
  std::atomic<pid_t> pid;
  std::atomic<bool> left;
};

int64_t ShmBoard::Bytes(int ranks) {
  return static_cast<int64_t>(sizeof(Header) + ranks * sizeof(Member));
}

ShmBoard::ShmBoard(const ShmOptions& options, Buffer memory)
    : options_(options), memory_(std::move(memory)), processes_(options.size()) {
  member(rank()).pid = getpid();
}

ShmBoard::~ShmBoard() {
  if (member(rank()).pid == getpid()) member(rank()).left = true;  // Not in a forked child.
}

ShmBoard::Header& ShmBoard::header() const { return *memory_.as<Header>(); }

ShmBoard::Member& ShmBoard::member(int rank) const {
  return reinterpret_cast<Member*>(memory_.data() + sizeof(Header))[rank];
}

absl::Status ShmBoard::Join() {
  SHARDLINE_RETURN_IF_ERROR(Barrier(0, "the start"));
  for (int peer = 0; peer < size(); ++peer) {
    processes_[peer] =
        FileDescriptor(static_cast<int>(syscall(kPidfdOpen, member(peer).pid.load(), 0)));
  }
  return absl::OkStatus();
}

absl::Status ShmBoard::Failure() const {
  const absl::StatusCode code = header().failure_code;
  if (code == absl::StatusCode::kOk) return absl::OkStatus();
  return {code, header().failure_message.Get()};
}

absl::Status ShmBoard::Fail(const absl::Status& cause) {
  if (!header().failure_claimed.exchange(true)) {
    header().failure_message.Set(cause.message());
    header().failure_code = cause.code();
  }
  absl::Status first = Failure();
  first.Update(cause);
  return first;
}

absl::Status ShmBoard::Barrier(int lane, std::string_view label) {
  SHARDLINE_RETURN_IF_ERROR(Failure());
  Header::Lane& all = header().lanes[lane];
  Member::Lane& own = member(rank()).lanes[lane];
  const uint32_t count = ++own.arrivals;
  const uint32_t complete = count * size();
  if (++all.arrivals == complete) {
    if (all.sleepers > 0) syscall(SYS_futex, &all.arrivals, FUTEX_WAKE, INT_MAX, nullptr);
    return absl::OkStatus();
  }
  for (const auto end = Clock::now() + kSpinTime; Clock::now() < end;) {
    if (AtLeast(all.arrivals, complete)) return absl::OkStatus();
  }
  own.label.Set(label);
  own.waiting = true;
  ++all.sleepers;
  const absl::Status status = Sleep(lane, count, label);
  --all.sleepers;
  own.waiting = false;
  return status;
}

absl::Status ShmBoard::Sleep(int lane, uint32_t count, std::string_view label) {
  std::atomic<uint32_t>& arrivals = header().lanes[lane].arrivals;
  const uint32_t complete = count * size();
  const auto start = Clock::now();
  while (true) {
    const uint32_t seen = arrivals;
    if (AtLeast(arrivals, complete)) return absl::OkStatus();
    syscall(SYS_futex, &arrivals, FUTEX_WAIT, seen, &kNap);
    if (AtLeast(arrivals, complete)) return absl::OkStatus();
    SHARDLINE_RETURN_IF_ERROR(Failure());

    const bool late =
        std::chrono::duration<double>(Clock::now() - start).count() >= options_.timeout_s();
    std::vector<std::string> absent;
    for (int peer = 0; peer < size(); ++peer) {
      const bool gone = HasLeft(peer);  // First: a rank may arrive and then leave.
      if (AtLeast(member(peer).lanes[lane].arrivals, count)) continue;
      if (gone) {
        return Fail(absl::UnavailableError(absl::StrCat("rank ", peer,
                                                        " exited or closed its engine while rank ",
                                                        rank(), " waited for it in ", label)));
      }
      if (late) absent.push_back(absl::StrCat("rank ", peer, " ", Activity(peer)));
    }
    if (late) {
      return Fail(absl::DeadlineExceededError(absl::StrCat("rank ", rank(), " waited ",
                                                           options_.timeout_s(), " s in ", label,
                                                           ": ", absl::StrJoin(absent, "; "))));
    }
  }
}

bool ShmBoard::HasLeft(int rank) const {
  if (member(rank).left) return true;
  if (processes_[rank]) {
    pollfd exit = {processes_[rank].get(), POLLIN, 0};
    return poll(&exit, 1, 0) > 0;
  }
  const pid_t pid = member(rank).pid;
  return pid != 0 && kill(pid, 0) != 0 && errno == ESRCH;
}

std::string ShmBoard::Activity(int rank) const {
  for (const Member::Lane& lane : member(rank).lanes) {
    if (lane.waiting) return absl::StrCat("is waiting in ", lane.label.Get());
  }
  return "did not arrive";
}

}  // namespace shardline
