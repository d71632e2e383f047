#ifndef SHARDLINE_COMM_HEALTH_FAILURE_H_
#define SHARDLINE_COMM_HEALTH_FAILURE_H_

#include <cstddef>
#include <limits>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "comm/health/failure.pb.h"

// A group's failure is data. Whoever notices one fills in a Failure and returns ToStatus of it, and
// whoever passes it on or refines it reads FailureOf. Only Describe makes words, and nothing reads
// them back.

namespace shardline {

// As in "rank 1, 3".
std::string NameRanks(std::span<const int> ranks);

// The message that the user gets, in C++ and in Python.
std::string Describe(const Failure& failure);

// An error with the code of the failure's kind, its description, and the failure as a payload.
absl::Status ToStatus(const Failure& failure);

// The payload of `error`, which must not be OK. An error without one is a Failure::ERROR, from
// which ToStatus restores the code and the message.
Failure FailureOf(const absl::Status& error);

// Turns a status into bytes for another process, and back. Only OK is empty. A failure that needs
// more than `limit` bytes becomes a Failure::ERROR with its code and the start of its message.
std::string SerializeFailure(const absl::Status& status,
                             size_t limit = std::numeric_limits<size_t>::max());
absl::Status ParseFailure(std::string_view bytes);

// A rank that is in `operation`, or of which nothing more is known.
RankState StateOf(int rank, std::string_view operation = {});

// A failure of which only the kind and the ranks at fault are known so far.
Failure MakeFailure(Failure::Kind kind, std::span<const int> ranks = {});
inline Failure MakeFailure(Failure::Kind kind, int rank) { return MakeFailure(kind, {&rank, 1}); }

// What to tell the other ranks of an `error` that only `rank` has seen. It keeps the code.
absl::Status OnRank(int rank, const absl::Status& error);

}  // namespace shardline

#endif  // SHARDLINE_COMM_HEALTH_FAILURE_H_
