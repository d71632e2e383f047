#include "zero/planner/costs.h"

#include <algorithm>

namespace shardline {
namespace {

double Seconds(int64_t bytes, double rate) { return static_cast<double>(bytes) / rate; }

}  // namespace

Costs::Costs(const PlanRequest& request, const Layout& layout, const Sizes& sizes)
    : options_(request.options()),
      machine_(request.machine()),
      layout_(layout),
      sizes_(sizes),
      passes_(std::max(options_.passes(), 1)) {}

int64_t Costs::GatherBytes(int64_t whole_bytes) const {
  return whole_bytes / layout_.owners() * (layout_.owners() - 1);
}

double Costs::Gather(const Unit& unit) const {
  if (layout_.owners() == 1) return 0;
  return latency() + Seconds(GatherBytes(unit.bytes), machine_.link_rate());
}

// Small weights share launches, and so their latency.
double Costs::Publish(ParamId id) const {
  const double rounds = Seconds(layout_[id].shard_numel, static_cast<double>(sizes_.max_width));
  return std::min(rounds, 1.0) * latency() +
         Seconds(GatherBytes(layout_.WholeBytes(id)), machine_.link_rate());
}

int64_t Costs::ReduceBytes(ParamId id, bool wide) const {
  const int64_t ranks = layout_.world_size();
  wide &= !options_.has_communication_type();
  const int64_t shard =
      wide ? GradientBytes(id) : layout_[id].shard_numel * SizeOf(layout_[id].round_dtype);
  if (layout_.owners() == ranks) return shard * (ranks - 1);
  // At stage 0 the sums come back in fp32. Between hosts of GPUs that is an upper limit.
  const bool narrows = options_.reduction() == EngineOptions::LIBRARY || layout_.reproducible();
  const int64_t both = options_.share_memory()
                           ? 2 * shard
                           : GradientBytes(id) + (narrows ? shard : GradientBytes(id));
  return both * (ranks - 1) / ranks;
}

double Costs::Transfer(int64_t bytes) const {
  return options_.share_memory() ? Touch(bytes) : Seconds(bytes, machine_.link_rate());
}

double Costs::Reduce(ParamId id, bool wide) const {
  if (layout_.alone()) return 0;
  const double rounds = Seconds(layout_[id].shard_numel, static_cast<double>(sizes_.max_width));
  return rounds * latency() + Transfer(ReduceBytes(id, wide)) + Touch(2 * GradientBytes(id));
}

double Costs::Backlog() const {
  return Transfer((Sizes::kBuckets + Sizes::kPoolBuckets) * sizes_.bucket_bytes(layout_));
}

double Costs::Pack(ParamId id) const { return Touch(2 * layout_.WholeBytes(id)); }

double Costs::AddLocally(ParamId id) const {
  return Touch(layout_.WholeBytes(id) + 2 * GradientBytes(id) * layout_.owners());
}

double Costs::Move(int64_t bytes, Tier tier) const {
  if (tier == Tier::DEVICE) return 0;
  return Seconds(bytes, tier == Tier::HOST ? machine_.host_link_rate() : machine_.disk_rate());
}

int64_t Costs::StateBytes(ParamId id) const {
  const Param& param = layout_[id];
  return (param.has_master ? 2 : 1) * GradientBytes(id) + options_.moments() * param.moment_bytes();
}

Costs::Update Costs::UpdateIn(ParamId id, Tier state, Tier weights) const {
  // All is read, and all but the gradient is written.
  const int64_t state_bytes = 2 * StateBytes(id) - GradientBytes(id);
  const int64_t weight_bytes = 2 * layout_[id].shard_bytes();
  if (!layout_[id].sharded) weights = Tier::DEVICE;
  if (state == Tier::DEVICE && weights == Tier::DEVICE) return {Touch(state_bytes + weight_bytes)};

  const auto in = [&](Tier tier) {
    return (state == tier ? state_bytes : 0) + (weights == tier ? weight_bytes : 0);
  };
  const int64_t host_bytes = machine_.on_host() ? 0 : in(Tier::DEVICE);
  return {std::max({Seconds(state_bytes + weight_bytes, machine_.host_memory_rate()),
                    Move(host_bytes, Tier::HOST), Move(in(Tier::DISK), Tier::DISK)}),
          host_bytes, in(Tier::DISK)};
}

}  // namespace shardline
