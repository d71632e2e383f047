// The SDK, through its public headers alone.

#include <unistd.h>

#include <array>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "shardline/aio.h"
#include "shardline/comm.h"
#include "shardline/zero.h"

namespace shardline::sdk {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;
using testing::HasSubstr;
using Code = Status::Code;

MATCHER(Succeeds, "") {
  *result_listener << arg.message();
  return arg.ok();
}

class MapStore final : public Store {
 public:
  Status Set(const std::string& key, const std::string& value) override {
    const std::lock_guard lock(mutex_);
    values_[key] = value;
    return {};
  }

  Result<std::optional<std::string>> Take(const std::string& key) override {
    const std::lock_guard lock(mutex_);
    const auto node = values_.extract(key);
    return node ? std::optional(node.mapped()) : std::nullopt;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::string> values_;
};

std::string Scratch() {
  return testing::TempDir() + testing::UnitTest::GetInstance()->current_test_info()->name();
}

void OnRanks(int size, const std::shared_ptr<Store>& store, const std::function<void(Job)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back(body, Job{rank, size, rank, std::to_string(getpid()), 60, store});
  }
}

TEST(CommunicatorTest, RunsEachCollectiveAndLeavesTheStoreEmpty) {
  OnRanks(2, *OpenFileStore(Scratch()), [](const Job& job) {
    const auto ranks = *Communicator::Create(job);
    const std::array<int32_t, 2> own = {1 + job.rank, 10 * (1 + job.rank)};
    std::array<int32_t, 2> got = own;
    EXPECT_THAT(ranks->AllReduce(got.data(), 2, Scalar::kInt32, ReduceOp::kProduct), Succeeds());
    EXPECT_THAT(got, ElementsAre(2, 200));
    EXPECT_THAT(ranks->AllGather(own.data(), got.data(), 4), Succeeds());
    EXPECT_THAT(got, ElementsAre(1, 2));
    EXPECT_THAT(ranks->AllToAll(own.data(), got.data(), 4), Succeeds());
    EXPECT_THAT(ranks->Broadcast(got.data(), 8, 1), Succeeds());
    EXPECT_THAT(got, ElementsAre(10, 20));
    EXPECT_THAT(ranks->ReduceScatter(own.data(), got.data(), 1, Scalar::kInt32, ReduceOp::kSum),
                Succeeds());
    EXPECT_EQ(got[0], job.rank == 0 ? 3 : 30);
  });
  EXPECT_TRUE(std::filesystem::is_empty(Scratch()));
}

TEST(CommunicatorTest, RefusesBadCallsAndGoesOn) {
  EXPECT_THAT(Communicator::Create({.rank = 1}).status().message(), HasSubstr("no rank 1"));
  EXPECT_THAT(Communicator::Create({.size = 2}).status().message(), HasSubstr("needs a name"));
  EXPECT_EQ((*OpenFileStore(Scratch()))->Set("../x", "").code(), Code::kInvalidArgument);
  const auto ranks = *Communicator::Create({});
  float value = 0;
  for (const Status& status :
       {ranks->Broadcast(nullptr, 4, 0), ranks->Broadcast(&value, -1, 0),
        ranks->Broadcast(&value, 4, 1),
        ranks->AllReduce(&value, INT64_MAX, Scalar::kFloat32, ReduceOp::kSum)}) {
    EXPECT_EQ(status.code(), Code::kInvalidArgument) << status.message();
  }
  EXPECT_THAT(ranks->Barrier(), Succeeds());
}

TEST(CommunicatorTest, OneRanksBadArgumentFailsAll) {
  OnRanks(2, nullptr, [](const Job& job) {
    const auto ranks = *Communicator::Create(job);
    std::array<char, 2> bytes = {};
    EXPECT_THAT(ranks->AllGather(job.rank == 1 ? nullptr : bytes.data(), bytes.data(), 1).message(),
                HasSubstr("null buffer"));
    EXPECT_THAT(ranks->Barrier().message(), HasSubstr("on rank 1"));
  });
}

TEST(CommunicatorTest, ANewOneWorksAfterAFailure) {
  for (const std::shared_ptr<Store>& store :
       {std::shared_ptr<Store>(), {std::make_shared<MapStore>()}}) {
    OnRanks(3, store, [](Job job) {
      const auto first = *Communicator::Create(job);
      char byte = 0;
      const Status differing = job.rank == 1 ? first->Broadcast(&byte, 1, 0) : first->Barrier();
      EXPECT_THAT(differing.message(), HasSubstr("broadcast"));
      const auto second = *Communicator::Create(job);
      ASSERT_THAT(second->Barrier(), Succeeds());
      if (job.rank == 2) return;
      EXPECT_THAT(second->Barrier().message(), HasSubstr("rank 2"));
      job.size = 2;
      job.name += "-again";
      EXPECT_THAT((*Communicator::Create(job))->Barrier(), Succeeds());
    });
  }
}

TEST(IoTest, MovesTheCallersMemoryAndNamesFailures) {
  EXPECT_EQ(Io::Create({.queue_depth = -1}).status().code(), Code::kInvalidArgument);
  auto io = *Io::Create();
  EXPECT_THAT(io->Open(Scratch(), File::Mode::kRead).status().message(), HasSubstr(Scratch()));
  const Buffer pinned = *io->AllocatePinned(5);
  const auto file = *io->Open(Scratch(), File::Mode::kReadWrite);
  io.reset();
  const auto text = std::make_shared<std::string>("hello");
  file->Write(7, {text->data(), 5, text});
  EXPECT_THAT(file->Read(7, pinned)->Wait(), Succeeds());
  EXPECT_EQ(std::string(static_cast<char*>(pinned.data), 5), "hello");
  EXPECT_THAT(file->Sync()->Wait(), Succeeds());
  EXPECT_EQ(*file->Size(), 12);
  EXPECT_THAT(file->Read(8, pinned)->Wait().message(), HasSubstr("offset 8"));
  EXPECT_EQ(file->Read(0, {nullptr, 1})->Wait().code(), Code::kInvalidArgument);
}

constexpr int64_t kElements = 300;

EngineOptions OneWeight(int stage) {
  return {.parameters = {{"w", {3, 100}}},
          .stage = stage,
          .gradient_clipping = 0,
          .persistence_threshold = 0};
}

Status Ones(int /*parameter*/, void* values) {
  std::fill_n(static_cast<float*>(values), kElements, 1);
  return {};
}

std::vector<float> WeightOf(Engine& engine) {
  const auto* weight = static_cast<const float*>(*engine.Gather(0));
  std::vector<float> values(weight, weight + kElements);
  EXPECT_THAT(engine.Release(0), Succeeds());
  return values;
}

TEST(EngineTest, SumsPassesAveragesRanksAndResumesAtEachStage) {
  for (int stage = 0; stage < 4; ++stage) {
    const std::string directory = Scratch() + std::to_string(stage);
    OnRanks(2, nullptr, [&](const Job& job) {
      const auto engine = *Engine::Create(job, OneWeight(stage), Ones);
      EXPECT_EQ(engine->Load(directory).code(), Code::kNotFound);
      std::vector<float> gradient(kElements, static_cast<float>(1 + job.rank));
      for (const bool last : {false, true}) {
        EXPECT_THAT(engine->BeginBackward(last), Succeeds());
        EXPECT_THAT(engine->Reduce(0, {gradient.data(), 4 * kElements}), Succeeds());
        EXPECT_THAT(engine->EndBackward(), Succeeds());
      }
      const ParameterGroup sgd = {.algorithm = ParameterGroup::Algorithm::kSgd,
                                  .learning_rate = 0.1};
      EXPECT_NEAR(engine->Step({&sgd, 1})->gradient_norm, 3 * std::sqrt(kElements), 1e-3);
      EXPECT_THAT(engine->Save(directory), Succeeds());
    });
    const auto engine = *Engine::Create({}, OneWeight(3 - stage), Ones);
    EXPECT_THAT(engine->Load(directory), Succeeds());
    EXPECT_EQ(engine->steps(), 1);
    EXPECT_THAT(WeightOf(*engine), Each(FloatNear(0.7, 1e-6)));
  }
}

TEST(EngineTest, ShardsWithinRunsOfRanks) {
  OnRanks(4, nullptr, [](const Job& job) {
    EngineOptions options = OneWeight(3);
    options.shard_size = 2;
    const auto engine = *Engine::Create(job, options, Ones);
    std::vector<float> gradient(kElements, static_cast<float>(2 * job.rank));
    EXPECT_THAT(engine->BeginBackward(true), Succeeds());
    EXPECT_THAT(engine->Reduce(0, {gradient.data(), 4 * kElements}), Succeeds());
    EXPECT_THAT(engine->EndBackward(), Succeeds());
    const ParameterGroup sgd = {.algorithm = ParameterGroup::Algorithm::kSgd, .learning_rate = 0.1};
    EXPECT_NEAR(engine->Step({&sgd, 1})->gradient_norm, 3 * std::sqrt(kElements), 1e-3);
    EXPECT_THAT(WeightOf(*engine), Each(FloatNear(0.7, 1e-6)));
    options.shard_size = 3;
    EXPECT_THAT(Engine::Create(job, options, Ones).status().message(), HasSubstr("shard_size"));
  });
}

TEST(EngineTest, LossyOptionsRoundWhatTravelsAndWhatRests) {
  OnRanks(2, nullptr, [](const Job& job) {
    std::vector<float> values(kElements);
    for (size_t i = 0; i < values.size(); ++i) values[i] = 2 + std::sin(static_cast<float>(i));
    const auto trained = [&](bool EngineOptions::* option) {
      EngineOptions options = OneWeight(3);
      if (option != nullptr) options.*option = true;
      const auto engine = *Engine::Create(job, options, [&](int, void* first) {
        std::ranges::copy(values, static_cast<float*>(first));
        return Status();
      });
      const ParameterGroup sgd = {
          .algorithm = ParameterGroup::Algorithm::kSgd, .learning_rate = 0.01, .momentum = 0.9};
      for (int step = 0; step < 2; ++step) {
        EXPECT_THAT(engine->BeginBackward(true), Succeeds());
        EXPECT_THAT(engine->Reduce(0, {values.data(), 4 * kElements}), Succeeds());
        EXPECT_THAT(engine->EndBackward(), Succeeds());
        EXPECT_THAT(engine->Step({&sgd, 1}).status(), Succeeds());
      }
      EXPECT_THAT(engine->BeginForward(), Succeeds());
      return WeightOf(*engine);
    };
    const std::vector<float> exact = trained(nullptr);
    for (const auto option : {&EngineOptions::eight_bit_moments, &EngineOptions::quantized_weights,
                              &EngineOptions::quantized_gradients}) {
      const std::vector<float> lossy = trained(option);
      EXPECT_NE(lossy, exact);
      EXPECT_THAT(lossy, ::testing::Pointwise(FloatNear(0.02), exact));
    }
  });
}

TEST(EngineTest, OneRanksBadInputIsAnErrorOnAll) {
  OnRanks(2, nullptr, [](const Job& job) {
    const auto refusal = [&](const EngineOptions& options, const Engine::Initializer& first) {
      return Engine::Create(job, options, first).status().message();
    };
    EXPECT_THAT(refusal(OneWeight(job.rank), Ones), HasSubstr("of rank 1 differ"));
    EngineOptions options = OneWeight(3);
    options.parameters[0].shape[0] = job.rank;
    EXPECT_THAT(refusal(options, Ones), HasSubstr("'w' has the shape [0, 100]"));
    EXPECT_THAT(
        refusal(OneWeight(3), [](int, void*) -> Status { throw std::runtime_error("lost"); }),
        HasSubstr("lost"));
  });
}

TEST(EngineTest, RefusesBadCallsAndGoesOn) {
  const auto engine = *Engine::Create({}, OneWeight(3), Ones);
  ASSERT_THAT(engine->Save(Scratch()), Succeeds());
  EngineOptions other = OneWeight(3);
  other.parameters[0].shape = {100, 3};
  EXPECT_THAT((*Engine::Create({}, other, Ones))->Load(Scratch()).message(),
              HasSubstr("another model"));
  other = OneWeight(3);
  other.parameters.push_back({"more", {3, 100}});
  ASSERT_THAT((*Engine::Create({}, other, Ones))->Save(Scratch(), "larger"), Succeeds());
  EXPECT_THAT(engine->Load(Scratch()).message(), HasSubstr("it also has 'weight/more'"));
  std::filesystem::remove(Scratch() + "/larger/manifest.txtpb");
  EXPECT_EQ(engine->Load(Scratch()).code(), Code::kDataLoss);
  const std::array<ParameterGroup, 2> twice = {};
  const ParameterGroup negative = {.learning_rate = -1};
  float value = 0;
  for (const Status& status :
       {engine->Gather(-1).status(), engine->Release(0), engine->Reduce(0, {&value, 4}),
        engine->Step({&negative, 1}).status(), engine->Step(twice).status(),
        engine->Step({}).status(), engine->UseStream(nullptr), engine->Save(Scratch(), "../x")}) {
    EXPECT_EQ(status.code(), Code::kInvalidArgument) << status.message();
  }
  EXPECT_THAT(WeightOf(*engine), Each(1));
  EXPECT_THAT(engine->status(), Succeeds());
  engine->Abort();
  EXPECT_EQ(engine->status().code(), Code::kUnavailable);
}

}  // namespace
}  // namespace shardline::sdk
