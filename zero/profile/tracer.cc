#include "zero/profile/tracer.h"

#include <algorithm>
#include <utility>

namespace shardline {
namespace {

// Bounds the record of a caller that runs forward passes without saying so.
constexpr int kMostEvents = 1 << 20;
// What a pass may spend on samples of the memory before any is left out.
constexpr double kCheapSeconds = 0.1;
// The length of the pause after a further one, over the time that it took.
constexpr double kPauseFactor = 6;

double SecondsOf(const Trace& trace) {
  double seconds = trace.last_seconds();
  for (const Trace::Event& event : trace.events()) seconds += event.seconds();
  return seconds;
}

}  // namespace

Tracer::Call::Call(Tracer& tracer, std::string_view name)
    : tracer_(tracer), name_(name), outermost_(tracer.depth_++ == 0) {
  if (!outermost_ || !tracer.watches()) return;
  tracer.context_.compute.Synchronize().IgnoreError();  // It sticks, so the call will see it.
  begin_ = NowSeconds();
  if (tracer.left_ > 0) {
    tracer.seconds_ += begin_ - tracer.left_;
    tracer.timeline_.Add("compute", "compute", tracer.left_, begin_);
  }
}

Tracer::Call::~Call() {
  --tracer_.depth_;
  if (!outermost_) return;
  tracer_.left_ = 0;
  if (!tracer_.watches()) return;
  tracer_.context_.compute.Synchronize().IgnoreError();
  tracer_.left_ = NowSeconds();
  tracer_.timeline_.Add("compute", name_, begin_, tracer_.left_);
}

int64_t Tracer::Allocated(bool restart) const {
  if (!gauge_ || !context_.options.has_planner()) return 0;
  return gauge_(restart) - (context_.device.is_host() ? 0 : context_.ledger.held().device.total());
}

void Tracer::SetProfiling(bool on) {
  profiling_ = on;
  current_.Clear();
  last_.reset();
  seconds_ = 0;
}

void Tracer::BeginForward() {
  // What an earlier forward pass has left is still waiting for its backward pass.
  if (!std::exchange(saw_forward_, true)) {
    base_.reset();
    current_.Clear();
  }
  base_ = std::min(base_.value_or(INT64_MAX), Allocated(/*restart=*/true));
  current_.clear_events();
  seconds_ = 0;
}

void Tracer::Record(Trace::Event::Kind kind, ParamId id) {
  if (!profiling_ || current_.events_size() == kMostEvents) return;
  Trace::Event& event = *current_.add_events();
  event.set_kind(kind);
  event.set_param(static_cast<int32_t>(id));
  event.set_seconds(std::exchange(seconds_, 0));
  Sample();
}

void Tracer::Sample() {
  if (!profiling_) return;
  const double begin = NowSeconds();
  // The C library walks all its free blocks for an answer, so on the CPU both the number of samples
  // and their cost grow with the model. Once they have become dear, each is followed by a pause.
  // That hides no more memory than the caller can fill in the time of a few samples.
  if (context_.device.is_host() && sampled_seconds_ > kCheapSeconds && begin < pause_end_) return;
  const int64_t allocated = Allocated();
  const double took = NowSeconds() - begin;
  sampled_seconds_ += took;
  pause_end_ = begin + (1 + kPauseFactor) * took;
  if (depth_ == 0 && left_ > 0) seconds_ -= took;  // It is not the caller's time.
  base_ = base_.value_or(allocated);
  current_.set_activation_bytes(std::max(current_.activation_bytes(), allocated - *base_));
}

void Tracer::BeginBackward() {
  if (!context_.layout.units().empty()) Record(Trace::Event::BACKWARD, {});
  if (base_.has_value()) held_ = std::max(held_, Allocated() - *base_);
  current_.set_activation_bytes(std::max(current_.activation_bytes(), held_));
}

void Tracer::EndBackward(int64_t movable_bytes) {
  base_ =
      Allocated(/*restart=*/true);  // For a caller that does not say when a forward pass begins.
  saw_forward_ = false;
  sampled_seconds_ = 0;
  movable_ = std::max(movable_, movable_bytes);
  Trace pass = std::exchange(current_, {});
  pass.set_last_seconds(std::exchange(seconds_, 0));
  if (pass.events().empty()) return;
  const int64_t bytes = std::max(pass.activation_bytes(), last_ ? last_->activation_bytes() : 0);
  const auto same = [](const Trace::Event& a, const Trace::Event& b) {
    return a.kind() == b.kind() && a.param() == b.param();
  };
  // Early passes touch new memory and share the processors with traffic that the plan will save.
  if (!last_ || !std::ranges::equal(pass.events(), last_->events(), same) ||
      SecondsOf(pass) < SecondsOf(*last_)) {
    last_ = std::move(pass);
  }
  last_->set_activation_bytes(bytes);
}

std::optional<Trace> Tracer::TakeTrace() { return std::exchange(last_, std::nullopt); }

int64_t Tracer::TakeHeldBytes() { return std::exchange(held_, 0); }

int64_t Tracer::TakeMovableBytes() { return std::exchange(movable_, 0); }

}  // namespace shardline
