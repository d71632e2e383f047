#include "zero/planner/simulator.h"

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include "zero/layout/gather_slots.h"
#include "zero/planner/prefetch_window.h"

namespace shardline {
namespace {

using Turn = Costs::Turn;

constexpr int kMostDrawnPasses = 16;

bool IsGathered(const Layout& layout, ParamId id) { return layout[id].sharded && layout.gathers(); }

class Simulation {
 public:
  Simulation(const PlanRequest& request, const Layout& layout, const Costs& costs,
             const Placement& placement, bool with_timeline)
      : request_(request),
        layout_(layout),
        costs_(costs),
        placement_(placement),
        with_timeline_(with_timeline),
        orders_(UnitOrders(request.trace(), layout)),
        ahead_(GatherSlots(layout, placement).ahead),
        in_place_(layout.units().size()),
        trained_(layout.size()),
        averaged_(layout.size()),
        ready_(layout.units().size()) {
    for (size_t domain = 0; domain < layout.domains().size(); ++domain) result_.add_domains();
    for (const Unit& unit : layout.units()) kept_.push_back(placement.Keeps(layout, unit));
  }

  Forecast Run() && {
    const int played = std::min(costs_.passes(), with_timeline_ ? kMostDrawnPasses : 3);
    double skipped_seconds = 0;
    for (int pass = 0; pass < played; ++pass) {
      // The second pass stands for those that are not played.
      repeats_ = pass == 1 ? 1 + costs_.passes() - played : 1;
      const double begin = compute_.free;
      Pass(pass == 0, pass == played - 1);
      skipped_seconds += static_cast<double>(repeats_ - 1) * (compute_.free - begin);
    }
    repeats_ = 1;
    Update();
    result_.set_step_seconds(compute_.free + skipped_seconds);
    return std::move(result_);
  }

 private:
  struct Lane {
    double free = 0;
  };

  // Returns its end.
  double Book(Lane& lane, double earliest, double seconds, std::string_view drawn_in,
              std::string_view name) {
    if (seconds == 0) return earliest;
    const double begin = std::max(lane.free, earliest);
    if (with_timeline_) {
      Span& span = *result_.mutable_timeline()->add_spans();
      span.set_lane(drawn_in);
      span.set_name(name);
      span.set_begin_seconds(begin);
      span.set_end_seconds(begin + seconds);
    }
    return lane.free = begin + seconds;
  }

  void Work(double seconds, std::string_view name) {
    Book(compute_, compute_.free, seconds, "compute", name);
  }

  void Compute(double seconds) {
    Work(seconds, "compute");
    result_.set_compute_seconds(result_.compute_seconds() +
                                static_cast<double>(repeats_) * seconds);
  }

  void WaitUntil(double time) { compute_.free = std::max(compute_.free, time); }

  void Count(int64_t bytes, Tier tier) {
    if (tier == Tier::HOST) result_.set_host_bytes(result_.host_bytes() + repeats_ * bytes);
    if (tier == Tier::DISK) result_.set_disk_bytes(result_.disk_bytes() + repeats_ * bytes);
  }

  double Move(double earliest, int64_t bytes, Tier tier, std::string_view name) {
    Count(bytes, tier);
    return Book(tiers_, earliest, costs_.Move(bytes, tier), "offload", name);
  }

  Forecast::Traffic& TrafficOf(ParamId id) { return *result_.mutable_domains(layout_[id].domain); }

  void CountGather(ParamId id, Turn turn) {
    const int64_t bytes = repeats_ * costs_.GatherBytes(id, turn);
    result_.set_gathered_bytes(result_.gathered_bytes() + bytes);
    Forecast::Traffic& traffic = TrafficOf(id);
    costs_.IsSecondary(id, turn) ? traffic.set_secondary(traffic.secondary() + bytes)
                                 : traffic.set_gather(traffic.gather() + bytes);
  }

  void Bring(int index) {
    if (kept_[index] && in_place_[index]) return;
    const Turn turn = in_place_[index] ? Turn::kLater : Turn::kFirst;
    in_place_[index] = true;
    const Unit& unit = layout_.units()[index];
    double earliest = std::max(compute_.free, gathers_.free);
    bool all_secondary = true;
    for (const ParamId id : unit.params) {
      CountGather(id, turn);
      if (costs_.IsSecondary(id, turn)) continue;
      all_secondary = false;
      const Param& param = layout_[id];
      earliest = std::max(
          earliest, Move(compute_.free, param.shard_bytes(), placement_.weights[id], param.name));
    }
    // A secondary group has a link of its own, so its gathers do not queue behind rounds.
    const double seconds = costs_.Gather(unit, turn);
    ready_[index] = Book(all_secondary ? gathers_ : link_, earliest, seconds, "gather",
                         layout_[unit.params[0]].name);
    if (seconds > 0) gathers_.free = ready_[index];
  }

  void FillWindow() {
    for (const int unit : window_.Fill()) Bring(unit);
  }

  void Follow(const std::vector<int>& order) {
    window_ = PrefetchWindow(order, ahead_, kept_);
    last_ = -1;
    FillWindow();
  }

