#include "comm/start/rendezvous.h"

#include <array>
#include <map>
#include <random>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "comm/hosts/message_network.h"
#include "core/base/poll.h"
#include "core/base/status_macros.h"

// 1. Each rank sends rank 0 a random name, the job's size and its host id.
// 2. Rank 0 answers under that name, so that no rank takes an answer that an earlier job has left.
//    The answer is the host map, or an error after a "!".

namespace shardline {
namespace {

constexpr const char* kGreetings = "hello";

std::string FormatHostMap(const HostMap& map) {
  return absl::StrCat(map.name, " ", absl::StrJoin(map.hosts, " "), " ",
                      absl::StrJoin(map.machines, " "));
}

absl::StatusOr<HostMap> ParseHostMap(const std::string& text, int size) {
  const std::vector<std::string> words = absl::StrSplit(text, ' ');
  HostMap map = {.name = words[0]};
  for (int i = 1; i < std::ssize(words); ++i) {
    if (int rank = 0; absl::SimpleAtoi(words[i], &rank)) {
      (i <= size ? map.hosts : map.machines).push_back(rank);
    }
  }
  if (std::ssize(map.hosts) == size && std::ssize(map.machines) == size) return map;
  return absl::DataLossError("rank 0's list of the hosts is damaged");
}

absl::Status Late(const std::string& ranks, double timeout_s) {
  return absl::DeadlineExceededError(
      absl::StrCat("rank ", ranks, " did not join within ", timeout_s,
                   " s. All ranks need the same store, and a job name that is new there"));
}

absl::StatusOr<std::string> Welcome(const ConnectionOptions& options, MessageTransport& transport,
                                    const std::string& host_id) {
  std::set<int> missing;
  for (int rank = 1; rank < options.size(); ++rank) missing.insert(rank);
  std::map<int, std::string> names;
  std::vector<std::string> host_ids(options.size(), host_id);
  absl::Status status;
  const auto arrived = [&](int rank) {
    const absl::StatusOr<std::optional<std::string>> next = transport.Receive(rank, kGreetings);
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
    status = Late(absl::StrJoin(missing, ", "), options.timeout_s());
  }
  std::string answer = status.ok()
                           ? FormatHostMap(MapHosts(RandomName(), host_ids, /*share_memory=*/true))
                           : absl::StrCat("!", status.message());
  for (const auto& [rank, name] : names) status.Update(transport.Send(rank, name, answer));
  SHARDLINE_RETURN_IF_ERROR(status);
  return answer;
}

absl::StatusOr<std::string> Greet(const ConnectionOptions& options, MessageTransport& transport,
                                  const std::string& host_id) {
  const std::string name = RandomName();
  SHARDLINE_RETURN_IF_ERROR(
      transport.Send(0, kGreetings, absl::StrCat(name, " ", options.size(), " ", host_id)));
  absl::StatusOr<std::optional<std::string>> next;
  const auto ended = [&] {
    next = transport.Receive(0, name);
    return !next.ok() || next->has_value();
  };
  // A little longer than rank 0, which can tell who is missing.
  Poll(ended, absl::Seconds(options.timeout_s() + 2));
  SHARDLINE_ASSIGN_OR_RETURN(const std::optional<std::string> answer, next);
  if (!answer.has_value()) return Late("0", options.timeout_s());
  if (answer->starts_with('!')) return absl::UnavailableError(answer->substr(1));
  return *answer;
}

}  // namespace

std::string RandomName() {
  std::random_device source;
  return absl::StrFormat("%08x%08x%08x%08x", source(), source(), source(), source());
}

absl::StatusOr<Membership> Rendezvous(ConnectionOptions options,
                                      const std::shared_ptr<MessageTransport>& transport,
                                      const std::string& host_id) {
  SHARDLINE_ASSIGN_OR_RETURN(const std::string answer,
                             (options.rank() == 0 ? Welcome : Greet)(options, *transport, host_id));
  SHARDLINE_ASSIGN_OR_RETURN(HostMap map, ParseHostMap(answer, options.size()));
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
