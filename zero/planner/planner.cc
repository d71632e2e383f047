#include "zero/planner/planner.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"
#include "zero/layout/placement.h"
#include "zero/memory/budget.h"
#include "zero/memory/footprint.h"
#include "zero/planner/costs.h"
#include "zero/planner/simulator.h"

namespace shardline {
namespace {

// A later candidate, which needs more memory or more machinery, must win by this much.
constexpr double kWorthwhile = 0.99;

absl::Status Validate(const PlanRequest& request) {
  if (request.world_size() < 1) return absl::InvalidArgumentError("world_size must be positive");
  const Machine& machine = request.machine();
  for (const double rate : {machine.memory_rate(), machine.host_memory_rate(), machine.link_rate(),
                            machine.host_link_rate(), machine.disk_rate()}) {
    if (!(rate > 0)) return absl::InvalidArgumentError("a machine's rates must be positive");
  }
  for (const Trace::Event& event : request.trace().events()) {
    if (event.param() < 0 || event.param() >= request.options().params_size()) {
      return absl::InvalidArgumentError(absl::StrCat("there is no parameter ", event.param()));
    }
  }
  return CheckMesh(request.options(), request.world_size());
}

Budget LimitsOf(const PlanRequest& request) {
  const MemoryBudget& given = request.options().planner().limit();
  Budget limits;
  if (given.has_device()) limits.device.bytes = given.device();
  if (given.has_host()) limits.host.bytes = given.host();
  return limits;
}

// For what a trace cannot show: the allocator's gaps, and the buffers of libraries.
int64_t Headroom(const Trace& trace) { return trace.activation_bytes() / 4; }

// Each thing that memory can buy saves some time. For a few sizes of the slots, the planner buys
// what saves the most for each byte, and lets the simulation pick among the results.
class Planner {
 public:
  Planner(const PlanRequest& request, const Layout& layout, const Sizes& sizes)
      : request_(request),
        passes_(request.options().planner()),
        layout_(layout),
        sizes_(sizes),
        costs_(request, layout, sizes),
        limits_(LimitsOf(request)) {
    ListOffers();
  }

  Forecast Run() const {
    std::optional<Placement> best;
    std::pair<int64_t, double> best_score;
    for (const int64_t largest : LargestInSlots()) {
      for (const int64_t prefetch : PrefetchSizes(largest)) {
        Placement placement = Fill(prefetch, largest);
        const int64_t excess = Excess(Predict(placement).memory, limits_);
        if (best && excess > best_score.first) continue;
        const double seconds = Simulate(request_, layout_, costs_, placement, false).step_seconds();
        if (!best || excess < best_score.first || seconds < kWorthwhile * best_score.second) {
          best = std::move(placement);
          best_score = {excess, seconds};
        }
      }
    }
    return Describe(best.value_or(Placement(layout_, 0)));
  }

 private:
  struct Offer {
    enum Kind : uint8_t { kKeep, kDefer, kState, kWeights, kActivations };

    Kind kind;
    ParamId id;
    int64_t bytes;
    double seconds_per_byte;
  };

  void Add(Offer::Kind kind, ParamId id, int64_t bytes, double seconds) {
    if (seconds <= 0 || bytes <= 0) return;
    offers_.push_back({kind, id, bytes, seconds / static_cast<double>(bytes)});
  }

  void ListOffers() {
    ParamSet trained(layout_.size());
    for (const Trace::Event& event : request_.trace().events()) {
      if (event.kind() == Trace::Event::GRADIENT) trained.Add(static_cast<ParamId>(event.param()));
    }
    std::vector<int> uses(layout_.units().size());
    for (const std::vector<int>& order : UnitOrders(request_.trace(), layout_)) {
      for (const int unit : order) ++uses[unit];
    }
    for (size_t unit = 0; unit < uses.size() && layout_.gathers(); ++unit) {
      OfferUnit(layout_.units()[unit], uses[unit], trained);
    }
    for (const ParamId id : trained.Ids()) OfferState(id);
    const int64_t movable = request_.trace().movable_bytes();
    Add(Offer::kActivations, {}, movable,
        costs_.passes() * costs_.Move(2 * movable, passes_.offload_activations().tier()));
    std::ranges::stable_sort(offers_, std::greater(), &Offer::seconds_per_byte);
  }

  void OfferUnit(const Unit& unit, int uses, const ParamSet& trained) {
    const double gathers = unit.root ? 1 : static_cast<double>(uses) * costs_.passes();
    // What keeping the unit saves, for each gather but the first.
    double seconds = costs_.Gather(unit, Costs::Turn::kLater);
    for (const ParamId id : unit.params) {
      const int64_t bytes = layout_[id].shard_bytes();
      const double fetch = costs_.Move(bytes, layout_.weight_tier());
      const bool once = costs_.IsSecondary(id, Costs::Turn::kLater);
      if (!once) seconds += fetch;
      if (!passes_.moves_weights()) continue;
      Add(Offer::kWeights, id, bytes, ((once ? 1 : gathers) + (trained.Has(id) ? 2 : 0)) * fetch);
    }
    if (!passes_.keeps() || unit.root) return;
    const bool changes =
        std::ranges::any_of(unit.params, [&](ParamId id) { return trained.Has(id); });
    Add(Offer::kKeep, unit.params.front(), unit.bytes, (gathers - (changes ? 1 : 0)) * seconds);
  }

