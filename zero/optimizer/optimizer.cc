#include "zero/optimizer/optimizer.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "comm/collective/exchange.h"
#include "core/base/fingerprint.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

StepRules Rules(const EngineOptions& options, const Layout& layout, bool clips) {
  const int summed =
      layout.reproducible() ? std::max(options.passes(), 1) * layout.world_size() : 1;
  const LossScaleOptions& scale = options.loss_scale();
  return {.max_norm = clips ? options.max_norm() : 0,
          .dynamic_scale = scale.dynamic(),
          .min_scale = scale.minimum(),
          .growth_window = scale.window(),
          .hysteresis = scale.hysteresis(),
          .consecutive_hysteresis = scale.consecutive_hysteresis(),
          .divisor = static_cast<double>(summed)};
}

template <typename... Value>
void AppendAll(std::vector<double>& to, Value... values) {
  (to.push_back(static_cast<double>(values)), ...);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Optimizer>> Optimizer::Create(const Context& context) {
  auto optimizer = absl::WrapUnique(new Optimizer(context));
  const auto allocate = [&](size_t bytes) {
    return context.ledger.Allocate(MemoryCategory::kOptimizerState, static_cast<int64_t>(bytes),
                                   "the optimizer's counters");
  };
  SHARDLINE_RETURN_IF_ERROR(optimizer->arrays_.Allocate());
  const int terms = GradientShards::terms(context.layout);
  SHARDLINE_ASSIGN_OR_RETURN(
      optimizer->squares_, allocate(((context.layout.owners() + 1) * terms + 1) * sizeof(double)));
  SHARDLINE_ASSIGN_OR_RETURN(optimizer->state_, allocate(2 * sizeof(StepState)));
  SHARDLINE_ASSIGN_OR_RETURN(
      optimizer->host_state_,
      context.device.AllocatePinned(2 * sizeof(StepState), "the step's result"));
  if (context.layout.offloads()) {
    SHARDLINE_ASSIGN_OR_RETURN(optimizer->host_update_, HostUpdate::Create(context));
  }

  const LossScaleOptions& scale = context.options.loss_scale();
  SHARDLINE_RETURN_IF_ERROR(optimizer->SetStepState(
      {.loss_scale = scale.initial() > 0 ? scale.initial() : 1, .hysteresis = scale.hysteresis()}));
  return optimizer;
}

absl::Status Optimizer::SetStepState(const StepState& state) {
  *host_state_.as<StepState>() = state;
  context_.kernels.Copy(context_.compute, host_state_.data(), state_.data(), sizeof(state));
  return context_.compute.Synchronize();
}

absl::Status Optimizer::CheckAgreement(std::span<const ParamGroup> groups) const {
  std::vector<double> values;
  for (const auto& [h, params] : groups) {
    AppendAll(values, h.algorithm, h.learning_rate, h.weight_decay, h.maximize, h.beta1, h.beta2,
              h.epsilon, h.bias_correction, h.momentum, h.dampening, h.nesterov, params.size());
    for (const ParamId id : params) AppendAll(values, id);
  }
  Channel& control = *context_.group.control;
  SHARDLINE_ASSIGN_OR_RETURN(const int differing,
                             FirstDifferingRank(control, "the comparison of optimizers",
                                                Fingerprint(std::as_bytes(std::span(values)))));
  if (differing == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "the learning rate, another optimizer setting or the parameter groups of rank ",
      control.job_rank(differing), " differ from those of rank ", control.job_rank(0)));
}

