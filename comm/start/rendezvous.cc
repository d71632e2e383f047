#include "comm/start/rendezvous.h"

#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>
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

// 1. Each rank sends rank 0 a random name, the job's size and its place.
// 2. Rank 0 answers under that name, so that no rank takes an answer that an earlier job has left.
//    The answer is the group's secret and each rank's host, or an error after a "!".

namespace shardline {
namespace {

constexpr const char* kGreetings = "hello";

absl::Status Late(const std::string& ranks, double timeout_s) {
  return absl::DeadlineExceededError(
      absl::StrCat("rank ", ranks, " did not join within ", timeout_s,
                   " s. All ranks need the same store, and a job name that is new there"));
}

absl::StatusOr<std::string> Welcome(const ConnectionOptions& options, MessageTransport& transport,
                                    const std::string& place) {
  std::set<int> missing;
  for (int rank = 1; rank < options.size(); ++rank) missing.insert(rank);
  std::map<int, std::string> names;
  std::map<std::string, int> numbers = {{place, 0}};
  std::vector<int> hosts(options.size());
  absl::Status status;
  const auto arrived = [&](int rank) {
    const absl::StatusOr<std::optional<std::string>> next = transport.Receive(rank, kGreetings);
    status.Update(next.status());
    const std::optional<std::string> text = next.value_or(std::nullopt);
    if (!text.has_value()) return false;
    const std::array<std::string, 3> parts = absl::StrSplit(*text, absl::MaxSplits(' ', 2));
    names[rank] = parts[0];
    hosts[rank] = numbers.try_emplace(parts[2], rank).first->second;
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
  std::string answer = status.ok() ? absl::StrCat(RandomName(), " ", absl::StrJoin(hosts, " "))
                                   : absl::StrCat("!", status.message());
  for (const auto& [rank, name] : names) status.Update(transport.Send(rank, name, answer));
  SHARDLINE_RETURN_IF_ERROR(status);
  return answer;
}

absl::StatusOr<std::string> Greet(const ConnectionOptions& options, MessageTransport& transport,
                                  const std::string& place) {
  const std::string name = RandomName();
  SHARDLINE_RETURN_IF_ERROR(
      transport.Send(0, kGreetings, absl::StrCat(name, " ", options.size(), " ", place)));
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

std::string OwnHostId() {
  std::array<char, 256> host = {};
  gethostname(host.data(), host.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::string place = absl::StrCat(host.data(), " ", boot, " ", geteuid());
  for (const char* space : {"/proc/self/ns/net", "/proc/self/ns/pid"}) {
    std::error_code unknown;
    absl::StrAppend(&place, " ", std::filesystem::read_symlink(space, unknown).string());
  }
  return place;
}

absl::StatusOr<std::shared_ptr<Connection>> Rendezvous(
    ConnectionOptions options, const std::shared_ptr<MessageTransport>& transport,
    const std::string& place) {
  SHARDLINE_ASSIGN_OR_RETURN(const std::string answer,
                             (options.rank() == 0 ? Welcome : Greet)(options, *transport, place));
  const std::vector<std::string> words = absl::StrSplit(answer, ' ');
  for (size_t i = 1; i < words.size(); ++i) {
    if (int host = 0; absl::SimpleAtoi(words[i], &host)) options.add_hosts(host);
  }
  if (options.hosts_size() != options.size()) {
    return absl::DataLossError("rank 0's list of the hosts is damaged");
  }
  const int own = options.hosts(options.rank());
  std::vector<int> elsewhere;
  for (int rank = 0; rank < options.size(); ++rank) {
    if (options.hosts(rank) != own) elsewhere.push_back(rank);
  }
  options.set_name(absl::StrCat(words[0], "-", own));
  return Connection::Create(
      options, elsewhere.empty() ? nullptr : MakeMessageNetwork(transport, words[0], elsewhere));
}

}  // namespace shardline