  void OfferState(ParamId id) {
    const int passes = costs_.passes();
    const Tier home = layout_.state_tier();
    const double trip = costs_.Move(layout_[id].gradient_bytes(), home);
    if (passes_.defers() && layout_.reduces_every_pass() && !layout_.alone() &&
        !layout_.reproducible()) {
      const double each = costs_.Pack(id) + costs_.Reduce(id, false);
      const double once = costs_.Pack(id) + costs_.Reduce(id, true);
      Add(Offer::kDefer, id, costs_.SumBytes(id) * layout_.owners(id),
          passes * (each - costs_.AddLocally(id)) - once + 2 * (passes - 1) * trip);
    }
    if (passes_.moves_state() && home != Tier::DEVICE) {
      const auto update = [&](Tier tier) {
        return costs_.UpdateIn(id, tier, Tier::DEVICE).seconds;
      };
      Add(Offer::kState, id, costs_.StateBytes(id),
          std::max(update(home) - update(Tier::DEVICE), 0.0) + (2 * passes - 1) * trip);
    }
  }

  // Keeping the largest units shrinks the slots, which their own offers do not count.
  std::vector<int64_t> LargestInSlots() const {
    std::set<int64_t, std::greater<>> sizes;
    for (const Offer& offer : offers_) {
      if (offer.kind == Offer::kKeep) sizes.insert(offer.bytes);
    }
    std::vector<int64_t> largest = {INT64_MAX};
    if (sizes.size() > 1) largest.push_back(*std::next(sizes.begin()));
    if (!sizes.empty()) largest.push_back(0);
    return largest;
  }

  std::vector<int64_t> PrefetchSizes(int64_t largest) const {
    const int64_t most = sizes_.prefetch;
    if (!passes_.prefetches()) return {Placement::kNoPrefetch};
    if (!layout_.gathers() || largest == 0) return {std::min<int64_t>(most, 0)};
    const std::set<int64_t> sizes = {Placement::kNoPrefetch, 0, most / 4, most};
    return {sizes.begin(), sizes.end()};
  }

  Placement Fill(int64_t prefetch, int64_t largest) const {
    Placement placement(layout_, prefetch);
    placement.offloaded_activations = request_.trace().movable_bytes();
    for (const Offer& offer : offers_) {
      if (offer.kind == Offer::kKeep && offer.bytes > largest) Take(offer, Tier::DEVICE, placement);
    }
    const PerMemory<MemoryUsage> base = Predict(placement).memory;
    int64_t spare = limits_.device.bytes - base.device.total() - Headroom(request_.trace());
    // The host's turn comes second, for what would otherwise stay on disk.
    std::vector<Offer> left;
    for (const Offer& offer : offers_) {
      if (offer.kind == Offer::kActivations) {
        const int64_t bytes = std::clamp<int64_t>(spare, 0, offer.bytes);
        placement.offloaded_activations -= bytes;
        spare -= bytes;
      } else if (offer.bytes > spare) {
        left.push_back(offer);
      } else if (Take(offer, Tier::DEVICE, placement)) {
        spare -= offer.bytes;
      }
    }
    spare = request_.machine().on_host() ? 0 : limits_.host.bytes - base.host.total();
    for (const Offer& offer : left) {
      if (offer.bytes <= spare && Take(offer, Tier::HOST, placement)) spare -= offer.bytes;
    }
    return placement;
  }

  // Returns whether that changes anything.
  bool Take(const Offer& offer, Tier tier, Placement& placement) const {
    if (offer.kind == Offer::kState || offer.kind == Offer::kWeights) {
      Tier& place = (offer.kind == Offer::kState ? placement.state : placement.weights)[offer.id];
      return std::exchange(place, tier) != tier;
    }
    if (tier != Tier::DEVICE) return false;
    if (offer.kind == Offer::kDefer) {
      placement.deferred.Add(offer.id);
      return true;
    }
    const Unit& unit = layout_.units()[layout_[offer.id].unit];
    if (placement.Keeps(layout_, unit)) return false;
    for (const ParamId id : unit.params) placement.kept.Add(id);
    return true;
  }

  Footprint Predict(const Placement& placement) const {
    return PredictFootprint(request_.options(), layout_, sizes_, request_.machine().on_host(),
                            placement, &request_.trace());
  }

