#include "zero/weights/gather_scheduler.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "comm/collective/exchange.h"
#include "core/base/status_macros.h"
#include "zero/layout/gather_staging.h"

namespace shardline {
namespace {

constexpr int64_t kFirstTurn = INT64_MIN;
constexpr int64_t kLastTurn = INT64_MAX;

}  // namespace

struct GatherScheduler::Request {
  int64_t phase;
  int64_t turn;  // Within the phase. Requests for the same item have the same.
  int64_t item;  // kNone if the rank only waits.
  int64_t lacks_item;
  int64_t guess;  // A unit that the rank lacks and expects to need next, or kNone.
  RoundPace::Demand demand;

  std::pair<int64_t, int64_t> priority() const { return {phase, turn}; }
  bool in(Phase other) const { return phase == static_cast<int64_t>(other); }
};

GatherScheduler::GatherScheduler(const Context& context, GatheredUnits& gathered)
    : context_(context),
      gathered_(gathered),
      has_codes_(CodeStagingBytes(context.layout) > 0),
      used_(context.layout.units().size()) {
  successors_.fill(std::vector<Item>(used_.size() + 1, kUnknown));
}

bool GatherScheduler::IsRoot(Item item) const {
  return item == 0 && context_.layout.units().front().root;
}

std::vector<int> GatherScheduler::order() const {
  std::vector<int> units = forward_.units;
  units.insert(units.end(), backward_.units.begin(), backward_.units.end());
  return units;
}

absl::Status GatherScheduler::Begin(Phase phase, RoundPace* rounds) {
  if (used_.empty()) return absl::OkStatus();
  SHARDLINE_RETURN_IF_ERROR(End());
  if (phase == Phase::kForward && (asked_outside_ || (has_codes_ && forwards_ > 0))) {
    SHARDLINE_RETURN_IF_ERROR(
        Ask(Phase::kBeforeForward, kLastTurn, kNone, "the start of a forward pass"));
  } else if (phase == Phase::kBackward && has_codes_) {
    SHARDLINE_RETURN_IF_ERROR(
        Ask(Phase::kBeforeForward, kLastTurn, kNone, "the start of a backward pass"));
  }
  phase_ = phase;
  rounds_ = rounds;
  had_all_ = gathered_.HasAll();
  if (phase == Phase::kForward) return BeginForward();
  return phase == Phase::kBackward ? BeginBackward() : absl::OkStatus();
}

absl::Status GatherScheduler::BeginForward() {
  asked_outside_ = followed_ = false;
  forwards_ = std::min(forwards_ + 1, 2);
  learns_ = !(trusts_forward_ && forward_.repeated) || forward_.irregular;
  trusts_forward_ &= !learns_;
  if (learns_) return absl::OkStatus();
  if (IsRoot(0) && !gathered_.Has(0)) SHARDLINE_RETURN_IF_ERROR(gathered_.Launch(0));
  return Follow();
}

// Only a pass that comes straight after one forward pass is like the last. In reproducible mode a
// learned pace could send a round before a late gradient, and so change the order of a sum.
absl::Status GatherScheduler::BeginBackward() {
  const int forwards = std::exchange(forwards_, 0);
  const bool only_root = used_.size() == 1 && IsRoot(0);
  const bool typical = (forwards == 1 || only_root) && !asked_outside_;
  const auto pace = paces_.find(rounds_->schedule_number());
  const bool trusted = backward_.repeated && !backward_.irregular && pace != paces_.end();
  if (typical && followed_ && trusted && !context_.layout.reproducible()) {
    pace_ = pace->second;
    return Follow();
  }
  learns_ = typical;
  // Only now can the ranks see whether they have made equally many forward passes.
  trusts_forward_ = forward_.repeated;
  // No rank may start on the rounds while another still needs it for a forward pass.
  return Ask(phase_, kFirstTurn, kNone, "the start of a backward pass");
}

absl::Status GatherScheduler::Follow() {
  std::vector<bool> kept(used_.size());
  for (int unit = 0; unit < std::ssize(kept); ++unit) kept[unit] = gathered_.IsKept(unit);
  window_ = std::make_unique<PrefetchWindow>(current().units, gathered_.ahead(), std::move(kept));
  return FillWindow();
}

absl::Status GatherScheduler::FillWindow() {
  gathered_.DropIdle(
      [&](Item item) { return item < std::ssize(used_) && window_->Contains(item); });
  for (const int unit : window_->Fill()) {
    if (gathered_.IsKept(unit) && gathered_.Has(unit)) continue;
    SHARDLINE_RETURN_IF_ERROR(gathered_.Launch(unit));
  }
  return absl::OkStatus();
}

absl::Status GatherScheduler::Advance(size_t steps) {
  for (; steps > 0; --steps) {
    window_->Advance();
    SHARDLINE_RETURN_IF_ERROR(FillWindow());
    if (rounds_ != nullptr) {
      SHARDLINE_RETURN_IF_ERROR(rounds_->RunUpTo(pace_[window_->reached() - 1]));
    }
  }
  return absl::OkStatus();
}

// A unit that is kept needs no gather, but its first use in training is a step along the order.
bool GatherScheduler::IsNewUse(Item item) const {
  if (!gathered_.Has(item)) return true;
  if (gathered_.IsHeld(item) || item == last_) return false;
  return !gathered_.IsKept(item) || (trains() && !IsRoot(item) && !used_[item]);
}

absl::Status GatherScheduler::UseExact(Item item, bool by_all) {
  if (window_ != nullptr) {
    SHARDLINE_RETURN_IF_ERROR(Advance(window_->remaining()));
    window_.reset();
  }
  return Ask(phase_, by_all ? kLastTurn - item : kFirstTurn + item, item,
             absl::StrCat("the request for the exact gather of ",
                          Describe(context_.layout, gathered_.ParamsOf(item))));
}

absl::Status GatherScheduler::Use(Item item, bool by_all) {
  if (!IsNewUse(item)) return absl::OkStatus();
  if (gathered_.IsExact(item)) return UseExact(item, by_all);
  if (phase_ != Phase::kOutside && !IsRoot(item)) {
    SuccessorOf(last_) = item;
    last_ = item;
    used_[item] = true;
  }
  if (window_ != nullptr) {
    const std::optional<size_t> steps = window_->StepsTo(item);
    const bool at_end = current().open && !steps.has_value();
    SHARDLINE_RETURN_IF_ERROR(Advance(at_end ? window_->remaining() : steps.value_or(0)));
    if (gathered_.Has(item) && (steps.has_value() || gathered_.IsKept(item))) {
      return absl::OkStatus();
    }
    window_.reset();
    if (!at_end) current() = {.irregular = current().irregular};
  }
  return Ask(phase_, reversed() ? -item : item, item,
             absl::StrCat("the request for the gather of ",
                          Describe(context_.layout, gathered_.ParamsOf(item))));
}

void GatherScheduler::Expect(std::span<const int> units) {
  for (size_t i = 1; i < units.size(); ++i) {
    Item& successor = SuccessorOf(units[i - 1]);
    if (successor == kUnknown && units[i] != units[i - 1] && !IsRoot(units[i])) {
      successor = units[i];
    }
  }
}

// With no experience, training is expected to take the units in the layout's order.
Item GatherScheduler::Guess() {
  if (phase_ == Phase::kOutside || gathered_.ahead() == 0) return kNone;
  const int count = static_cast<int>(used_.size());
  Item guess = SuccessorOf(last_);
  if (guess == kUnknown && trains()) {
    const Item first = IsRoot(0) ? 1 : 0;
    guess = reversed() ? (last_ == kNone ? count : last_) - 1 : std::max(last_ + 1, first);
  }
  return guess < 0 || guess >= count || gathered_.Has(guess) ? kNone : guess;
}

absl::Status GatherScheduler::Ask(Phase phase, int64_t turn, Item item, const std::string& what) {
  const bool done = turn == kLastTurn;
  while (true) {
    const Request own = {
        .phase = static_cast<int64_t>(phase),
        .turn = turn,
        .item = item,
        .lacks_item = item != kNone && !gathered_.Has(item) ? 1 : 0,
        .guess = done ? kNone : Guess(),
        .demand = rounds_ == nullptr ? RoundPace::Demand() : rounds_->demand(done)};
    SHARDLINE_ASSIGN_OR_RETURN(
        const std::vector<Request> all,
        Exchange<Request>(*context_.group.control, "the choice of a gather", {&own, 1}, what));
    const Request first = std::ranges::min(all, {}, &Request::priority);
    SHARDLINE_RETURN_IF_ERROR(Serve(first, all));
    if (first.priority() == own.priority()) return absl::OkStatus();
    gathered_.DropIdle([&](Item other) {
      return other == item || (phase_ != Phase::kOutside && !gathered_.IsExact(other));
    });
  }
}

absl::Status GatherScheduler::Serve(const Request& first, std::span<const Request> all) {
  bool lacked = false;
  auto guess = kNone;
  RoundPace::Demand rounds = first.demand;
  for (const Request& request : all) {
    if (first.in(Phase::kBackward) && request.in(Phase::kJoin)) {
      return context_.group.fail(absl::FailedPreconditionError(absl::StrCat(
          "rank ", &request - all.data(),
          " takes no part in another rank's backward pass, which all ranks must run")));
    }
    const bool training = request.in(Phase::kForward) || request.in(Phase::kBackward);
    forward_.irregular |= training && request.phase != first.phase;
    rounds = {std::max(rounds.needed, request.demand.needed),
              std::min(rounds.ready, request.demand.ready)};
    if (request.priority() != first.priority()) continue;
    lacked |= request.lacks_item != 0;
    if (guess == kNone && request.guess != first.item) guess = static_cast<Item>(request.guess);
  }
  const auto item = static_cast<Item>(first.item);
  // The root is held from a forward pass on, so reading it changes nothing in the backward order.
  const bool reads_root = forwards_ > 0 && gathered_.IsExact(item) &&
                          IsRoot(context_.layout[gathered_.ParamsOf(item).front()].unit);
  asked_outside_ |= first.phase < static_cast<int64_t>(Phase::kBeforeForward) && !reads_root;

  if (lacked) {
    gathered_.MakeRoomFor(item);
    SHARDLINE_RETURN_IF_ERROR(gathered_.Launch(item));
  }
  if (guess != kNone) {
    const bool has_item = item != kNone && gathered_.Has(item);
    if (has_item) gathered_.Hold(item);  // Or the guess could take its slot.
    gathered_.MakeRoomFor(guess);
    const absl::Status status = gathered_.Launch(guess);
    if (has_item) gathered_.Release(item);
    SHARDLINE_RETURN_IF_ERROR(status);
  }

  // As many rounds go as the neediest rank must run, or as all have ready if that is more.
  const int64_t count = std::max(rounds.needed, rounds.ready);
  if (gathered_.IsExact(item) && first.in(phase_) && trains()) {
    // The next pass is likely to need it too, and following would then gather each unit twice.
    current().repeated = followed_ = false;
    served_exact_ = true;
  } else if (item != kNone && !IsRoot(item) && first.in(phase_) && trains()) {
    served_.push_back(item);
    pace_.push_back(count);
  }
  return first.in(Phase::kBackward) ? rounds_->RunUpTo(count) : absl::OkStatus();
}

// An order must have all units that a rank could come to use. Backward it may lack frozen ones,
// which a gradient passes only on its way to a trained weight before them.
void GatherScheduler::Learn() {
  Order& order = current();
  std::vector<int> counts(used_.size());
  for (const int unit : served_) ++counts[unit];
  bool complete = true;
  bool trains_before = false;
  order.open = false;
  for (int unit = 0; unit < std::ssize(counts); ++unit) {
    const bool needed = phase_ == Phase::kForward || context_.layout.units()[unit].trainable;
    complete &= counts[unit] > 0 || !needed || IsRoot(unit);
    order.open |= counts[unit] == 0 && !needed && trains_before;
    trains_before |= context_.layout.units()[unit].trainable;
    order.irregular |= counts[unit] > 1;
  }
  const bool same = std::exchange(order.known, true) && served_ == order.units;
  order.repeated = same && complete && !served_exact_;
  order.units = served_;
  if (rounds_ == nullptr) return;
  // Only the two schedules of the present plan can come again.
  const int64_t number = rounds_->schedule_number();
  std::erase_if(paces_, [&](const auto& entry) { return !same || entry.first < number - 1; });
  paces_[number] = pace_;
}

absl::Status GatherScheduler::End() {
  if (phase_ == Phase::kOutside) return absl::OkStatus();
  SuccessorOf(last_) = kNone;
  absl::Status status;
  if (window_ != nullptr) {
    status = Advance(window_->remaining());
    followed_ = phase_ == Phase::kForward;
  }
  if (status.ok() && (window_ != nullptr ? current().open || has_codes_ : trains() || !had_all_)) {
    status = Ask(phase_, kLastTurn, kNone,
                 reversed() ? "the end of a backward pass" : "the end of a forward pass");
    if (status.ok() && learns_) Learn();
  }
  // The root stays held, and a rank may read it alone until the next forward pass or Join.
  asked_outside_ |= has_codes_ && phase_ == Phase::kBackward;
  Abandon();
  return status;
}

absl::Status GatherScheduler::Join() {
  if (used_.empty()) return absl::OkStatus();
  SHARDLINE_RETURN_IF_ERROR(End());
  SHARDLINE_RETURN_IF_ERROR(
      Ask(Phase::kJoin, kLastTurn, kNone, "the wait for ranks that read weights"));
  if (has_codes_ && forwards_ == 0) asked_outside_ = false;
  return absl::OkStatus();
}

void GatherScheduler::Abandon() {
  phase_ = Phase::kOutside;
  rounds_ = nullptr;
  window_.reset();
  learns_ = served_exact_ = false;
  served_.clear();
  pace_.clear();
  used_.assign(used_.size(), false);
  last_ = kNone;
  gathered_.DropIdle();
}

}  // namespace shardline