  void Use(int unit) {
    if (!layout_.units()[unit].root && std::exchange(last_, unit) != unit) {
      window_.Advance();
      FillWindow();
    }
    WaitUntil(ready_[unit]);
  }

  void Reduce(ParamId id, bool first, bool last) {
    trained_.Add(id);
    const bool summed = !layout_.alone() && costs_.passes() > 1 &&
                        (!layout_.reduces_every_pass() || placement_.deferred.Has(id));
    if (summed || layout_.alone()) Work(costs_.AddLocally(id), "add");
    if (summed && !last) return;
    if (!layout_.alone()) Work(costs_.Pack(id), "pack");
    const auto [on_link, within_host] = costs_.ReduceBytes(id, summed);
    result_.set_reduced_bytes(result_.reduced_bytes() + repeats_ * (on_link + within_host));
    TrafficOf(id).set_reduce(TrafficOf(id).reduce() + repeats_ * on_link);
    const std::string& name = layout_[id].name;
    const double reduced = Book(link_, compute_.free, costs_.Reduce(id, summed), "reduce", name);
    const int trips = first || summed ? 1 : 2;
    const double saved =
        Move(reduced, trips * layout_[id].gradient_bytes(), placement_.state[id], name);
    WaitUntil(saved - costs_.Backlog());
    if (last) Average(id, reduced);
  }

  // Nothing but the update waits for the replicas.
  void Average(ParamId id, double reduced) {
    if (layout_.DomainOf(id).replicas == 1 || averaged_.Has(id)) return;
    averaged_.Add(id);
    const int64_t bytes = costs_.AverageBytes(id);
    result_.set_reduced_bytes(result_.reduced_bytes() + bytes);
    TrafficOf(id).set_replicas(TrafficOf(id).replicas() + bytes);
    Book(replicas_, reduced, costs_.Average(id), "replicas", layout_[id].name);
  }

  void Pass(bool first, bool last) {
    const Trace& trace = request_.trace();
    if (layout_.gathers() && !kept_.empty() && layout_.units()[0].root) Bring(0);
    Follow(orders_[0]);
    bool backward = false;
    for (const Trace::Event& event : trace.events()) {
      Compute(event.seconds());
      const auto id = static_cast<ParamId>(event.param());
      if (event.kind() == Trace::Event::GRADIENT) {
        Reduce(id, first, last);
      } else if (event.kind() == Trace::Event::BACKWARD) {
        if (!std::exchange(backward, true)) Follow(orders_[1]);
      } else if (IsGathered(layout_, id)) {
        Use(layout_[id].unit);
      }
    }
    Compute(trace.last_seconds());
    const int64_t bytes = std::min(placement_.offloaded_activations, trace.movable_bytes());
    const Tier tier = request_.options().planner().offload_activations().tier();
    WaitUntil(Move(compute_.free, 2 * bytes, tier, "activations"));
  }

  void Update() {
    WaitUntil(std::max({link_.free, replicas_.free, tiers_.free}));
    double seconds = 0;
    for (const ParamId id : trained_.Ids()) {
      const Costs::Update update =
          costs_.UpdateIn(id, placement_.state[id], placement_.weights[id]);
      seconds += update.seconds;
      Count(update.host_bytes, Tier::HOST);
      Count(update.disk_bytes, Tier::DISK);
    }
    Work(seconds, "update");
    for (const ParamId id : trained_.Ids()) {
      if (layout_[id].sharded || layout_.owners(id) == 1) continue;
      CountGather(id, Turn::kFirst);
      WaitUntil(Book(link_, compute_.free, costs_.Publish(id), "gather", layout_[id].name));
    }
  }

  const PlanRequest& request_;
  const Layout& layout_;
  const Costs& costs_;
  const Placement& placement_;
  const bool with_timeline_;
  const std::array<std::vector<int>, 2> orders_;
  const int64_t ahead_;
  PrefetchWindow window_{{}, 0, {}};
  int last_ = -1;
  std::vector<bool> kept_;
  std::vector<bool> in_place_;
  ParamSet trained_;
  ParamSet averaged_;
  std::vector<double> ready_;
  Lane compute_;
  Lane link_;     // The shard groups'.
  Lane gathers_;  // The stream, on which gathers of any link follow each other.
  Lane replicas_;
  Lane tiers_;
  int64_t repeats_ = 1;
  Forecast result_;
};

}  // namespace

std::array<std::vector<int>, 2> UnitOrders(const Trace& trace, const Layout& layout) {
  std::array<std::vector<int>, 2> orders;
  std::vector<int>* order = &orders.front();
  for (const Trace::Event& event : trace.events()) {
    const auto id = static_cast<ParamId>(event.param());
    if (event.kind() == Trace::Event::BACKWARD) order = &orders.back();
    if (event.kind() != Trace::Event::USE || !IsGathered(layout, id)) continue;
    const int unit = layout[id].unit;
    const bool again = !order->empty() && order->back() == unit;
    if (!again && !layout.units()[unit].root) order->push_back(unit);
  }
  return orders;
}

Forecast Simulate(const PlanRequest& request, const Layout& layout, const Costs& costs,
                  const Placement& placement, bool with_timeline) {
  return Simulation(request, layout, costs, placement, with_timeline).Run();
}

}  // namespace shardline
