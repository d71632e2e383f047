#include "comm/start/rendezvous.h"

#include <array>
#include <map>
#include <random>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "comm/health/failure.h"
#include "comm/hosts/message_network.h"
#include "core/base/poll.h"
#include "core/base/status_macros.h"

// 1. Each rank sends rank 0 a request: a random name, the job's size and its host id.
// 2. Rank 0 answers under that name, so that no rank takes an answer that an earlier job has left.
//    The answer's first line has the group's name and a short host id for each rank. The rest is
//    the serialized status, which is empty unless the rendezvous has failed.

namespace shardline {
namespace {

constexpr const char* kRequests = "hello";

absl::Status JoinTimeout(const std::vector<int>& ranks, double timeout_s) {
  Failure failure = MakeFailure(Failure::JOIN_TIMEOUT, ranks);
  failure.set_timeout_s(timeout_s);
  failure.set_error("All ranks need the same store, and a job name that is new there");
  return ToStatus(failure);
}

absl::StatusOr<HostMap> AnswerRequests(const ConnectionOptions& options,
                                       MessageTransport& transport, const std::string& host_id) {
  std::vector<int> missing;
  for (int rank = 1; rank < options.size(); ++rank) missing.push_back(rank);
  std::map<int, std::string> names;
  std::vector<std::string> host_ids(options.size(), host_id);
  absl::Status status;
  const auto arrived = [&](int rank) {
    const absl::StatusOr<std::optional<std::string>> next = transport.Receive(rank, kRequests);
    status.Update(next.status());
    const std::optional<std::string> text = next.value_or(std::nullopt);
    if (!text.has_value()) return false;
    const std::array<std::string, 3> parts = absl::StrSplit(*text, absl::MaxSplits(' ', 2));
    names[rank] = parts[0];
    host_ids[rank] = parts[2];
    if (parts[1] != absl::StrCat(options.size())) {
      status.Update(absl::InvalidArgumentError(absl::StrCat(
          "the job has ", options.size(), " ranks on rank 0, and ", parts[1], " on rank ", rank)));
    }
    return true;
  };
  const auto ended = [&] {
    std::erase_if(missing, arrived);
    return missing.empty() || !status.ok();
  };
  if (!Poll(ended, absl::Seconds(options.timeout_s()))) {
    status = JoinTimeout(missing, options.timeout_s());
  }
  HostMap map = MapHosts(RandomName(), host_ids, /*share_memory=*/true);
  std::string answer = map.name;
  for (int rank = 0; rank < options.size(); ++rank) {
    absl::StrAppend(&answer, " ", map.machines[rank], "|", map.hosts[rank]);
  }
  absl::StrAppend(&answer, "\n", SerializeFailure(status));
  for (const auto& [rank, name] : names) status.Update(transport.Send(rank, name, answer));
  SHARDLINE_RETURN_IF_ERROR(status);
  return map;
}

absl::StatusOr<HostMap> RequestHostMap(const ConnectionOptions& options,
                                       MessageTransport& transport, const std::string& host_id) {
  const std::string name = RandomName();
  SHARDLINE_RETURN_IF_ERROR(
      transport.Send(0, kRequests, absl::StrCat(name, " ", options.size(), " ", host_id)));
  absl::StatusOr<std::optional<std::string>> next;
  const auto ended = [&] {
    next = transport.Receive(0, name);
    return !next.ok() || next->has_value();
  };
  // A little longer than rank 0, which can tell who is missing.
  Poll(ended, absl::Seconds(options.timeout_s() + 2));
  SHARDLINE_ASSIGN_OR_RETURN(const std::optional<std::string> answer, next);
  if (!answer.has_value()) return JoinTimeout({0}, options.timeout_s());
  const std::array<std::string, 2> parts = absl::StrSplit(*answer, absl::MaxSplits('\n', 1));
  SHARDLINE_RETURN_IF_ERROR(ParseFailure(parts[1]));
  const std::vector<std::string> words = absl::StrSplit(parts[0], ' ');
  if (std::ssize(words) != options.size() + 1) {
    return absl::DataLossError("rank 0's list of the hosts is damaged");
  }
  return MapHosts(words[0], {words.begin() + 1, words.end()}, /*share_memory=*/true);
}

}  // namespace

std::string RandomName() {
  std::random_device source;
  return absl::StrFormat("%08x%08x%08x%08x", source(), source(), source(), source());
}

absl::StatusOr<Membership> Rendezvous(ConnectionOptions options,
                                      const std::shared_ptr<MessageTransport>& transport,
                                      const std::string& host_id) {
  SHARDLINE_ASSIGN_OR_RETURN(HostMap map, (options.rank() == 0 ? AnswerRequests : RequestHostMap)(
                                              options, *transport, host_id));
  options.set_name(map.SegmentName(options.rank()));
  std::vector<int> elsewhere;
  for (int rank = 0; rank < options.size(); ++rank) {
    options.add_hosts(map.hosts[rank]);
    if (map.hosts[rank] != map.hosts[options.rank()]) elsewhere.push_back(rank);
  }
  auto network = elsewhere.empty() ? nullptr : MakeMessageNetwork(transport, map.name, elsewhere);
  SHARDLINE_ASSIGN_OR_RETURN(auto connection, Connection::Create(options, std::move(network)));
  return Membership{std::move(connection), std::move(map)};
}

}  // namespace shardline
