#include <algorithm>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/base/status_macros.h"
#include "sdk/engine_parts.h"
#include "sdk/io_options.h"
#include "zero/checkpoint/checkpoint_format.h"
#include "zero/checkpoint/checkpoint_summary.h"
#include "zero/restoring.h"
#include "zero/save_job.h"

namespace shardline::sdk {
namespace {

absl::StatusOr<RestoreRequest> Match(CheckpointReader& reader, const EngineOptions& options,
                                     Counters& counters) {
  const auto refuse = [&](const auto&... why) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", reader.path(), "' is of another model: ", why...));
  };
  SHARDLINE_ASSIGN_OR_RETURN(CheckpointSummary summary, Summarize(reader));
  counters = {summary.counts["global_steps"], summary.counts["skipped_steps"]};
  RestoreRequest request;
  std::set<const Manifest::Array*> used;
  for (const Parameter& parameter : options.parameters) {
    const auto tie = summary.ties.find(parameter.name);
    const std::string& name = tie == summary.ties.end() ? parameter.name : tie->second;
    const Manifest::Array* array = reader.array(absl::StrCat(kWeightPrefix, name));
    if (array == nullptr || !std::ranges::equal(array->shape(), parameter.shape)) {
      return refuse("it has no '", name, "' of the shape [", absl::StrJoin(parameter.shape, ", "),
                    "]");
    }
    used.insert(array);
    request.params.push_back(
        {static_cast<ParamId>(request.params.size()), name, parameter.trainable});
  }
  for (const Manifest::Array& array : reader.manifest().arrays()) {
    const bool is_weight = array.key().starts_with(kWeightPrefix) && FindDType(array.dtype());
    if (is_weight && !used.contains(&array)) return refuse("it also has '", array.key(), "'");
  }
  return request;
}

// The caller takes NotFound to mean that it may start afresh.
absl::Status MissingIsDamage(const absl::Status& status) {
  return absl::IsNotFound(status) ? absl::DataLossError(status.message()) : status;
}

}  // namespace

absl::Status SaveEngine(shardline::Engine& engine, const EngineOptions& options, Counters counters,
                        const std::string& directory, const std::string& tag) {
  SaveRequest request = {
      .target = {directory, tag.empty() ? absl::StrCat("global_step", counters.steps) : tag},
      .storage = {In(options.io)}};
  for (const ParamId id : engine.layout().ids()) {
    const Parameter& parameter = options.parameters[static_cast<size_t>(id)];
    request.params.push_back({id, parameter.name, parameter.shape});
  }
  if (engine.layout().rank() == 0) {
    const auto text = std::make_shared<std::string>(EncodeCounts({
        {"world_size", engine.layout().world_size()},
        {"stage", options.stage},
        {"global_steps", counters.steps},
        {"global_samples", 0},
        {"skipped_steps", counters.skipped},
    }));
    const int64_t bytes = std::ssize(*text);
    request.attachments.push_back(
        {std::string(kCommonKey), "U8", {bytes}, {text->data(), bytes, text}});
  }
  return engine.checkpoints().Save(std::move(request)).status();
}

absl::StatusOr<Counters> LoadEngine(shardline::Engine& engine, const EngineOptions& options,
                                    const std::string& directory, const std::string& tag) {
  const auto reader = engine.checkpoints().Find({directory, tag}, {In(options.io)});
  SHARDLINE_RETURN_IF_ERROR(MissingIsDamage(reader.status()));
  if (*reader == nullptr) {
    return absl::NotFoundError(absl::StrCat("'", directory, "' has no ",
                                            tag.empty() ? "file 'latest'" : "tag '" + tag + "'"));
  }
  Counters counters;
  const absl::StatusOr<RestoreRequest> request = Match(**reader, options, counters);
  SHARDLINE_RETURN_IF_ERROR(
      MissingIsDamage(engine.group().Agree(request.status(), "the check of a model")));
  SHARDLINE_RETURN_IF_ERROR(MissingIsDamage(engine.checkpoints().Restore(**reader, *request)));
  return counters;
}

}  // namespace shardline::sdk