// 1. The reduce stream waits until all gradient sums are at rest, and adds up this rank's squares.
// 2. The owners all-gather their sums. Every rank adds the same numbers in the same order, so all
//    reach the same decision without a broadcast.
// 3. A kernel turns the total into the decision, in `state`.
// 4. The copy stream takes that to the host, so that an update on the reduce stream need not queue
//    behind the copy.
EventPtr Optimizer::Decide(const GradientShards& gradients, const Buffer& state,
                           const Buffer& on_host) {
  gradients.Finish(context_.reduce);
  const Layout& layout = context_.layout;
  const int64_t terms = GradientShards::terms(layout);
  const auto add_up = [&](const double* rows, int64_t count, double* sums) {
    for (int term = 0; term < terms; ++term) {
      context_.kernels.Total(context_.reduce, rows + term, count, terms, sums + term);
    }
  };
  auto* squares = squares_.as<double>();
  double* own = squares + layout.owner() * terms;
  double* sums = squares + layout.owners() * terms;
  double* total = terms == 1 ? sums : sums + terms;
  add_up(gradients.squares(), std::ssize(layout.ids()), own);
  if (layout.owners() > 1) {
    context_.group.reduce->Launch(context_.reduce, {.kind = Collective::Kind::kAllGather,
                                                    .label = "the gradient norm",
                                                    .send = own,
                                                    .receive = squares,
                                                    .bytes = terms * int64_t{sizeof(double)}});
  }
  add_up(squares, layout.owners(), sums);
  if (terms > 1) context_.kernels.Total(context_.reduce, sums, terms, 1, total);
  context_.kernels.Decide(context_.reduce, total, Rules(context_.options, layout, clips_),
                          state.as<StepState>());
  context_.copy.WaitFor(context_.reduce);
  context_.kernels.Copy(context_.copy, state.data(), on_host.data(), sizeof(StepState));
  return context_.copy.Record();
}

absl::StatusOr<StepState> Optimizer::Preview(const GradientShards& gradients) {
  const auto second = [](const Buffer& pair) {
    return pair.Slice(sizeof(StepState), sizeof(StepState));
  };
  context_.reduce.WaitFor(context_.compute);
  context_.reduce.WaitFor(context_.gather);
  context_.kernels.Copy(context_.reduce, state_.data(), second(state_).data(), sizeof(StepState));
  SHARDLINE_RETURN_IF_ERROR(Decide(gradients, second(state_), second(host_state_))->Synchronize());
  context_.compute.WaitFor(context_.reduce);
  return *second(host_state_).as<StepState>();
}

// 1. Create the state that the updated parameters lack, and drop the gathered copies of their
//    weights, which are about to be stale.
// 2. The reduce stream waits for the compute and gather streams, which may still be reading
//    weights.
// 3. Decide, on the reduce stream. Its all-gather is also a barrier: every owner enters it after
//    step 2, so once it ends no rank is reading a weight, and shards in shared memory may change.
// 4. Store the caller's waiting writes, so that the update starts from the written values.
// 5. Without offload, queue the update and Weights::Publish before the host knows the decision. The
//    kernel reads the decision on the device, so the device does not idle while it travels.
// 6. The host waits for the decision alone. It can queue the next forward pass during the update,
//    because Publish has ordered the compute stream after that.
// 7. With offload, the host's kernels need the decision, so UpdateInTiers can start only now.
absl::StatusOr<StepState> Optimizer::Step(std::span<const ParamGroup> groups,
                                          const ParamSet& present, const GradientShards& gradients,
                                          Weights& weights, std::span<const ParamId> uses) {
  std::vector<Update> updates;
  std::vector<ParamId> updated;
  for (const auto& [hyper, params] : groups) {
    std::vector<ParamId> ids = params;
    std::erase_if(ids, [&](ParamId id) { return !present.Has(id); });
    SHARDLINE_RETURN_IF_ERROR(arrays_.Ensure(hyper, ids));
    for (const ParamId id : ids) updates.push_back({id, &hyper});
    updated.insert(updated.end(), ids.begin(), ids.end());
  }

  weights.sharded().Rewind();
  weights.sharded().Invalidate(updated);
  context_.reduce.WaitFor(context_.compute);
  context_.reduce.WaitFor(context_.gather);
  const EventPtr decided = Decide(gradients, state_, host_state_);
  weights.CommitWrites();
  if (host_update_ == nullptr) {
    UpdateOnDevice(updates, gradients, weights, arrays_.steps({}));
    weights.Publish(updated);
  }
  SHARDLINE_RETURN_IF_ERROR(decided->Synchronize());
  if (host_update_ != nullptr) UpdateInTiers(std::move(updates), gradients, weights, uses);
  SHARDLINE_RETURN_IF_ERROR(context_.compute.status());
  return *host_state_.as<StepState>();
}

