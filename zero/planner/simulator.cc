#include "zero/planner/simulator.h"

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include "zero/planner/prefetch_window.h"

namespace shardline {
namespace {

constexpr int kMostDrawnPasses = 16;

class Simulation {
 public:
  Simulation(const PlanRequest& request, const Layout& layout, const Costs& costs,
             const Placement& placement, bool with_timeline)
      : request_(request),
        layout_(layout),
        costs_(costs),
        placement_(placement),
        with_timeline_(with_timeline),
        window_(layout),
        in_place_(layout.size()),
        trained_(layout.size()),
        ready_(layout.size()) {
    std::vector<ParamId> order;
    for (const Trace::Event& event : request.trace().events()) {
      const auto id = static_cast<ParamId>(event.param());
      if (event.kind() == Trace::Event::USE && IsGathered(id)) order.push_back(id);
    }
    window_.SetOrder(std::move(order), placement.prefetch, placement.kept);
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

  bool IsGathered(ParamId id) const { return layout_[id].sharded && layout_.gathers(); }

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

  double Gather(double earliest, ParamId id) {
    result_.set_gathered_bytes(result_.gathered_bytes() + repeats_ * costs_.GatherBytes(id));
    return Book(link_, earliest, costs_.Gather(id), "gather", layout_[id].name);
  }

  void Bring(ParamId id) {
    if (in_place_.Has(id)) return;
    in_place_.Add(id);
    const Param& param = layout_[id];
    ready_[id] =
        Gather(Move(compute_.free, param.shard_bytes(), placement_.weights[id], param.name), id);
  }

  void Drop(ParamId id) {
    if (!placement_.kept.Has(id) && !window_.Contains(id)) in_place_.Remove(id);
  }

  void Use(ParamId id) {
    const std::vector<ParamId> passed = window_.Use(id);
    for (const ParamId other : passed) {
      if (other != id) Drop(other);
    }
    Bring(id);
    for (auto next = window_.Next(); next.has_value(); next = window_.Next()) {
      Bring(*next);
      window_.Extend();
    }
    WaitUntil(ready_[id]);
    Drop(id);
  }

  void Reduce(ParamId id, bool first, bool last) {
    trained_.Add(id);
    const bool summed = !layout_.alone() && costs_.passes() > 1 &&
                        (!layout_.reduces_every_pass() || placement_.deferred.Has(id));
    if (summed || layout_.alone()) Work(costs_.AddLocally(id), "add");
    if (summed && !last) return;
    if (!layout_.alone()) Work(costs_.Pack(id), "pack");
    result_.set_reduced_bytes(result_.reduced_bytes() + repeats_ * costs_.ReduceBytes(id, summed));
    const std::string& name = layout_[id].name;
    const double reduced = Book(link_, compute_.free, costs_.Reduce(id, summed), "reduce", name);
    const int trips = first || summed ? 1 : 2;
    const double saved =
        Move(reduced, trips * costs_.GradientBytes(id), placement_.state[id], name);
    WaitUntil(saved - costs_.Backlog());
  }

  void Pass(bool first, bool last) {
    const Trace& trace = request_.trace();
    for (const ParamId id : window_.Rewind()) Drop(id);
    for (const Trace::Event& event : trace.events()) {
      Compute(event.seconds());
      const auto id = static_cast<ParamId>(event.param());
      if (event.kind() == Trace::Event::GRADIENT) {
        Reduce(id, first, last);
      } else if (IsGathered(id)) {
        Use(id);
      }
    }
    Compute(trace.last_seconds());
    const int64_t bytes = std::min(placement_.offloaded_activations, trace.movable_bytes());
    const Tier tier = request_.options().planner().offload_activations().tier();
    WaitUntil(Move(compute_.free, 2 * bytes, tier, "activations"));
  }

  void Update() {
    WaitUntil(std::max(link_.free, tiers_.free));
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
      if (!layout_[id].sharded) WaitUntil(Gather(compute_.free, id));
    }
  }

  const PlanRequest& request_;
  const Layout& layout_;
  const Costs& costs_;
  const Placement& placement_;
  const bool with_timeline_;
  PrefetchWindow window_;
  ParamSet in_place_;
  ParamSet trained_;
  PerParam<double> ready_;
  Lane compute_;
  Lane link_;
  Lane tiers_;
  int64_t repeats_ = 1;
  Forecast result_;
};

}  // namespace

Forecast Simulate(const PlanRequest& request, const Layout& layout, const Costs& costs,
                  const Placement& placement, bool with_timeline) {
  return Simulation(request, layout, costs, placement, with_timeline).Run();
}

}  // namespace shardline
