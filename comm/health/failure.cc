#include "comm/health/failure.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "comm/health/fixed_text.h"

namespace shardline {
namespace {

using RankStates = google::protobuf::RepeatedPtrField<RankState>;

constexpr std::string_view kFailurePayload = "type.googleapis.com/shardline.Failure";
// More than a Failure::ERROR needs besides its text.
constexpr size_t kErrorOverheadBytes = 16;

std::string NamesOf(const RankStates& states) {
  std::vector<int> ranks;
  for (const RankState& state : states) ranks.push_back(state.rank());
  return NameRanks(ranks);
}

// A row for each set of ranks that do the same.
std::string TableOfCalls(const RankStates& states) {
  using Row = std::pair<std::string, std::vector<int>>;
  std::vector<Row> rows;
  for (const RankState& state : states) {
    const std::string call =
        absl::StrCat(state.operation(), state.location().empty() ? "" : ", at ", state.location());
    auto row = std::ranges::find(rows, call, &Row::first);
    if (row == rows.end()) row = rows.insert(row, {call, {}});
    row->second.push_back(state.rank());
  }
  std::string table = ":";
  for (const auto& [call, ranks] : rows)
    absl::StrAppend(&table, "\n  ", NameRanks(ranks), ": ", call);
  return table;
}

// One phrase for all ranks of which nothing is known, and one for each of the others.
std::vector<std::string> DescribeAbsences(const RankStates& states) {
  std::vector<std::string> phrases;
  std::vector<int> unknown;
  for (const RankState& state : states) {
    std::vector<std::string> facts;
    if (!state.location().empty()) facts.push_back("at " + state.location());
    if (!state.operation().empty()) facts.push_back("in " + state.operation());
    if (facts.empty()) {
      unknown.push_back(state.rank());
      continue;
    }
    phrases.push_back(absl::StrCat("rank ", state.rank(), " did not arrive: it ",
                                   state.last_seen() ? "was last seen " : "is ",
                                   absl::StrJoin(facts, ", and ")));
  }
  if (!unknown.empty()) phrases.insert(phrases.begin(), NameRanks(unknown) + " did not arrive");
  return phrases;
}

std::string DescribeTimeout(const Failure& failure) {
  const std::string wait =
      absl::StrCat("rank ", failure.waiter().rank(), " waited ", failure.timeout_s(), " s in ",
                   failure.waiter().operation());
  if (!failure.waiting().empty()) {
    return absl::StrCat(wait, ", and all ranks are waiting", TableOfCalls(failure.waiting()));
  }
  std::vector<std::string> findings = DescribeAbsences(failure.ranks());
  if (failure.kind() == Failure::DEVICE_TIMEOUT) {
    findings.emplace_back("every rank has launched it, so a GPU or a link has stalled");
  } else if (failure.kind() == Failure::MESSAGE_TIMEOUT && findings.empty()) {
    findings.emplace_back("no rank sent it");
  }
  if (!failure.exited().empty()) {
    findings.push_back(NameRanks(failure.exited()) + " exited or closed its connection");
  }
  if (!failure.unheard().empty()) {
    findings.push_back("nothing came from " + NameRanks(failure.unheard()));
  }
  return absl::StrCat(wait, findings.empty() ? "" : ": ", absl::StrJoin(findings, "; "));
}

std::string DescribeCause(const Failure& failure) {
  constexpr std::string_view kDifferent = "the ranks called different operations";
  const RankStates& ranks = failure.ranks();
  const RankState& waiter = failure.waiter();
  switch (failure.kind()) {
    case Failure::EXIT:
      return NamesOf(ranks) + " exited or closed its connection" +
             (waiter.operation().empty()
                  ? ""
                  : absl::StrCat(" while rank ", waiter.rank(), " waited in ", waiter.operation()));
    case Failure::TIMEOUT:
    case Failure::MESSAGE_TIMEOUT:
    case Failure::DEVICE_TIMEOUT:
      return DescribeTimeout(failure);
    case Failure::JOIN_TIMEOUT:
      return absl::StrCat(NamesOf(ranks),
                          waiter.operation().empty() ? " did not join" : " did not reach ",
                          waiter.operation(), " within ", failure.timeout_s(), " s",
                          failure.error().empty() ? "" : ". ", failure.error());
    case Failure::MISMATCH:
      return absl::StrCat(
          kDifferent,
          failure.call_number() == 0 ? "" : absl::StrCat(", as their call ", failure.call_number()),
          TableOfCalls(ranks));
    case Failure::DEADLOCK:
      return absl::StrCat(kDifferent, ", and each waits for the others", TableOfCalls(ranks));
    case Failure::INTERRUPT:
      return NamesOf(ranks) + " was interrupted";
    default:
      return failure.error() + absl::StrJoin(ranks, "; ", [](std::string* out, const RankState& s) {
               absl::StrAppend(out, "on rank ", s.rank(), ": ", s.error());
             });
  }
}

absl::StatusCode CodeOf(const Failure& failure) {
  switch (failure.kind()) {
    case Failure::EXIT:
      return absl::StatusCode::kUnavailable;
    case Failure::TIMEOUT:
    case Failure::MESSAGE_TIMEOUT:
    case Failure::DEVICE_TIMEOUT:
    case Failure::JOIN_TIMEOUT:
      return absl::StatusCode::kDeadlineExceeded;
    case Failure::INTERRUPT:
      return absl::StatusCode::kCancelled;
    default:
      return failure.code() == 0 ? absl::StatusCode::kAborted
                                 : static_cast<absl::StatusCode>(failure.code());
  }
}

}  // namespace

std::string NameRanks(std::span<const int> ranks) { return "rank " + absl::StrJoin(ranks, ", "); }

std::string Describe(const Failure& failure) {
  std::string text = DescribeCause(failure);
  if (const RankState& user = failure.needed_by(); !user.operation().empty()) {
    absl::StrAppend(&text, "; rank ", user.rank(), " needs it for ", user.operation());
  }
  if (failure.store_lost()) {
    text +=
        ". The job's store does not answer either, so rank 0, which hosts it unless a launcher "
        "does, has exited or stalled";
  }
  return text;
}

absl::Status ToStatus(const Failure& failure) {
  absl::Status status(CodeOf(failure), Describe(failure));
  // A plain error needs no payload, and so is equal on the rank that had it and on those it told.
  if (const std::string bytes = failure.SerializeAsString();
      bytes != FailureOf(status).SerializeAsString()) {
    status.SetPayload(kFailurePayload, absl::Cord(bytes));
  }
  return status;
}

Failure FailureOf(const absl::Status& error) {
  Failure failure;
  const std::optional<absl::Cord> payload = error.GetPayload(kFailurePayload);
  if (!payload.has_value() || !failure.ParseFromString(std::string(*payload))) {
    failure.set_error(error.message());
  }
  failure.set_code(error.raw_code());
  return failure;
}

std::string SerializeFailure(const absl::Status& status, size_t limit) {
  if (status.ok()) return "";
  std::string bytes = FailureOf(status).SerializeAsString();
  if (bytes.size() <= limit) return bytes;
  return SerializeFailure({status.code(), CutToFit(status.message(), limit - kErrorOverheadBytes)});
}

absl::Status ParseFailure(std::string_view bytes) {
  if (bytes.empty()) return absl::OkStatus();
  Failure failure;
  return failure.ParseFromString(bytes)
             ? ToStatus(failure)
             : absl::DataLossError("another rank has failed, and its report is damaged");
}

RankState StateOf(int rank, std::string_view operation) {
  RankState state;
  state.set_rank(rank);
  state.set_operation(operation);
  return state;
}

Failure MakeFailure(Failure::Kind kind, std::span<const int> ranks) {
  Failure failure;
  failure.set_kind(kind);
  for (const int rank : ranks) failure.add_ranks()->set_rank(rank);
  return failure;
}

absl::Status OnRank(int rank, const absl::Status& error) {
  Failure failure = MakeFailure(Failure::ERROR, rank);
  failure.set_code(error.raw_code());
  failure.mutable_ranks(0)->set_error(error.message());
  return ToStatus(failure);
}

}  // namespace shardline
