#include "zero/checkpoint/mirrors.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/base/math.h"
#include "core/base/status_macros.h"

namespace shardline {

absl::StatusOr<Mirrors> Mirrors::Plan(int64_t host, int64_t bytes, int64_t room, Lockstep& ranks) {
  struct Report {
    int64_t host;
    int64_t bytes;
    int64_t room;
  };
  const Report own = {host, bytes, room};
  SHARDLINE_ASSIGN_OR_RETURN(const std::vector<Report> reports, ranks.Exchange<Report>({&own, 1}));
  Mirrors mirrors;
  std::map<int64_t, size_t> numbers;
  std::vector<std::vector<int>> hosts;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const size_t number = numbers.try_emplace(reports[rank].host, hosts.size()).first->second;
    hosts.resize(numbers.size());
    hosts[number].push_back(rank);
    mirrors.bytes_.push_back(reports[rank].bytes);
    room = std::min(room, reports[rank].room);
  }
  if (hosts.size() == 1) return mirrors;

  int64_t most_sources = 1;
  for (size_t number = 0; number < hosts.size(); ++number) {
    const std::vector<int>& members = hosts[number];
    const std::vector<int>& next = hosts[(number + 1) % hosts.size()];
    most_sources = std::max(most_sources, CeilDiv(std::ssize(members), std::ssize(next)));
    for (size_t member = 0; member < members.size(); ++member) {
      const int mirror = next[member % next.size()];
      if (members[member] == ranks.rank()) mirrors.mirror_ = mirror;
      if (mirror == ranks.rank()) mirrors.sources_.push_back(members[member]);
    }
  }
  const int64_t longest = std::min(room / (1 + most_sources), std::ranges::max(mirrors.bytes_));
  mirrors.window_bytes_ = std::max<int64_t>(longest / kPageBytes, 1) * kPageBytes;
  return mirrors;
}

// A rank that has failed goes on with the exchanges, so that the channel stays usable.
absl::Status Mirrors::Copy(Window window, Move move, Lockstep& ranks) const {
  if (mirror_ == kNone) return absl::OkStatus();
  absl::Status status;
  const int64_t longest = std::ranges::max(bytes_);
  for (int64_t offset = 0; offset < longest; offset += window_bytes_) {
    const auto window_of = [&](int of) {
      const int64_t bytes = std::min(window_bytes_, bytes_[of] - offset);
      return bytes > 0 ? window(of, offset, bytes) : Buffer();
    };
    const auto move_if_any = [&](int of) {
      const Buffer memory = window_of(of);
      if (status.ok() && memory.size() > 0) status = move(of, offset, memory);
    };
    const auto piece_of = [&](int of) {
      const Buffer memory = window_of(of);
      return Piece(memory.data(), memory.size());
    };
    std::vector<Piece> sends(ranks.size());
    std::vector<Piece> receives(ranks.size());
    move_if_any(ranks.rank());
    sends[mirror_] = piece_of(ranks.rank());
    for (const int source : sources_) receives[source] = piece_of(source);
    SHARDLINE_RETURN_IF_ERROR(ranks.AllToAll(std::move(sends), std::move(receives)));
    for (const int source : sources_) move_if_any(source);
  }
  return ranks.Agree(status);
}

}  // namespace shardline
