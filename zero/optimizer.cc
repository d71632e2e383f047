#include "zero/optimizer.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "comm/exchange.h"
#include "core/fingerprint.h"
#include "core/status_macros.h"

namespace shardline {
namespace {

constexpr auto kShard = BufferTable::Extent::kShard;
constexpr auto kFloat32 = BufferTable::Precision::kFloat32;

bool HasSecondMoment(const Hyperparameters& hyper) { return hyper.algorithm != Algorithm::kSgd; }
bool HasFirstMoment(const Hyperparameters& hyper) {
  return HasSecondMoment(hyper) || hyper.momentum != 0;
}

StepRules Rules(const EngineOptions& options) {
  const LossScaleOptions& scale = options.loss_scale();
  return {.max_norm = options.max_norm(),
          .dynamic_scale = scale.dynamic(),
          .min_scale = scale.minimum(),
          .growth_window = scale.window(),
          .hysteresis = scale.hysteresis(),
          .consecutive_hysteresis = scale.consecutive_hysteresis()};
}

template <typename... Value>
void AppendAll(std::vector<double>& to, Value... values) {
  (to.push_back(static_cast<double>(values)), ...);
}

}  // namespace

Optimizer::Optimizer(const Context& context)
    : context_(context),
      masters_(context, Holding::kOptimizerState, "master weights", kShard, kFloat32),
      first_moments_(context, Holding::kOptimizerState, "first moments", kShard, kFloat32),
      second_moments_(context, Holding::kOptimizerState, "second moments", kShard, kFloat32) {}

absl::StatusOr<std::unique_ptr<Optimizer>> Optimizer::Create(const Context& context) {
  auto optimizer = absl::WrapUnique(new Optimizer(context));
  const auto allocate = [&](size_t bytes) {
    return context.ledger.Allocate(Holding::kOptimizerState, static_cast<int64_t>(bytes),
                                   "the optimizer's counters");
  };
  SHARDLINE_ASSIGN_OR_RETURN(optimizer->steps_, allocate(context.layout.size() * sizeof(int64_t)));
  SHARDLINE_ASSIGN_OR_RETURN(optimizer->squares_,
                             allocate((context.layout.owners() + 1) * sizeof(double)));
  SHARDLINE_ASSIGN_OR_RETURN(optimizer->state_, allocate(sizeof(StepState)));
  SHARDLINE_ASSIGN_OR_RETURN(optimizer->host_state_,
                             context.device.AllocatePinned(sizeof(StepState), "the step's result"));

  const LossScaleOptions& scale = context.options.loss_scale();
  const StepState initial{.loss_scale = scale.initial() > 0 ? scale.initial() : 1,
                          .hysteresis = scale.hysteresis()};
  context.kernels.Fill(context.compute, optimizer->steps_.data(), 0, optimizer->steps_.size());
  context.kernels.Copy(context.compute, &initial, optimizer->state_.data(), sizeof(initial));
  SHARDLINE_RETURN_IF_ERROR(context.compute.Synchronize());
  return optimizer;
}

absl::Status Optimizer::CheckAgreement(std::span<const ParamGroup> groups) const {
  std::vector<double> values;
  for (const auto& [h, params] : groups) {
    AppendAll(values, h.algorithm, h.learning_rate, h.weight_decay, h.maximize, h.beta1, h.beta2,
              h.epsilon, h.bias_correction, h.momentum, h.dampening, h.nesterov, params.size());
    for (const ParamId id : params) AppendAll(values, id);
  }
  SHARDLINE_ASSIGN_OR_RETURN(const int dissenter,
                             FirstDissenter(*context_.group.control, "the comparison of optimizers",
                                            Fingerprint(std::as_bytes(std::span(values)))));
  if (dissenter == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the learning rate, another optimizer setting or the parameter groups of rank ",
                   dissenter, " differ from those of rank 0"));
}

absl::Status Optimizer::EnsureState(const Hyperparameters& hyper, std::span<const ParamId> ids) {
  // A new master is zero, which the update takes for a weight that was written: see RefreshJob.
  std::vector<ParamId> narrow;
  std::ranges::copy_if(ids, std::back_inserter(narrow),
                       [&](ParamId id) { return context_.layout[id].dtype != DType::kFloat32; });
  SHARDLINE_RETURN_IF_ERROR(masters_.Ensure(narrow));
  if (HasFirstMoment(hyper)) SHARDLINE_RETURN_IF_ERROR(first_moments_.Ensure(ids));
  return HasSecondMoment(hyper) ? second_moments_.Ensure(ids) : absl::OkStatus();
}

