#include "zero/planner/costs.h"

#include <algorithm>

#include "absl/container/inlined_vector.h"

namespace shardline {
namespace {

double Seconds(int64_t bytes, double rate) { return static_cast<double>(bytes) / rate; }

}  // namespace

Machine::Links CompleteLinks(const Machine& machine, int domain) {
  Machine::Links links;
  if (domain < machine.domains_size()) links = machine.domains(domain);
  if (!(links.gather().rate() > 0)) {
    links.mutable_gather()->set_rate(machine.link_rate());
    links.mutable_gather()->set_latency_seconds(machine.link_latency_seconds());
  }
  for (Link* link : {links.mutable_reduce(), links.mutable_replicas(), links.mutable_secondary()}) {
    if (!(link->rate() > 0)) *link = links.gather();
  }
  return links;
}

Costs::Costs(const PlanRequest& request, const Layout& layout, const Sizes& sizes)
    : options_(request.options()),
      machine_(request.machine()),
      layout_(layout),
      sizes_(sizes),
      passes_(std::max(options_.passes(), 1)),
      links_(layout.domains().size()) {
  for (int domain = 0; domain < std::ssize(links_); ++domain) {
    links_[domain] = CompleteLinks(machine_, domain);
  }
}

int64_t Costs::GatherBytes(ParamId id, Turn turn) const {
  const int64_t own =
      IsSecondary(id, turn) ? layout_.SecondaryBytes(id) : layout_[id].shard_bytes();
  return layout_.WholeBytes(id) - own;
}

// A unit takes one launch on each link that it uses.
double Costs::Gather(const Unit& unit, Turn turn) const {
  absl::InlinedVector<const Link*, 2> used;
  double seconds = 0;
  for (const ParamId id : unit.params) {
    if (layout_.owners(id) == 1) continue;
    const Link& link = IsSecondary(id, turn) ? LinksOf(id).secondary() : LinksOf(id).gather();
    seconds += Seconds(GatherBytes(id, turn), link.rate());
    if (std::ranges::find(used, &link) != used.end()) continue;
    used.push_back(&link);
    seconds += link.latency_seconds();
  }
  return seconds;
}

double Costs::Rounds(ParamId id) const {
  return static_cast<double>(layout_[id].shard_numel) /
         static_cast<double>(sizes_.width(layout_.DomainOf(id)));
}

double Costs::Publish(ParamId id) const {
  const Link& link = LinksOf(id).gather();
  return std::min(Rounds(id), 1.0) * link.latency_seconds() +
         Seconds(GatherBytes(id, Turn::kFirst), link.rate());
}

int64_t Costs::ReduceBytes(ParamId id, bool wide) const {
  const int64_t ranks = layout_.DomainOf(id).ranks;
  wide &= !options_.has_communication_type();
  const int64_t shard =
      wide ? GradientBytes(id) : layout_[id].shard_numel * SizeOf(layout_[id].round_dtype);
  if (layout_.owners(id) == ranks) return shard * (ranks - 1);
  // At stage 0 the sums come back in fp32. Between hosts of GPUs that is an upper limit.
  const bool narrows = options_.reduction() == EngineOptions::LIBRARY || layout_.reproducible();
  const int64_t both = options_.share_memory()
                           ? 2 * shard
                           : GradientBytes(id) + (narrows ? shard : GradientBytes(id));
  return both * (ranks - 1) / ranks;
}

double Costs::Transfer(int64_t bytes, const Link& link) const {
  return options_.share_memory() ? Touch(bytes) : Seconds(bytes, link.rate());
}

double Costs::Reduce(ParamId id, bool wide) const {
  if (layout_.alone()) return 0;
  const Link& link = LinksOf(id).reduce();
  const double latency = layout_.DomainOf(id).ranks > 1 ? link.latency_seconds() : 0;
  return Rounds(id) * latency + Transfer(ReduceBytes(id, wide), link) +
         Touch(2 * GradientBytes(id));
}

int64_t Costs::AverageBytes(ParamId id) const {
  const int64_t replicas = layout_.DomainOf(id).replicas;
  const int64_t shard = options_.has_communication_type()
                            ? layout_[id].shard_numel * SizeOf(layout_[id].round_dtype)
                            : GradientBytes(id);
  return 2 * shard * (replicas - 1) / replicas;
}

double Costs::Average(ParamId id) const {
  if (layout_.DomainOf(id).replicas == 1) return 0;
  const Link& link = LinksOf(id).replicas();
  return 2 * Rounds(id) * link.latency_seconds() + Seconds(AverageBytes(id), link.rate());
}

double Costs::Backlog() const {
  return Transfer((Sizes::kBuckets + Sizes::kPoolBuckets) * sizes_.bucket_bytes(layout_),
                  links_.front().reduce());
}

double Costs::Pack(ParamId id) const { return Touch(2 * layout_.WholeBytes(id)); }

double Costs::AddLocally(ParamId id) const {
  return Touch(layout_.WholeBytes(id) + 2 * GradientBytes(id) * layout_.owners(id));
}

double Costs::Move(int64_t bytes, Tier tier) const {
  if (tier == Tier::DEVICE) return 0;
  return Seconds(bytes, tier == Tier::HOST ? machine_.host_link_rate() : machine_.disk_rate());
}

int64_t Costs::StateBytes(ParamId id) const {
  const Param& param = layout_[id];
  return (param.has_master ? 2 : 1) * GradientBytes(id) +
         options_.moments() * param.moment_bytes(0);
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
