#include "zero/layout/layout.h"

#include <bit>
#include <iterator>
#include <map>

#include "absl/strings/str_cat.h"
#include "core/base/math.h"
#include "core/kernels/jobs.h"

namespace shardline {
namespace {

// A launch's bytes should take this many times its latency, and be at most this part of the model.
constexpr double kLatencies = 4;
constexpr int64_t kLeastLaunches = 16;

DType ToDType(ParamSpec::Type type) {
  if (type == ParamSpec::BFLOAT16) return DType::kBFloat16;
  return type == ParamSpec::FLOAT16 ? DType::kFloat16 : DType::kFloat32;
}

}  // namespace

Layout::Layout(const EngineOptions& options, int rank, int world_size)
    : stage_(options.stage()),
      rank_(rank),
      world_size_(world_size),
      divisor_(world_size / std::max(options.mesh().summed_ranks(), 1)),
      domains_(MakeDomains(options, rank, world_size)),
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
    const int owners = domains_[spec.domain()].owners;
    // A gather with no other rank would only copy the weight.
    const bool all_here = owners == 1 && world_size > 1 && weight_tier_ == Tier::DEVICE;
    params_[ids_.back()] = {.name = spec.name(),
                            .dtype = ToDType(spec.type()),
                            .numel = spec.numel(),
                            .shard_numel = RoundUp(CeilDiv(spec.numel(), owners), kBlockElements),
                            .trainable = spec.trainable(),
                            .domain = spec.domain(),
                            .duplicate = spec.duplicate(),
                            .sharded = shards_weights && !persists && !spec.whole() && !all_here};
    ChooseTypes(options, spec, params_[ids_.back()]);
  }
  const int secondary = options.mesh().secondary_size();
  if (shards_weights && gathers() && weight_tier_ != Tier::DISK && secondary < world_size) {
    secondary_size_ = std::max(secondary, 1);
  }
  SizeLaunches(options.link());
  FormUnits(options);
}

void Layout::ChooseTypes(const EngineOptions& options, const ParamSpec& spec, Param& param) const {
  const Domain& domain = domains_[param.domain];
  const bool bf16 = param.dtype == DType::kBFloat16;
  const bool own_master = bf16 && options.bf16_masters();
  param.has_master = param.dtype != DType::kFloat32 && !own_master;
  if (options.eight_bit_moments()) {
    param.moment_dtypes = {DType::kSignedLog8, DType::kLog8};
  } else if (bf16 && options.bf16_moments()) {
    param.moment_dtypes = {DType::kBFloat16, DType::kBFloat16};
  }
  // Only a gradient that is summed once, and then goes to the fused update, can rest in 16 bits.
  if (own_master && options.eight_bit_moments() && !accumulates_ && !reproducible_ &&
      domain.replicas == 1) {
    param.gradient_dtype = DType::kBFloat16;
  }
  const bool travels = param.sharded && (domain.owners > 1 || options.force_collectives());
  param.gather_dtype =
      options.quantized_weights() && travels && !spec.opaque() ? DType::kInt8 : param.dtype;
  param.round_dtype =
      options.has_communication_type() ? ToDType(options.communication_type()) : param.dtype;
  if (options.quantized_gradients() && stage_ > 0 && !alone_) param.round_dtype = DType::kInt4;
}

// A power of two, so that the noise of a measurement seldom changes it.
void Layout::SizeLaunches(const Link& link) {
  const int ranks = domains_.front().ranks;
  if (ranks == 1) return;
  int64_t total = 0;
  for (const ParamId id : ids_) total += WholeBytes(id);
  const double received = kLatencies * link.latency_seconds() * link.rate();
  const double bytes = std::min(received * ranks / (ranks - 1), static_cast<double>(total));
  const auto rounded = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes)));
  launch_bytes_ = std::min(rounded, total / kLeastLaunches);
}

void Layout::FormUnits(const EngineOptions& options) {
  std::vector<Unit> given(1, {.root = true});
  std::map<int32_t, size_t> places = {{-1, 0}};
  for (const ParamId id : IdsWhere(&Param::sharded, true)) {
    const int32_t number = std::max(options.params(static_cast<int>(id)).unit(), -1);
    if (number == 0 || !places.contains(number)) {
      places[number] = given.size();
      given.emplace_back();
    }
    Unit& unit = given[places[number]];
    unit.params.push_back(id);
    unit.numel += params_[id].numel;
    unit.bytes += WholeBytes(id);
  }

  const int64_t most = options.has_prefetch_size() ? options.prefetch_size() : INT64_MAX;
  for (const Unit& next : given) {
    if (next.params.empty()) continue;
    const bool merges = gathers() && !units_.empty() && !units_.back().root &&
                        units_.back().bytes + next.bytes <= launch_bytes_ &&
                        units_.back().numel + next.numel <= most;
    Unit& unit = merges ? units_.back() : units_.emplace_back(Unit{.root = next.root});
    for (const ParamId id : next.params) {
      params_[id].unit = static_cast<int>(units_.size()) - 1;
      params_[id].offset_in_unit = unit.bytes;
      unit.params.push_back(id);
      unit.bytes += WholeBytes(id);
      unit.trainable |= params_[id].trainable;
    }
    unit.numel += next.numel;
    sharded_numel_ += next.numel;
  }
}

std::string Describe(const Layout& layout, std::span<const ParamId> ids) {
  std::string text = absl::StrCat("'", layout[ids.front()].name, "'");
  if (ids.size() > 1) absl::StrAppend(&text, " and ", ids.size() - 1, " more");
  return text;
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
