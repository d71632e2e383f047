#ifndef SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_SUMMARY_H_
#define SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_SUMMARY_H_

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "zero/checkpoint/checkpoint_reader.h"

namespace shardline {

constexpr std::string_view kCommonKey = "state/common";

// What a program without Python needs of the document under kCommonKey.
struct CheckpointSummary {
  // Its fields that are integers.
  std::map<std::string, int64_t> counts;
  // From each further name of a weight to the stored one.
  std::map<std::string, std::string> ties;
};

// Empty if the checkpoint has no such document.
absl::StatusOr<CheckpointSummary> Summarize(CheckpointReader& reader);

// A document of only these fields.
std::string EncodeCounts(const std::map<std::string, int64_t>& counts);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_SUMMARY_H_
