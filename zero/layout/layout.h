#ifndef SHARDLINE_ZERO_LAYOUT_LAYOUT_H_
#define SHARDLINE_ZERO_LAYOUT_LAYOUT_H_

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/kernels/dtype.h"
#include "zero/layout/options.pb.h"
#include "zero/layout/param_id.h"

namespace shardline {

struct Param {
  std::string name;
  DType dtype = DType::kFloat32;
  int64_t numel = 0;
  // The same for every owner, and a multiple of kBlockElements. The last shards hold padding.
  int64_t shard_numel = 0;
  bool trainable = false;
  // Only the owner keeps each shard of the weight. Otherwise the weight is whole on every rank.
  bool sharded = false;
  bool has_master = false;
  DType moment_dtype = DType::kFloat32;
  // What its gradient travels in, unless that is a sum already.
  DType round_dtype = DType::kFloat32;
  // Of a sharded weight: the index of its unit, and where it lies in that when gathered.
  int unit = -1;
  int64_t offset_in_unit = 0;

  int64_t shard_bytes() const { return shard_numel * SizeOf(dtype); }
  int64_t moment_bytes() const { return shard_numel * SizeOf(moment_dtype); }
};

// Sharded weights that are gathered together, in one launch.
struct Unit {
  std::vector<ParamId> params;
  int64_t numel = 0;
  int64_t bytes = 0;  // When gathered, with the padding.
  bool root = false;  // As in ParamSpec. Only the first unit can be.
  bool trainable = false;
};

// The registry of parameters, and which rank owns which elements: each parameter is flattened
// and cut into one shard for each owner. The stages differ only in what this class answers.
class Layout {
 public:
  Layout(const EngineOptions& options, int rank, int world_size);

  const Param& operator[](ParamId id) const { return params_[id]; }
  const std::vector<ParamId>& ids() const { return ids_; }
  size_t size() const { return ids_.size(); }
  // The parameters whose `flag` equals `value`.
  std::vector<ParamId> IdsWhere(bool Param::* flag, bool value) const;

  // Those of the options, in the order of their first weights. Where gathers copy, neighbours are
  // merged up to launch_bytes.
  const std::vector<Unit>& units() const { return units_; }
  int64_t sharded_numel() const { return sharded_numel_; }
  // The size at which a collective's bytes take several times as long as its latency. It is never
  // more than a small part of the model, or sharding would save nothing.
  int64_t launch_bytes() const { return launch_bytes_; }

  // What users call the setting `field` of EngineOptions, for messages.
  std::string NameOf(const std::string& field) const;

  int stage() const { return stage_; }
  int rank() const { return rank_; }
  int world_size() const { return world_size_; }

  // A lone rank makes no collectives, and adds each gradient straight to its fp32 sum. Unless it
  // offloads, it shards nothing.
  bool alone() const { return alone_; }

  // At stage 0 there is one shard, which every rank owns. Otherwise each rank owns one.
  int owners() const { return stage_ == 0 ? 1 : world_size_; }
  int owner() const { return stage_ == 0 ? 0 : rank_; }

  // Stages 0 and 1 add up whole gradients, and reduce once at the end of the window.
  bool reduces_every_pass() const { return stage_ >= 2 || reproducible_; }
  // Each gradient shard is the owner's part of that whole sum, and takes no memory of its own.
  bool shards_lie_in_sums() const {
    return accumulates_ && !reduces_every_pass() && !alone_ && state_tier_ == Tier::DEVICE;
  }

  bool reproducible() const { return reproducible_; }

  // Where the shards of gradients and optimizer state rest, and where those of sharded weights do.
  Tier state_tier() const { return state_tier_; }
  Tier weight_tier() const { return weight_tier_; }
  bool offloads() const { return state_tier_ != Tier::DEVICE || weight_tier_ != Tier::DEVICE; }

  // Sharded weights lie whole in memory that all ranks read.
  bool shares_weights() const { return shares_weights_; }
  // A sharded weight is copied for each use. Otherwise it is read where it rests.
  bool gathers() const { return weight_tier_ != Tier::DEVICE || !(shares_weights_ || alone_); }

  // With the padding of all shards.
  int64_t WholeBytes(ParamId id) const { return params_[id].shard_bytes() * owners(); }

  // The elements of `owner`'s shard that are not padding.
  int64_t Owned(ParamId id, int owner) const {
    const Param& param = params_[id];
    return std::clamp<int64_t>(param.numel - owner * param.shard_numel, 0, param.shard_numel);
  }
  int64_t Owned(ParamId id) const { return Owned(id, owner()); }

  // This rank's part of `whole`, an array of the parameter's elements with or without padding.
  Elements OwnPart(ParamId id, Elements whole) const {
    return whole + (Owned(id) > 0 ? owner() * params_[id].shard_numel : 0);
  }

 private:
  void SizeLaunches(const Link& link);
  void FormUnits(const EngineOptions& options);

  int stage_;
  int rank_;
  int world_size_;
  bool alone_;
  bool accumulates_;
  bool reproducible_;
  Tier state_tier_;
  Tier weight_tier_;
  bool shares_weights_;
  PerParam<Param> params_;
  std::vector<ParamId> ids_;
  std::vector<SettingName> names_;
  std::vector<Unit> units_;
  int64_t sharded_numel_ = 0;
  int64_t launch_bytes_ = 0;
};

// As in "'fc.weight' and 3 more". There must be at least one.
std::string Describe(const Layout& layout, std::span<const ParamId> ids);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_LAYOUT_LAYOUT_H_
