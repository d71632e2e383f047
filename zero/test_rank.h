#ifndef SHARDLINE_ZERO_TEST_RANK_H_
#define SHARDLINE_ZERO_TEST_RANK_H_

#include <memory>
#include <utility>
#include <vector>

#include "comm/collective/group.h"
#include "core/base/status_macros.h"
#include "core/base/test_matchers.h"
#include "core/testing/test_device.h"
#include "zero/engine.h"

namespace shardline {

using Floats = std::vector<float>;

// One rank's engine on a test device. Every weight starts as ones.
class TestRank {
 public:
  // Only with `status` may it fail. It is of no use then.
  TestRank(const EngineOptions& options, Group group, TestDevice& test,
           OffloadResources resources = {}, absl::Status* status = nullptr)
      : test_(test) {
    const absl::Status result = Start(options, std::move(group), std::move(resources));
    if (status != nullptr) *status = result;
    EXPECT_TRUE(status != nullptr || result.ok()) << result;
  }

  ~TestRank() {
    if (reads_.empty()) return;
    EXPECT_OK(test_.compute().Synchronize());
    for (const auto& [seen, expected] : reads_) {
      EXPECT_THAT(Floats(seen.as<float>(), seen.as<float>() + expected.size()),
                  testing::Pointwise(testing::FloatNear(1e-5), expected));
    }
  }

  Engine* operator->() { return engine_.get(); }

  // Reads on the compute stream, without waiting for it.
  absl::StatusOr<Buffer> Read(ParamId id) {
    SHARDLINE_ASSIGN_OR_RETURN(const Buffer held, engine_->weights().Acquire(id));
    Buffer whole = test_.Fetch(held.data(), held.size());
    EXPECT_OK(engine_->weights().Release(id));
    return whole;
  }

  // The comparison comes at the end.
  void ExpectWeight(ParamId id, const Floats& expected) {
    const absl::StatusOr<Buffer> seen = Read(id);
    ASSERT_OK(seen);
    reads_.emplace_back(*seen, expected);
  }

  absl::Status Reduce(ParamId id, const Floats& gradient) {
    return engine_->Reduce(id, test_.Upload(gradient));
  }

  void Halve(ParamId id) {
    const Buffer whole = *engine_->weights().BeginWrite(id);
    const Elements elements{whole.data()};
    test_.device().kernels().Convert(test_.compute(),
                                     {{elements, elements, whole.size() / 4, 0.5}});
    ASSERT_OK(engine_->weights().EndWrite(id, /*written=*/true));
  }

  absl::StatusOr<StepState> Sgd(double learning_rate = 1) {
    const ParamGroup group{{Algorithm::kSgd, learning_rate}, engine_->layout().ids()};
    return engine_->Step({&group, 1});
  }

 private:
  absl::Status Start(const EngineOptions& options, Group group, OffloadResources resources) {
    SHARDLINE_ASSIGN_OR_RETURN(
        engine_, Engine::Create(options, test_.Take(), std::move(group), std::move(resources)));
    const auto rank = static_cast<float>(engine_->layout().rank());
    for (const ParamId id : engine_->layout().ids()) {
      SHARDLINE_RETURN_IF_ERROR(engine_->weights().SetInitialValue(
          id, test_.Upload(Floats(engine_->layout()[id].numel, 1 + rank))));
    }
    return engine_->weights().CommitWrites();
  }

  TestDevice& test_;
  std::unique_ptr<Engine> engine_;
  std::vector<std::pair<Buffer, Floats>> reads_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_TEST_RANK_H_