  Forecast Describe(const Placement& placement) const {
    Forecast forecast =
        Simulate(request_, layout_, costs_, placement, !request_.without_timeline());
    const Footprint footprint = Predict(placement);
    placement.WriteTo(layout_, *forecast.mutable_plan());
    forecast.set_fits(Excess(footprint.memory, limits_) == 0);
    forecast.set_stage(layout_.stage());
    forecast.set_state_tier(layout_.state_tier());
    forecast.set_weight_tier(layout_.weight_tier());
    for (MemoryUse& use : footprint.List()) *forecast.add_memory() = std::move(use);
    return forecast;
  }

  const PlanRequest& request_;
  const PlannerOptions& passes_;
  const Layout& layout_;
  const Sizes& sizes_;
  const Costs costs_;
  const Budget limits_;
  std::vector<Offer> offers_;
};

Trace AssumedTrace(const EngineOptions& options) {
  Trace trace;
  const auto add = [&](Trace::Event::Kind kind, int index) {
    Trace::Event& event = *trace.add_events();
    event.set_kind(kind);
    event.set_param(index);
  };
  for (int index = 0; index < options.params_size(); ++index) add(Trace::Event::USE, index);
  add(Trace::Event::BACKWARD, 0);
  for (int index = options.params_size() - 1; index >= 0; --index) {
    add(Trace::Event::USE, index);
    if (options.params(index).trainable()) add(Trace::Event::GRADIENT, index);
  }
  return trace;
}

int64_t ExcessOf(const Forecast& forecast, const Budget& limits) {
  const auto beyond = [&](Tier tier, int64_t limit) {
    int64_t total = 0;
    for (const MemoryUse& use : forecast.memory()) total += use.tier() == tier ? use.bytes() : 0;
    return std::max<int64_t>(total - limit, 0);
  };
  return beyond(Tier::DEVICE, limits.device.bytes) + beyond(Tier::HOST, limits.host.bytes);
}

// From the simplest to the smallest, with offload only where nothing fits without. If none fits, it
// is the nearest.
absl::StatusOr<Forecast> TryStages(PlanRequest request) {
  struct Candidate {
    int stage;
    Tier state;
    Tier weights;
  };
  constexpr Tier kDevice = Tier::DEVICE;
  constexpr Tier kHost = Tier::HOST;
  constexpr Tier kDisk = Tier::DISK;
  constexpr Candidate kCandidates[] = {
      {1, kDevice, kDevice}, {2, kDevice, kDevice}, {3, kDevice, kDevice}, {3, kHost, kDevice},
      {3, kHost, kHost},     {3, kHost, kDisk},     {3, kDevice, kDisk},   {3, kDisk, kDevice},
      {3, kDisk, kHost},     {3, kDisk, kDisk}};
  EngineOptions& options = *request.mutable_options();
  const Tier farthest_state = options.offload_state().tier();
  const Tier farthest_weights = options.offload_weights().tier();
  Forecast best;
  int64_t least_excess = INT64_MAX;
  for (const auto [stage, state, weights] : kCandidates) {
    if (state > farthest_state || weights > farthest_weights) continue;
    if (request.machine().on_host() && (state == kHost || weights == kHost)) continue;
    const bool resident = best.state_tier() == kDevice && best.weight_tier() == kDevice;
    if (best.fits() && resident && (state != kDevice || weights != kDevice)) break;
    options.set_stage(stage);
    options.mutable_offload_state()->set_tier(state);
    options.mutable_offload_weights()->set_tier(weights);
    SHARDLINE_ASSIGN_OR_RETURN(Forecast forecast, MakePlan(request));
    const int64_t excess = ExcessOf(forecast, LimitsOf(request));
    if (excess < least_excess ||
        (forecast.fits() && forecast.step_seconds() < kWorthwhile * best.step_seconds())) {
      least_excess = excess;
      best = std::move(forecast);
    }
  }
  return best;
}

}  // namespace

absl::StatusOr<Forecast> MakePlan(const PlanRequest& request, const Sizes& sizes) {
  SHARDLINE_RETURN_IF_ERROR(Validate(request));
  return Planner(request, Layout(request.options(), 0, request.world_size()), sizes).Run();
}

absl::StatusOr<Forecast> MakePlan(const PlanRequest& request) {
  SHARDLINE_RETURN_IF_ERROR(Validate(request));
  PlanRequest sized = request;  // As the engine would be, once it has measured that link.
  EngineOptions& options = *sized.mutable_options();
  if (!options.share_memory() && !options.has_link()) {
    *options.mutable_link() = CompleteLinks(request.machine(), 0).gather();
  }
  const Layout layout(options, 0, request.world_size());
  const bool on_host = request.machine().on_host();
  return MakePlan(sized, ShrinkSizes(options, layout, on_host, LimitsOf(request)));
}

absl::StatusOr<Forecast> ChooseStage(PlanRequest request) {
  if (request.trace().events().empty()) {
    *request.mutable_trace() = AssumedTrace(request.options());
    request.mutable_trace()->set_activation_bytes(LimitsOf(request).device.bytes / 4);
  }
  return TryStages(std::move(request));
}

}  // namespace shardline