HostUpdate::Job Optimizer::MakeJob(const Update& update, const GradientShards& gradients,
                                   const Weights& weights) const {
  const auto& [id, hyper] = update;
  return {
      .hyper = *hyper,
      .dtype = context_.layout[id].dtype,
      .moment_dtype = context_.layout[id].moment_dtype,
      .count = context_.layout.Owned(id),
      .arrays = {gradients[id], weights.Shard(id), arrays_.ForUpdate(*hyper, id, State::kMaster),
                 arrays_.ForUpdate(*hyper, id, State::kFirstMoment),
                 arrays_.ForUpdate(*hyper, id, State::kSecondMoment)}};
}

void Optimizer::UpdateOnDevice(std::span<const Update> updates, const GradientShards& gradients,
                               const Weights& weights, int64_t* steps) {
  std::vector<UpdateJob> jobs;
  for (const Update& update : updates) {
    const HostUpdate::Job job = MakeJob(update, gradients, weights);
    HostUpdate::Addresses data;
    std::ranges::transform(job.arrays, data.begin(), &Location::data);
    jobs.push_back(job.At(data, job.count));
    jobs.back().steps = steps + static_cast<int>(update.id);
  }
  context_.kernels.Update(context_.reduce, std::move(jobs), state_.as<StepState>());
}

// 1. Order the updates: whole weights first, then sharded ones by their first use. A skipped step
//    has none, but still publishes, for the sake of the caller's writes.
// 2. Start the host's jobs after the reduce stream's work so far, which includes the barrier and
//    the writes of Step. Parameters with all arrays on the device are updated there meanwhile.
// 3. The reduce stream waits for the host's last whole weight, and publishes those and the
//    device's.
// 4. The host's sharded weights are published later: each gather waits for its own weight's update.
void Optimizer::UpdateInTiers(std::vector<Update> updates, const GradientShards& gradients,
                              Weights& weights, std::span<const ParamId> uses) {
  const Layout& layout = context_.layout;
  const StepState& state = *host_state_.as<StepState>();
  if (state.skipped != 0) updates.clear();

  // Whole weights come first, because nothing can wait for them once the step has returned.
  PerParam<size_t> first_use(layout.size(), uses.size());
  for (size_t i = uses.size(); i-- > 0;) first_use[uses[i]] = i;
  std::ranges::sort(updates, {}, [&](const Update& update) {
    return std::tuple(layout[update.id].sharded, first_use[update.id], update.id);
  });
  std::vector<Update> on_device;
  std::vector<HostUpdate::Job> jobs;
  std::vector<ParamId> ready;  // When the step returns.
  std::vector<ParamId> later;
  const EventPtr start = context_.reduce.Record();
  int64_t* steps = arrays_.UploadSteps(context_.reduce);
  for (const Update& update : updates) {
    HostUpdate::Job job = MakeJob(update, gradients, weights);
    job.steps = *arrays_.steps(update.id);
    if (job.arrays[HostUpdate::kFirstMoment]) ++*arrays_.steps(update.id);
    const bool resident = std::ranges::all_of(
        job.arrays, [](const Location& array) { return !array || array.tier == Tier::DEVICE; });
    (resident || !layout[update.id].sharded ? ready : later).push_back(update.id);
    resident ? on_device.push_back(update) : jobs.push_back(job);
  }

  const std::vector<EventPtr> ends = host_update_->Start(jobs, state, start);
  UpdateOnDevice(on_device, gradients, weights, steps);
  const size_t whole = jobs.size() - later.size();
  if (whole > 0) context_.reduce.Wait(ends[whole - 1]);
  weights.Publish(ready);
  unfinished_ = weights.PublishLater(later, std::span(ends).subspan(whole));
}

absl::Status Optimizer::Finish() {
  if (unfinished_ == nullptr) return absl::OkStatus();
  const EventPtr end = std::exchange(unfinished_, nullptr);
  context_.compute.Wait(end);
  return end->Synchronize();
}

void Optimizer::Cancel() {
  if (host_update_ != nullptr) host_update_->Cancel();
}

}  // namespace shardline