void Optimizer::Decide(const GradientShards& gradients) {
  const Layout& layout = context_.layout;
  auto* squares = squares_.as<double>();
  double* own = squares + layout.owner();
  double* total = squares + layout.owners();
  context_.kernels.Total(context_.reduce, gradients.squares(), std::ssize(layout.ids()), own);
  if (layout.owners() > 1) {
    context_.group.reduce->Launch(context_.reduce, {.kind = Collective::Kind::kAllGather,
                                                    .label = "the gradient norm",
                                                    .send = own,
                                                    .receive = squares,
                                                    .bytes = sizeof(double)});
  }
  context_.kernels.Total(context_.reduce, squares, layout.owners(), total);
  context_.kernels.Decide(context_.reduce, total, Rules(context_.options), state_.as<StepState>());
}

absl::StatusOr<StepState> Optimizer::Step(std::span<const ParamGroup> groups,
                                          const ParamSet& present, const GradientShards& gradients,
                                          Weights& weights) {
  std::vector<ParamId> updated;
  std::vector<UpdateJob> jobs;
  for (const auto& [hyper, params] : groups) {
    std::vector<ParamId> ids = params;
    std::erase_if(ids, [&](ParamId id) { return !present.Has(id); });
    SHARDLINE_RETURN_IF_ERROR(EnsureState(hyper, ids));
    for (const ParamId id : ids) {
      updated.push_back(id);
      jobs.push_back(
          {.hyper = hyper,
           .gradient = gradients[id].as<float>(),
           .weight = weights.Shard(id),
           .master = masters_[id].as<float>(),
           .first_moment = HasFirstMoment(hyper) ? first_moments_[id].as<float>() : nullptr,
           .second_moment = second_moments_[id].as<float>(),
           .steps = steps_.as<int64_t>() + static_cast<int>(id),
           .count = context_.layout.Owned(id)});
    }
  }

  // Once the norm is exchanged, no rank is reading any weight.
  weights.sharded().Rewind();
  context_.reduce.WaitFor(context_.compute);
  context_.reduce.WaitFor(context_.gather);
  Decide(gradients);
  context_.copy.WaitFor(context_.reduce);
  context_.kernels.Copy(context_.copy, state_.data(), host_state_.data(), sizeof(StepState));
  const EventPtr decided = context_.copy.Record();
  weights.CommitWrites();
  context_.kernels.Update(context_.reduce, std::move(jobs), state_.as<StepState>());
  weights.Publish(updated);

  // The host goes on to the next forward pass while a GPU is still updating.
  SHARDLINE_RETURN_IF_ERROR(decided->Synchronize());
  SHARDLINE_RETURN_IF_ERROR(context_.compute.status());
  return *host_state_.as<StepState>();
}

absl::StatusOr<Buffer> Optimizer::Shard(ParamId id, State state, const Weights& weights) {
  BufferTable& moments = state == State::kFirstMoment ? first_moments_ : second_moments_;
  BufferTable& table = state == State::kMaster ? masters_ : moments;
  if (state == State::kMaster && context_.layout[id].dtype == DType::kFloat32) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", context_.layout[id].name, "' is in fp32 and has no separate master"));
  }
  SHARDLINE_RETURN_IF_ERROR(table.Ensure({&id, 1}));
  if (state == State::kMaster) {
    context_.kernels.Refresh(context_.compute, {weights.WrittenShard(id), table[id].as<float>(),
                                                context_.layout.Owned(id)});
  }
  return table[id];
}

absl::StatusOr<int64_t> Optimizer::Steps(ParamId id) const {
  int64_t steps = 0;
  context_.kernels.Copy(context_.compute, steps_.as<int64_t>() + static_cast<int>(id), &steps,
                        sizeof(steps));
  SHARDLINE_RETURN_IF_ERROR(context_.compute.Synchronize());
  return steps;
}

absl::Status Optimizer::SetSteps(ParamId id, int64_t steps) {
  if (steps < 0) return absl::InvalidArgumentError("a step count cannot be negative");
  context_.kernels.Copy(context_.compute, &steps, steps_.as<int64_t>() + static_cast<int>(id),
                        sizeof(steps));
  return context_.compute.Synchronize();
}

}  // namespace shardline
