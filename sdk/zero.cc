#include "shardline/zero.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"
#include "sdk/border.h"
#include "sdk/engine_parts.h"

namespace shardline::sdk {
namespace {

// In the order of the SDK's enumeration.
constexpr std::array kAlgorithms = {Algorithm::kAdamW, Algorithm::kAdam, Algorithm::kSgd};

absl::StatusOr<ParamGroup> GroupOf(const ParameterGroup& given, const std::vector<int>& trainable) {
  for (const double value : {given.learning_rate, given.weight_decay, given.epsilon, given.momentum,
                             given.beta1, given.beta2}) {
    if (!std::isfinite(value) || value < 0 || given.beta1 >= 1 || given.beta2 >= 1) {
      return absl::InvalidArgumentError(
          "an optimizer's settings must be finite and not negative, and its betas below 1");
    }
  }
  const Hyperparameters hyper = {.algorithm = kAlgorithms.at(static_cast<size_t>(given.algorithm)),
                                 .learning_rate = given.learning_rate,
                                 .weight_decay = given.weight_decay,
                                 .beta1 = given.beta1,
                                 .beta2 = given.beta2,
                                 .epsilon = given.epsilon,
                                 .momentum = given.momentum};
  if (hyper.is_adam() && given.momentum != 0) {
    return absl::InvalidArgumentError("momentum is for SGD; Adam has beta1");
  }
  return ParamGroup{hyper, ToIds(given.parameters.value_or(trainable))};
}

Status StatusOf(const Status& status) { return status; }
template <typename T>
Status StatusOf(const Result<T>& result) {
  return result.status();
}

class RunningEngine final : public Engine {
  // It comes first, so that its result's type is known below.
  template <typename Body>
  auto Run(const Body& body) {
    auto result = Guarded(body);
    // A mismatch fails only its channel, and a missed deadline perhaps only the GPU.
    if (const Status status = StatusOf(result); status.code() == Status::Code::kUnavailable ||
                                                status.code() == Status::Code::kDeadlineExceeded) {
      if (failure_.ok()) failure_ = status;
    }
    return result;
  }

 public:
  RunningEngine(ConnectedEngine started, EngineOptions options)
      : started_(std::move(started)), engine_(*started_.engine), options_(std::move(options)) {
    for (int index = 0; index < std::ssize(options_.parameters); ++index) {
      if (options_.parameters[index].trainable) trainable_.push_back(index);
    }
  }

  Status BeginForward() override {
    return Run([&] { return engine_.BeginForward(); });
  }

  Result<const void*> Gather(int parameter) override {
    return Run([&]() -> absl::StatusOr<const void*> {
      SHARDLINE_ASSIGN_OR_RETURN(const shardline::Buffer whole,
                                 engine_.weights().Acquire(static_cast<ParamId>(parameter)));
      return whole.data();
    });
  }

  Status Release(int parameter) override {
    return Run([&] { return engine_.weights().Release(static_cast<ParamId>(parameter)); });
  }

  Status BeginBackward(bool last) override {
    return Run([&] { return engine_.BeginBackward(last); });
  }

  Status Reduce(int parameter, Buffer gradient) override {
    return Run([&]() -> absl::Status {
      if (!std::ranges::binary_search(trainable_, parameter)) {
        return absl::InvalidArgumentError(
            absl::StrCat("there is no trainable parameter ", parameter));
      }
      SHARDLINE_ASSIGN_OR_RETURN(const shardline::Buffer memory, In(std::move(gradient)));
      return engine_.Reduce(static_cast<ParamId>(parameter), memory);
    });
  }

  Status EndBackward() override {
    return Run([&] { return engine_.EndBackward(); });
  }

  Result<StepResult> Step(std::span<const ParameterGroup> given) override {
    return Run([&]() -> absl::StatusOr<StepResult> {
      std::vector<ParamGroup> groups;
      std::set<ParamId> listed;
      for (const ParameterGroup& group : given) {
        SHARDLINE_ASSIGN_OR_RETURN(groups.emplace_back(), GroupOf(group, trainable_));
        listed.insert(groups.back().params.begin(), groups.back().params.end());
      }
      for (const int index : trainable_) {
        if (listed.contains(static_cast<ParamId>(index))) continue;
        return absl::InvalidArgumentError(
            absl::StrCat("'", options_.parameters[index].name, "' is in no parameter group"));
      }
      SHARDLINE_ASSIGN_OR_RETURN(const StepState state, engine_.Step(groups));
      ++counters_.steps;
      counters_.skipped += state.skipped;
      return StepResult{state.gradient_norm, state.skipped != 0};
    });
  }

  Status status() const override {
    return failure_.ok() ? Out(started_.connection->status()) : failure_;
  }
  int64_t steps() const override { return counters_.steps; }
  float loss_scale() const override { return engine_.loss_scale(); }

  Status Save(const std::string& directory, const std::string& tag) override {
    return Run([&] { return SaveEngine(engine_, options_, counters_, directory, tag); });
  }

  Status Load(const std::string& directory, const std::string& tag) override {
    return Run([&]() -> absl::Status {
      SHARDLINE_ASSIGN_OR_RETURN(counters_, LoadEngine(engine_, options_, directory, tag));
      return absl::OkStatus();
    });
  }

  Status UseStream(void* stream) override {
    return Run([&] {
      if (started_.cuda == nullptr) return absl::InvalidArgumentError("the engine has no GPU");
      started_.cuda->Join(static_cast<CUstream>(stream));
      return started_.cuda->compute_stream().status();
    });
  }

  std::vector<std::string> TakeNotices() override { return engine_.TakeNotices(); }
  void Abort() override { started_.connection->Abort(); }

 private:
  const ConnectedEngine started_;
  shardline::Engine& engine_;
  const EngineOptions options_;
  std::vector<int> trainable_;
  Counters counters_;
  Status failure_;
};

}  // namespace

Result<std::unique_ptr<Engine>> Engine::Create(const Job& job, const EngineOptions& options,
                                               const Initializer& initializer) {
  return Guarded([&]() -> absl::StatusOr<std::unique_ptr<Engine>> {
    SHARDLINE_ASSIGN_OR_RETURN(ConnectedEngine started, ConnectAndStart(job, options, initializer));
    return std::make_unique<RunningEngine>(std::move(started), options);
  });
}

}  // namespace shardline::sdk
