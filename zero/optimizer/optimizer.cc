#include "zero/optimizer/optimizer.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <tuple>
#include <utility>

#include "absl/memory/memory.h"
#include "comm/collective/exchange.h"
#include "core/base/fingerprint.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

constexpr int64_t kWordBytes = sizeof(double);

StepState* Second(const Buffer& pair) { return pair.as<StepState>() + 1; }

StepRules Rules(const EngineOptions& options, const Layout& layout, bool clips, double factor,
                int passes) {
  const int summed = layout.reproducible() ? std::max(passes, 1) * layout.divisor() : 1;
  const LossScaleOptions& scale = options.loss_scale();
  return {.max_norm = clips ? options.max_norm() : 0,
          .dynamic_scale = scale.dynamic(),
          .min_scale = scale.minimum(),
          .growth_window = scale.window(),
          .hysteresis = scale.hysteresis(),
          .consecutive_hysteresis = scale.consecutive_hysteresis(),
          .divisor = summed / factor};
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
  const int64_t rows = context.layout.world_size() * optimizer->row_words();
  SHARDLINE_ASSIGN_OR_RETURN(optimizer->rows_, allocate((rows + terms + 1) * sizeof(double)));
  SHARDLINE_ASSIGN_OR_RETURN(
      optimizer->host_rows_,
      context.device.AllocatePinned((rows + terms) * kWordBytes, "the ranks' reports"));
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

uint64_t Optimizer::DigestOf(std::span<const ParamGroup> groups) {
  std::vector<double> values;
  for (const auto& [h, params] : groups) {
    AppendAll(values, h.algorithm, h.learning_rate, h.weight_decay, h.maximize, h.beta1, h.beta2,
              h.epsilon, h.bias_correction, h.momentum, h.dampening, h.nesterov, h.zero_sign,
              params.size());
    for (const ParamId id : params) AppendAll(values, id);
  }
  return Fingerprint(std::as_bytes(std::span(values)));
}

// 1. The reduce stream waits for the compute and gather streams, which may still be reading
//    weights, and until all gradient sums are at rest. It adds up this rank's squares, but for
//    those of shards that an earlier rank has too.
// 2. The ranks all-gather their sums and reports. That is also a barrier: once it ends no rank is
//    reading a weight, and shards in shared memory may change.
// 3. Every rank adds the ranks' sums in the same order, so all reach the same decision without a
//    broadcast. A kernel makes it, in a copy of the state.
// 4. The host waits for the decision and the reports.
// 5. A duplicate's gradient may overflow where the copy that counts does not. It then takes the
//    place of the sum, and the ranks decide again.
absl::StatusOr<Optimizer::Decision> Optimizer::Decide(const GradientShards& gradients,
                                                      const Report& report) {
  const Layout& layout = context_.layout;
  Stream& stream = context_.reduce;
  Kernels& kernels = context_.kernels;
  stream.WaitFor(context_.compute);
  stream.WaitFor(context_.gather);
  gradients.Finish(stream);
  const int64_t terms = GradientShards::terms(layout);
  const auto add_up = [&](const double* rows, int64_t count, int64_t stride, double* sums) {
    for (int term = 0; term < terms; ++term)
      kernels.Total(stream, rows + term, count, stride, sums + term);
  };
  auto* rows = rows_.as<double>();
  double* own = rows + layout.rank() * row_words();
  add_up(gradients.squares(), gradients.counted(), terms, own);
  kernels.Total(stream, gradients.squares() + gradients.counted() * terms,
                (std::ssize(layout.ids()) - gradients.counted()) * terms, 1, own + row_words() - 1);
  std::memcpy(host_rows_.data(), report.data(), sizeof(report));
  kernels.Copy(stream, host_rows_.data(), own + terms, sizeof(report));
  if (layout.world_size() > 1) {
    context_.group.reduce->Launch(stream, {.kind = Collective::Kind::kAllGather,
                                           .label = "the gradient norm",
                                           .send = own,
                                           .receive = rows,
                                           .bytes = row_words() * kWordBytes});
  }
  add_up(rows, layout.world_size(), row_words(), sums());
  SHARDLINE_RETURN_IF_ERROR(DecideFromSums());
  for (int rank = 1; rank <= layout.world_size() && Second(host_state_)->skipped == 0; ++rank) {
    const int64_t uncounted = rank * row_words() - 1;
    if (std::isfinite(host_rows_.as<double>()[uncounted])) continue;
    kernels.Copy(stream, rows + uncounted, sums(), kWordBytes);
    SHARDLINE_RETURN_IF_ERROR(DecideFromSums());
  }

  Decision decision = {*Second(host_state_), std::vector<Report>(layout.world_size())};
  for (int rank = 0; rank < layout.world_size(); ++rank) {
    const char* words = host_rows_.data() + (rank * row_words() + terms) * kWordBytes;
    std::memcpy(decision.reports[rank].data(), words, sizeof(Report));
  }
  return decision;
}

absl::Status Optimizer::DecideFromSums() {
  Stream& stream = context_.reduce;
  Kernels& kernels = context_.kernels;
  const int64_t terms = GradientShards::terms(context_.layout);
  double* total = terms == 1 ? sums() : sums() + terms;
  if (terms > 1) kernels.Total(stream, sums(), terms, 1, total);
  kernels.Copy(stream, state_.data(), Second(state_), sizeof(StepState));
  kernels.Decide(stream, total,
                 Rules(context_.options, context_.layout, clips_, gradient_factor_, passes_),
                 Second(state_));
  kernels.Copy(stream, Second(state_), Second(host_state_), sizeof(StepState));
  kernels.Copy(stream, rows_.data(), host_rows_.data(), host_rows_.size());
  SHARDLINE_RETURN_IF_ERROR(stream.Synchronize());
  context_.compute.WaitFor(stream);
  return absl::OkStatus();
}

// The host has this part's sum already, so the parts exchange theirs on the host. Each may have put
// off another factor, which travels along.
absl::StatusOr<StepState> Optimizer::DecideWithOtherParts(const std::string& label) {
  if (context_.group.everyone == nullptr) return *Second(host_state_);
  const int64_t ranks = context_.layout.world_size();
  const std::span<double> terms(host_rows_.as<double>() + ranks * row_words(),
                                GradientShards::terms(context_.layout));
  std::vector<double> own(terms.begin(), terms.end());
  own.push_back(gradient_factor_);
  SHARDLINE_ASSIGN_OR_RETURN(const std::vector<double> all,
                             Exchange<double>(*context_.group.everyone, label, own));
  std::ranges::fill(terms, 0);
  for (size_t first = 0; first < all.size(); first += ranks * own.size()) {
    const double factor = all[first + terms.size()] / gradient_factor_;
    for (size_t i = 0; i < terms.size(); ++i) terms[i] += all[first + i] * factor * factor;
  }
  context_.kernels.Copy(context_.reduce, terms.data(), sums(),
                        static_cast<int64_t>(terms.size_bytes()));
  SHARDLINE_RETURN_IF_ERROR(DecideFromSums());
  return *Second(host_state_);
}

// 1. Create the state that the updated parameters lack, and drop the gathered copies of their
//    weights, which are about to be stale.
// 2. The reduce stream waits for that work. It makes the decision the state, and stores the
//    caller's waiting writes, so that the update starts from the written values.
// 3. It updates and publishes. The host can queue the next forward pass meanwhile, because Publish
//    has ordered the compute stream after that.
absl::Status Optimizer::Apply(std::span<const ParamGroup> groups, const ParamSet& present,
                              const GradientShards& gradients, Weights& weights,
                              std::span<const ParamId> uses) {
  std::vector<Update> updates;
  std::vector<ParamId> updated;
  for (const auto& [hyper, params] : groups) {
    std::vector<ParamId> ids = params;
    std::erase_if(ids, [&](ParamId id) { return !present.Has(id); });
    SHARDLINE_RETURN_IF_ERROR(arrays_.Ensure(hyper, ids));
    for (const ParamId id : ids) updates.push_back({id, &hyper});
    updated.insert(updated.end(), ids.begin(), ids.end());
  }

  weights.sharded().Invalidate(updated);
  context_.reduce.WaitFor(context_.compute);
  context_.reduce.WaitFor(context_.gather);
  *host_state_.as<StepState>() = *Second(host_state_);
  context_.kernels.Copy(context_.reduce, Second(state_), state_.data(), sizeof(StepState));
  weights.CommitWrites();
  if (host_update_ == nullptr) {
    UpdateOnDevice(updates, gradients, weights, arrays_.steps({}));
    weights.Publish(updated);
  } else {
    UpdateInTiers(std::move(updates), gradients, weights, uses);
  }
  return context_.compute.status();
}

HostUpdate::Job Optimizer::MakeJob(const Update& update, const GradientShards& gradients,
                                   const Weights& weights) const {
  const auto& [id, hyper] = update;
  const Param& param = context_.layout[id];
  return {
      .hyper = *hyper,
      .dtypes = {param.gradient_dtype, param.dtype, DType::kFloat32, param.moment_dtypes[0],
                 param.moment_dtypes[1]},
      .first = context_.layout.owner(id) * param.shard_numel,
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
    jobs.push_back(job.At(data, 0, job.count));
    jobs.back().steps = steps + static_cast<int>(update.id);
  }
  const Ranges::Range range =
      context_.ranges.OnDevice(context_.reduce, [] { return std::string("update_shards"); });
  context_.kernels.Update(context_.reduce, std::move(jobs), state_.as<StepState>());
}

// 1. Order the updates: whole weights first, then sharded ones by their first use. A skipped step
//    has none, but still publishes, for the sake of the caller's writes.
// 2. Start the host's jobs after the reduce stream's work so far, which includes the barrier of
//    Decide and the writes of Apply. Parameters with all arrays on the device are updated there
//    meanwhile.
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
    if (job.counts_steps()) ++*arrays_.steps(update.id);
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
