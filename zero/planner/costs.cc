#include "zero/planner/costs.h"

#include <algorithm>

#include "absl/container/inlined_vector.h"
#include "core/base/math.h"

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
  const int64_t whole = layout_[id].gather_bytes() * layout_.owners(id);
  return whole - whole / (IsSecondary(id, turn) ? layout_.secondary_size() : layout_.owners(id));
}

// A unit takes one launch on each link that it uses.
double Costs::Gather(const Unit& unit, Turn turn) const {
  absl::InlinedVector<const Link*, 2> used;
  double seconds = 0;
  for (const ParamId id : unit.params) {
    if (const Param& param = layout_[id]; IsCoded(param.gather_dtype)) {
      // The rank encodes one shard, and decodes all.
      seconds += Touch((param.shard_bytes() + param.gather_bytes()) * (1 + layout_.owners(id)));
    }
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

int64_t Costs::ExactRowBytes(ParamId id, bool wide) const {
  const Param& param = layout_[id];
  if (!options_.has_communication_type()) return wide ? SumBytes(id) : param.shard_bytes();
  const bool is_float = options_.communication_type() == ParamSpec::FLOAT32;
  return BytesOf(is_float ? DType::kFloat32 : DType::kBFloat16, param.shard_numel);
}

int Costs::Hosts(ParamId id) const {
  return static_cast<int>(
      CeilDiv(layout_.DomainOf(id).ranks, std::max(options_.ranks_on_host(), 1)));
}

// A group within one host leaves the coding to its replicas, if it has any.
int Costs::SummedBeforeCoding(ParamId id) const {
  const Domain& domain = layout_.DomainOf(id);
  if (!IsCoded(layout_[id].round_dtype)) return 0;
  if (Hosts(id) > 1) return domain.ranks / Hosts(id);
  return domain.replicas > 1 ? 0 : 1;
}

Costs::Sent Costs::ReduceBytes(ParamId id, bool wide) const {
  const int64_t ranks = layout_.DomainOf(id).ranks;
  const int64_t row = ExactRowBytes(id, wide);
  if (const int summed = SummedBeforeCoding(id); summed > 0) {
    const int64_t senders = ranks / summed;
    return {BytesOf(layout_[id].round_dtype, layout_[id].shard_numel) * (senders - 1),
            row * (ranks - senders)};
  }
  if (layout_.owners(id) == ranks) return {row * (ranks - 1)};
  // At stage 0 the sums come back in fp32. Between hosts of GPUs that is an upper limit.
  const bool narrows = options_.reduction() == EngineOptions::LIBRARY || layout_.reproducible();
  const int64_t both =
      options_.share_memory() ? 2 * row : SumBytes(id) + (narrows ? row : SumBytes(id));
  return {both * (ranks - 1) / ranks};
}

double Costs::Transfer(int64_t bytes, const Link& link) const {
  return options_.share_memory() ? Touch(bytes) : Seconds(bytes, link.rate());
}

double Costs::Reduce(ParamId id, bool wide) const {
  if (layout_.alone()) return 0;
  const Link& link = LinksOf(id).reduce();
  const double latency = layout_.DomainOf(id).ranks > 1 ? link.latency_seconds() : 0;
  const Sent sent = ReduceBytes(id, wide);
  const double summing = Rounds(id) * latency + Touch(2 * SumBytes(id));
  const int summed = SummedBeforeCoding(id);
  if (summed <= 1) return summing + Transfer(sent.on_link, link);
  // The link's rate is an all-gather's. In a GPU's ring all of that crosses the network, and on
  // CPUs only the other hosts' part does, as here.
  const int64_t row = BytesOf(layout_[id].round_dtype, layout_[id].shard_numel);
  const int64_t rows = layout_.DomainOf(id).ranks - (machine_.on_host() ? 1 : summed);
  // The host's sums are written in fp32, and read again to be encoded.
  return summing + Transfer(rows * row, link) +
         Touch(2 * (sent.within_host + Hosts(id) * SumBytes(id)));
}

int64_t Costs::AverageBytes(ParamId id) const {
  const int64_t replicas = layout_.DomainOf(id).replicas;
  const Param& param = layout_[id];
  // Coded sums come back in int8.
  const int64_t both = IsCoded(param.round_dtype) ? BytesOf(param.round_dtype, param.shard_numel) +
                                                        BytesOf(DType::kInt8, param.shard_numel)
                                                  : 2 * ExactRowBytes(id, /*wide=*/true);
  return both * (replicas - 1) / replicas;
}

double Costs::Average(ParamId id) const {
  if (layout_.DomainOf(id).replicas == 1) return 0;
  const Link& link = LinksOf(id).replicas();
  const bool coded = IsCoded(layout_[id].round_dtype);
  return 2 * Rounds(id) * link.latency_seconds() + Seconds(AverageBytes(id), link.rate()) +
         (coded ? Touch(2 * (SumBytes(id) + AverageBytes(id))) : 0);
}

double Costs::Backlog() const {
  return Transfer((Sizes::kBuckets + Sizes::kPoolBuckets) * sizes_.bucket_bytes(layout_),
                  links_.front().reduce());
}

double Costs::Pack(ParamId id) const {
  const Param& param = layout_[id];
  const int64_t row = SummedBeforeCoding(id) == 1 ? BytesOf(param.round_dtype, param.shard_numel)
                                                  : param.shard_bytes();
  return Touch(layout_.WholeBytes(id) + row * layout_.owners(id));
}

double Costs::AddLocally(ParamId id) const {
  return Touch(layout_.WholeBytes(id) + 2 * SumBytes(id) * layout_.owners(id));
}

double Costs::Move(int64_t bytes, Tier tier) const {
  if (tier == Tier::DEVICE) return 0;
  return Seconds(bytes, tier == Tier::HOST ? machine_.host_link_rate() : machine_.disk_rate());
}

int64_t Costs::StateBytes(ParamId id) const {
  const Param& param = layout_[id];
  int64_t bytes = param.gradient_bytes() + (param.has_master ? SumBytes(id) : 0) +
                  options_.params(static_cast<int>(id)).own_state_bytes();
  for (int moment = 0; moment < std::min(options_.moments(), 2); ++moment) {
    bytes += param.moment_bytes(moment);
  }
  return bytes;
}

Costs::Update Costs::UpdateIn(ParamId id, Tier state, Tier weights) const {
  // All is read, and all but the gradient is written.
  const int64_t state_bytes = 2 * StateBytes(id) - layout_[id].gradient_bytes();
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
