#include "zero/layout/layout.h"

#include <iterator>

#include "core/base/math.h"
#include "core/kernels/jobs.h"

namespace shardline {
namespace {

DType ToDType(ParamSpec::Type type) {
  if (type == ParamSpec::BFLOAT16) return DType::kBFloat16;
  return type == ParamSpec::FLOAT16 ? DType::kFloat16 : DType::kFloat32;
}

}  // namespace

Layout::Layout(const EngineOptions& options, int rank, int world_size)
    : stage_(options.stage()),
      rank_(rank),
      world_size_(world_size),
      alone_(world_size == 1 && !options.force_collectives()),
      accumulates_(options.passes() > 1),
      reproducible_(options.reproducible()),
      state_tier_(options.offload_state().tier()),
      weight_tier_(options.offload_weights().tier()),
      shares_weights_(options.share_memory() && !alone_ && weight_tier_ == Tier::DEVICE),
      params_(options.params_size()),
      names_(options.names().begin(), options.names().end()) {
  const bool shards_weights = stage_ == 3 && (!alone_ || offloads());
  int64_t persistent = 0;
  for (const ParamSpec& spec : options.params()) {
    const bool persists = spec.numel() <= options.persistence_threshold() &&
                          spec.numel() <= options.persistence_total() - persistent;
    if (persists) persistent += spec.numel();
    ids_.push_back(static_cast<ParamId>(ids_.size()));
    const DType dtype = ToDType(spec.type());
    const bool bf16 = dtype == DType::kBFloat16;
    params_[ids_.back()] = {
        .name = spec.name(),
        .dtype = dtype,
        .numel = spec.numel(),
        .shard_numel = RoundUp(CeilDiv(spec.numel(), owners()), kBlockElements),
        .trainable = spec.trainable(),
        .sharded = shards_weights && !persists && !spec.whole(),
        .has_master = dtype != DType::kFloat32 && !(bf16 && options.bf16_masters()),
        .moment_dtype = bf16 && options.bf16_moments() ? dtype : DType::kFloat32,
        .round_dtype =
            options.has_communication_type() ? ToDType(options.communication_type()) : dtype};
  }
}

std::string Layout::NameOf(const std::string& field) const {
  const auto found = std::ranges::find(names_, field, &SettingName::field);
  return found == names_.end() ? field : found->name();
}

std::vector<ParamId> Layout::IdsWhere(bool Param::* flag, bool value) const {
  std::vector<ParamId> ids;
  std::ranges::copy_if(ids_, std::back_inserter(ids),
                       [&](ParamId id) { return params_[id].*flag == value; });
  return ids;
}

}  // namespace shardline
