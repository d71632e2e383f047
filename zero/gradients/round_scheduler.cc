#include "zero/gradients/round_scheduler.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"
#include "comm/collective/exchange.h"
#include "core/base/status_macros.h"

namespace shardline {

RoundScheduler::RoundScheduler(const Context& context, std::unique_ptr<GradientShards> shards)
    : context_(context),
      shards_(std::move(shards)),
      paced_(context.layout.gathers() && !context.layout.units().empty()),
      last_{{}, PerParam<ptrdiff_t>(context.layout.size(), -1)},
      earlier_(last_),
      deferred_(context.layout.size()),
      planned_{PerParam<Gradient>(context.layout.size())},
      late_{PerParam<Gradient>(context.layout.size())},
      local_sums_(context, MemoryCategory::kWholeGradients, "accumulated gradients",
                  BufferTable::Extent::kWhole, BufferTable::Precision::kFloat32),
      summed_locally_(context.layout.size()),
      arrived_(context.layout.size()),
      untaken_(context.layout.size()),
      present_(context.layout.size()) {}

void RoundScheduler::Fill(Schedule& schedule, std::span<const ParamId> order) const {
  schedule.rounds = MakeRounds(context_.layout, order, context_.sizes.max_width);
  std::ranges::fill(schedule.first_round.all(), -1);
  for (ptrdiff_t round = 0; round < std::ssize(schedule.rounds); ++round) {
    for (const Segment& segment : schedule.rounds[round].segments) {
      if (segment.begin == 0) schedule.first_round[segment.id] = round;
    }
  }
}

void RoundScheduler::SetDeferred(const ParamSet& deferred) {
  if (deferred != deferred_) local_sums_.Clear();
  deferred_ = deferred;
}

absl::Status RoundScheduler::SetOrder(std::span<const ParamId> order, const ParamSet& deferred) {
  SHARDLINE_RETURN_IF_ERROR(shards_->Ensure(order));
  if (context_.layout.alone()) return absl::OkStatus();
  SetDeferred(deferred);
  std::vector<ParamId> prompt(order.begin(), order.end());
  std::erase_if(prompt, [&](ParamId id) { return deferred.Has(id); });
  ++plans_;
  Fill(last_, order);
  Fill(earlier_, prompt);
  now_ = &last_;
  next_round_ = std::ssize(rounds());
  return local_sums_.Ensure(deferred.Ids());
}

absl::Status RoundScheduler::BeginPass(bool last, uint32_t step) {
  if (std::exchange(in_pass_, true)) return absl::OkStatus();
  settled_ = false;
  shards_->coder().BeginPass(step);
  const Layout& layout = context_.layout;
  reduces_ = coalesces_ ? layout.reproducible() : last || layout.reduces_every_pass();
  now_ = last || deferred_.empty() ? &last_ : &earlier_;
  if (!reduces_) {
    coalesced_ |= coalesces_;
    had_local_pass_ |= !layout.reduces_every_pass();
    next_round_ = std::ssize(rounds());
    return absl::OkStatus();
  }
  const auto narrow = [](const Round& round) { return round.dtype != DType::kFloat32; };
  if (!layout.reduces_every_pass() && std::ranges::any_of(rounds(), narrow)) {
    // Local sums travel in fp32, and ranks may have run different numbers of passes.
    SHARDLINE_ASSIGN_OR_RETURN(
        const int differing,
        FirstDifferingRank(*context_.group.control, "the start of a backward pass",
                           had_local_pass_ ? 1 : 0));
    had_local_pass_ |= differing != 0;
  }
  averages_ = last && ++last_passes_ >= expected_last_passes_;
  arrived_.Clear();
  next_round_ = 0;
  missing_.clear();
  // A parameter's later rounds are complete when its first is.
  for (const Round& round : rounds()) {
    missing_.push_back(round.segments.front().begin == 0 ? round.segments.size() : 0);
  }
  return absl::OkStatus();
}

absl::Status RoundScheduler::Add(ParamId id, const Buffer& gradient) {
  const Param& param = context_.layout[id];
  if (context_.layout.reproducible() && arrived_.Has(id)) {
    return absl::FailedPreconditionError(
        absl::StrCat("'", param.name,
                     "' got two gradients in one backward pass, which reproducible mode cannot "
                     "order. For activation checkpointing pass use_reentrant=False. With ",
                     context_.layout.NameOf("graph_passes"), ", add \"reduce\" to ",
                     context_.layout.NameOf("disabled_passes")));
  }
  arrived_.Add(id);
  untaken_.Add(id);
  const bool goes_now = reduces_ && (now_ == &last_ || !deferred_.Has(id));
  if (context_.layout.alone()) {
    SHARDLINE_RETURN_IF_ERROR(shards_->Ensure({&id, 1}));
    shards_->WriteLocally(id, {gradient.data(), param.dtype}, /*add=*/true);
  } else if (goes_now && !summed_locally_.Has(id)) {
    SHARDLINE_RETURN_IF_ERROR(AddToPool(id, {gradient, param.dtype}));
  } else {
    if (context_.layout.shards_lie_in_sums()) SHARDLINE_RETURN_IF_ERROR(shards_->Ensure({&id, 1}));
    if (!LocalSum(id)) SHARDLINE_RETURN_IF_ERROR(local_sums_.Ensure({&id, 1}));
    context_.kernels.Convert(context_.compute, {{.from = {gradient.data(), param.dtype},
                                                 .to = {LocalSum(id).data(), DType::kFloat32},
                                                 .count = param.numel,
                                                 .add = summed_locally_.Has(id)}});
    summed_locally_.Add(id);
    if (goes_now) SHARDLINE_RETURN_IF_ERROR(AddLocalSumsToPool({&id, 1}));
  }
  present_.Add(id);

  const bool one_order = context_.group.one_order;
  while (!(paced_ && one_order) && next_round_ < std::ssize(rounds())) {
    const bool can_go = missing_[next_round_] == 0 && (one_order || shards_->HasFreeBucket());
    if (!can_go && (paced_ || !IsOverfull(planned_.bytes))) break;
    SHARDLINE_RETURN_IF_ERROR(RunPlannedRound());
  }
  return context_.compute.status();
}

bool RoundScheduler::IsOverfull(int64_t bytes) const {
  // A round that went without a gradient would change the order of the sum.
  return !context_.layout.reproducible() && bytes > Sizes::kPoolBuckets * context_.bucket_bytes();
}

int64_t RoundScheduler::schedule_number() const {
  return reduces_ ? 2 * plans_ + (now_ == &last_ ? 0 : 1) : -1;
}

absl::Status RoundScheduler::RunUpTo(int64_t count) {
  count = std::min<int64_t>(count, std::ssize(rounds()));
  while (next_round_ < count) SHARDLINE_RETURN_IF_ERROR(RunPlannedRound());
  return absl::OkStatus();
}

// On the host, rounds also go by themselves as buckets come free. So there the backward pass is
// made to wait only for those that lag by more than the pool.
RoundPace::Demand RoundScheduler::demand(bool done) const {
  Demand demand = {0, next_round_};
  for (int64_t bytes = planned_.bytes; demand.ready < std::ssize(rounds()); ++demand.ready) {
    if (IsOverfull(bytes)) {
      demand.needed = demand.ready + 1;
    } else if (missing_[demand.ready] > 0 && !done) {
      break;
    }
    for (const Segment& segment : rounds()[demand.ready].segments) {
      if (IsLast(context_.layout, segment)) bytes -= planned_.gradients[segment.id].buffer.size();
    }
  }
  if (!context_.group.one_order) demand.ready -= Sizes::kPoolBuckets;
  return demand;
}

absl::Status RoundScheduler::AddToPool(ParamId id, Gradient gradient) {
  const bool in_time = now_->first_round[id] >= next_round_;
  Pool& pool = in_time ? planned_ : late_;
  Gradient& held = pool.gradients[id];
  if (!held.buffer) {
    if (in_time) --missing_[now_->first_round[id]];
    pool.bytes += gradient.buffer.size();
    peak_bytes_ = std::max(peak_bytes_, planned_.bytes + late_.bytes);
    held = std::move(gradient);
    return absl::OkStatus();
  }
  if (!held.owned) {
    SHARDLINE_ASSIGN_OR_RETURN(
        const Buffer copy,
        context_.ledger.Allocate(MemoryCategory::kWholeGradients, held.buffer.size(),
                                 "a gradient that came twice"));
    context_.kernels.Copy(context_.compute, held.buffer.data(), copy.data(), copy.size());
    held = {copy, held.dtype, /*owned=*/true};
  }
  context_.kernels.Convert(context_.compute, {{.from = gradient.elements(),
                                               .to = held.elements(),
                                               .count = context_.layout[id].numel,
                                               .add = true}});
  return absl::OkStatus();
}

Buffer RoundScheduler::LocalSum(ParamId id) const {
  const Buffer room = shards_->WholeArray(id);
  return room ? room : local_sums_[id];
}

absl::Status RoundScheduler::AddLocalSumsToPool(std::span<const ParamId> ids) {
  for (const ParamId id : ids) {
    summed_locally_.Remove(id);
    SHARDLINE_RETURN_IF_ERROR(AddToPool(id, {LocalSum(id), DType::kFloat32, /*owned=*/true}));
  }
  return absl::OkStatus();
}

absl::Status RoundScheduler::RunPlannedRound() {
  const Round& round = rounds()[next_round_];
  // The round writes its shards, so a sum around one cannot wait for its last gradient.
  for (const Segment& segment : round.segments) {
    if (summed_locally_.Has(segment.id) && shards_->WholeArray(segment.id)) {
      SHARDLINE_RETURN_IF_ERROR(AddLocalSumsToPool({&segment.id, 1}));
    }
  }
  ++next_round_;
  const auto is_sum = [&](const Segment& segment) { return deferred_.Has(segment.id); };
  RunRound(round, had_local_pass_ || std::ranges::any_of(round.segments, is_sum), planned_);
  return absl::OkStatus();
}

void RoundScheduler::RunRound(const Round& round, bool widen, Pool& pool) {
  const Gradient& first = pool.gradients[round.segments.front().id];
  shards_->Reduce(
      round, widen, averages_, [&](ParamId id) { return pool.gradients[id].elements(); },
      first.owned ? Buffer() : first.buffer);
  for (const Segment& segment : round.segments) {
    if (!IsLast(context_.layout, segment)) continue;
    pool.bytes -= std::exchange(pool.gradients[segment.id], {}).buffer.size();
  }
}

absl::Status RoundScheduler::EndPass() {
  if (!std::exchange(in_pass_, false) || !reduces_) return absl::OkStatus();
  if (now_ == &last_) SHARDLINE_RETURN_IF_ERROR(AddLocalSumsToPool(summed_locally_.Ids()));
  while (next_round_ < std::ssize(rounds())) SHARDLINE_RETURN_IF_ERROR(RunPlannedRound());
  SHARDLINE_RETURN_IF_ERROR(RunExtraRounds("the end of a backward pass"));
  settled_ = now_ == &last_ && shards_->Unaveraged(present_).empty();
  return absl::OkStatus();
}

absl::Status RoundScheduler::Flush() {
  SHARDLINE_RETURN_IF_ERROR(EndPass());
  SHARDLINE_RETURN_IF_ERROR(AddLocalSumsToPool(summed_locally_.Ids()));
  settled_ = averages_ = true;
  SHARDLINE_RETURN_IF_ERROR(RunExtraRounds("the end of an accumulation window"));
  shards_->AverageReplicas(shards_->Unaveraged(present_));
  return absl::OkStatus();
}

absl::Status RoundScheduler::RunExtraRounds(const char* label) {
  shards_->JoinReplicas();
  SHARDLINE_RETURN_IF_ERROR(context_.compute.status());
  ParamSet late(context_.layout.size());
  for (const ParamId id : context_.layout.ids()) {
    if (late_.gradients[id].buffer) late.Add(id);
  }
  const size_t words = late.words().size();
  std::vector<uint64_t> own(late.words().begin(), late.words().end());
  std::ranges::copy(present_.words(), std::back_inserter(own));
  std::ranges::copy(untaken_.words(), std::back_inserter(own));
  SHARDLINE_ASSIGN_OR_RETURN(const std::vector<uint64_t> all,
                             Exchange<uint64_t>(*context_.group.control, label, own));
  for (size_t first = 0; first < all.size(); first += own.size()) {
    for (size_t word = 0; word < words; ++word) {
      const uint64_t present = all[first + words + word];
      late.words()[word] |= all[first + word];
      untaken_.words()[word] |= all[first + 2 * words + word] | (present & ~present_.words()[word]);
      present_.words()[word] |= present;
    }
  }

  exchanged_ = true;
  const std::vector<ParamId> ids = late.Ids();
  had_extra_rounds_ |= !ids.empty();
  SHARDLINE_RETURN_IF_ERROR(shards_->Ensure(ids));
  for (const Round& round : MakeRounds(context_.layout, ids, context_.sizes.max_width)) {
    RunRound(round, /*widen=*/true, late_);  // Some rank's gradient may be a local sum.
  }
  shards_->JoinReplicas();
  shards_->ReturnLent();
  return context_.compute.status();
}

absl::Status RoundScheduler::Overwrite(ParamId id, const Buffer& own) {
  SHARDLINE_RETURN_IF_ERROR(shards_->Ensure({&id, 1}));
  shards_->WriteLocally(id, {own.data(), DType::kFloat32}, /*add=*/false);
  present_.Add(id);
  return absl::OkStatus();
}

std::vector<ParamId> RoundScheduler::TakeArrivals() {
  std::vector<ParamId> ids = untaken_.Ids();
  untaken_.Clear();
  return ids;
}

void RoundScheduler::Clear(ParamId id) {
  shards_->Clear(id);
  for (ParamSet* set : {&summed_locally_, &untaken_, &present_}) set->Remove(id);
}

void RoundScheduler::Clear() {
  shards_->Clear();
  summed_locally_.Clear();
  present_.Clear();
  BeginWindow();
}

void RoundScheduler::BeginWindow() {
  // Few windows need them.
  if (std::exchange(coalesced_, false) || context_.layout.shards_lie_in_sums()) local_sums_.Clear();
  if (last_passes_ > 0) expected_last_passes_ = std::exchange(last_passes_, 0);
  untaken_.Clear();
  settled_ = true;
  exchanged_ = false;
  had_local_pass_ = false;
  had_extra_rounds_ = false;
}

}  // namespace shardline
