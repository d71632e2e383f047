#include "zero/checkpoint/checkpoint_summary.h"

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"
#include "nlohmann/json.hpp"
#include "zero/checkpoint/checkpoint_format.h"

namespace shardline {

absl::StatusOr<CheckpointSummary> Summarize(CheckpointReader& reader) {
  CheckpointSummary summary;
  const Manifest::Array* array = reader.array(kCommonKey);
  if (array == nullptr) return summary;
  const int64_t elements = ElementsOf(*array);
  SHARDLINE_RETURN_IF_ERROR(reader.OpenFilesOf(*array, {}, 0, elements));  // They do have so many.
  std::string text(elements * ItemBytes(*array), '\0');
  SHARDLINE_RETURN_IF_ERROR(reader.Read(*array, {}, 0, text));
  const auto document = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!document.is_object()) {
    return absl::DataLossError(
        absl::StrCat("'", reader.path(), "' is damaged: '", kCommonKey, "' is no JSON object"));
  }
  for (const auto& [name, value] : document.items()) {
    if (value.is_number_integer()) summary.counts[name] = value.get<int64_t>();
    if (name != "ties" || !value.is_object()) continue;
    for (const auto& [further, stored] : value.items()) {
      if (stored.is_string()) summary.ties[further] = stored.get<std::string>();
    }
  }
  return summary;
}

std::string EncodeCounts(const std::map<std::string, int64_t>& counts) {
  return nlohmann::json(counts).dump();
}

}  // namespace shardline
