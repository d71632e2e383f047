#include "zero/layout/placement.h"

namespace shardline {

Placement::Placement(const Layout& layout, int64_t prefetch)
    : prefetch(prefetch),
      kept(layout.size()),
      deferred(layout.size()),
      state(layout.size(), layout.state_tier()),
      weights(layout.size(), layout.weight_tier()) {}

Placement::Placement(const Layout& layout, const Plan& plan)
    : Placement(layout, plan.prefetch_size()) {
  for (const int32_t index : plan.kept()) kept.Add(static_cast<ParamId>(index));
  for (const int32_t index : plan.deferred()) deferred.Add(static_cast<ParamId>(index));
  for (int index = 0; index < plan.state_tiers_size(); ++index) {
    state.all()[index] = plan.state_tiers(index);
    weights.all()[index] = plan.weight_tiers(index);
  }
  offloaded_activations = plan.offloaded_activation_bytes();
}

void Placement::WriteTo(const Layout& layout, Plan& plan) const {
  plan.set_prefetch_size(prefetch);
  for (const ParamId id : layout.ids()) {
    if (kept.Has(id)) plan.add_kept(static_cast<int32_t>(id));
    if (deferred.Has(id)) plan.add_deferred(static_cast<int32_t>(id));
    plan.add_state_tiers(state[id]);
    plan.add_weight_tiers(layout[id].sharded ? weights[id] : Tier::DEVICE);
  }
  plan.set_offloaded_activation_bytes(offloaded_activations);
}

}  // namespace shardline
