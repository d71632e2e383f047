#ifndef SHARDLINE_ZERO_LAYOUT_LAYOUT_H_
#define SHARDLINE_ZERO_LAYOUT_LAYOUT_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/kernels/dtype.h"
#include "zero/layout/domain.h"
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
  // As in ParamSpec.
  int domain = 0;
  bool duplicate = false;
  // Only the owner keeps each shard of the weight. Otherwise the weight is whole on every rank.
  bool sharded = false;
  bool has_master = false;
  std::array<DType, 2> moment_dtypes = {};
  // Of its gradient's shards at rest.
  DType gradient_dtype = DType::kFloat32;
  // What a sharded weight travels in for the passes.
  DType gather_dtype = DType::kFloat32;
  // What its gradient travels in, unless that is a sum already.
  DType round_dtype = DType::kFloat32;
  // Of a sharded weight: the index of its unit, and where it lies in that when gathered.
  int unit = -1;
  int64_t offset_in_unit = 0;

  int64_t shard_bytes() const { return shard_numel * SizeOf(dtype); }
  int64_t moment_bytes(int moment) const { return BytesOf(moment_dtypes[moment], shard_numel); }
  int64_t gradient_bytes() const { return BytesOf(gradient_dtype, shard_numel); }
  int64_t gather_bytes() const { return BytesOf(gather_dtype, shard_numel); }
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
  // For one of `world_size` data ranks. CheckMesh must accept the options.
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
  // This rank's place among the data ranks, and their number.
  int rank() const { return rank_; }
  int world_size() const { return world_size_; }
  // What the sum of all their gradients is divided by.
  int divisor() const { return divisor_; }

  // A lone rank makes no collectives, and adds each gradient straight to its fp32 sum. Unless it
  // offloads, it shards nothing.
  bool alone() const { return alone_; }

  // No domain has larger shard groups than the first.
  const std::vector<Domain>& domains() const { return domains_; }
  const Domain& DomainOf(ParamId id) const { return domains_[params_[id].domain]; }
  int owners(ParamId id) const { return DomainOf(id).owners; }
  int owner(ParamId id) const { return DomainOf(id).owner; }
  // Whether no earlier rank of the mesh has this rank's shard. Only that copy counts in the norm,
  // and only it is saved.
  bool IsFirstCopy(ParamId id) const {
    const Domain& domain = DomainOf(id);
    return !params_[id].duplicate && domain.replica == 0 && domain.rank == domain.owner;
  }

  // As in MeshOptions, and 1 wherever a second set of shards would serve nothing.
  int secondary_size() const { return secondary_size_; }
  // The size of this rank's secondary shard of the weight, or 0 if it has none.
  int64_t SecondaryBytes(ParamId id) const {
    const bool has_one = secondary_size_ > 1 && params_[id].sharded && params_[id].domain == 0;
    return has_one ? params_[id].gather_bytes() * owners(id) / secondary_size_ : 0;
  }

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
  int64_t WholeBytes(ParamId id) const { return params_[id].shard_bytes() * owners(id); }

  // The elements of `owner`'s shard that are not padding.
  int64_t Owned(ParamId id, int owner) const {
    const Param& param = params_[id];
    return std::clamp<int64_t>(param.numel - owner * param.shard_numel, 0, param.shard_numel);
  }
  int64_t Owned(ParamId id) const { return Owned(id, owner(id)); }

  // This rank's part of `whole`, an array of the parameter's elements with or without padding.
  Elements OwnPart(ParamId id, Elements whole) const {
    return whole + (Owned(id) > 0 ? owner(id) * params_[id].shard_numel : 0);
  }

 private:
  void ChooseTypes(const EngineOptions& options, const ParamSpec& spec, Param& param) const;
  void SizeLaunches(const Link& link);
  void FormUnits(const EngineOptions& options);

  int stage_;
  int rank_;
  int world_size_;
  int divisor_;
  std::vector<Domain> domains_;
  int secondary_size_ = 1;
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
