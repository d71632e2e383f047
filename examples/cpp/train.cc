// Trains a network of two layers at stage 3, with its weights and optimizer on disk.
//
//   train DIRECTORY [STEPS]
//
// Start it alone, or by mpirun, srun or `torchrun --no-python`. It goes on from the checkpoint in
// DIRECTORY if there is one, and saves one at the end. Any number of ranks gives the same losses.

#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "shardline/comm.h"
#include "shardline/zero.h"
#ifdef WITH_MPI
#include "shardline/mpi.h"
#endif

namespace {

namespace sl = shardline::sdk;
using Floats = std::vector<float>;

constexpr int64_t kInputs = 8;
constexpr int64_t kHidden = 256;
constexpr int64_t kBatch = 48;  // Over all ranks.

void Check(const sl::Status& status) {
  if (status.ok()) return;
  std::fprintf(stderr, "train: %s\n", status.message().c_str());
  std::_Exit(1);
}

template <typename T>
T Check(sl::Result<T> result) {
  Check(result.status());
  return *std::move(result);
}

void FillRandomly(float* values, int64_t count, int64_t seed, float bound) {
  std::mt19937 source(seed);
  std::uniform_real_distribution<float> uniform(-bound, bound);
  for (int64_t i = 0; i < count; ++i) values[i] = uniform(source);
}

// Parameter `index`, of `outputs` rows of `inputs`, as in torch.nn.Linear with no bias.
struct Linear {
  int index;
  int64_t inputs;
  int64_t outputs;

  Floats Forward(sl::Engine& engine, const Floats& x) const {
    const auto* weight = static_cast<const float*>(Check(engine.Gather(index)));
    Floats y(x.size() / inputs * outputs);
    ForEach(x, [&](int64_t in, int64_t out, int64_t at) { y[out] += weight[at] * x[in]; });
    Check(engine.Release(index));
    return y;
  }

  // Hands the weight's gradient to the engine, and returns that of `x`.
  Floats Backward(sl::Engine& engine, const Floats& x, const Floats& dy) const {
    const auto* weight = static_cast<const float*>(Check(engine.Gather(index)));
    const auto gradient = std::make_shared<Floats>(inputs * outputs);
    Floats dx(x.size());
    ForEach(x, [&](int64_t in, int64_t out, int64_t at) {
      (*gradient)[at] += dy[out] * x[in];
      dx[in] += dy[out] * weight[at];
    });
    Check(engine.Release(index));
    Check(engine.Reduce(index, {gradient->data(), 4 * inputs * outputs, gradient}));
    return dx;
  }

  template <typename Visit>
  void ForEach(const Floats& x, const Visit& visit) const {
    for (int64_t row = 0; row < std::ssize(x) / inputs; ++row) {
      for (int64_t at = 0; at < inputs * outputs; ++at) {
        visit(row * inputs + at % inputs, row * outputs + at / inputs, at);
      }
    }
  }
};

constexpr std::array<Linear, 2> kLayers = {{{0, kInputs, kHidden}, {1, kHidden, 1}}};

// A forward and a backward pass over this rank's share of the batch. Returns its loss.
float Pass(sl::Engine& engine, const sl::Job& job) {
  Floats x;
  Floats targets;
  for (int64_t row = job.rank; row < kBatch; row += job.size) {
    x.resize(x.size() + kInputs);
    float* sample = &x[x.size() - kInputs];
    FillRandomly(sample, kInputs, 100 + engine.steps() * kBatch + row, 1);
    targets.push_back(std::sin(2 * sample[0]) + sample[1]);
  }
  Check(engine.BeginForward());
  Floats hidden = kLayers[0].Forward(engine, x);
  for (float& value : hidden) value = std::tanh(value);
  Floats errors = kLayers[1].Forward(engine, hidden);

  const float share = static_cast<float>(job.size) / kBatch;  // The engine averages over the ranks.
  float loss = 0;
  for (size_t row = 0; row < errors.size(); ++row) {
    const float error = errors[row] - targets[row];
    loss += error * error * share;
    errors[row] = 2 * error * share;
  }
  Check(engine.BeginBackward(/*last=*/true));
  Floats slopes = kLayers[1].Backward(engine, hidden, errors);
  for (size_t i = 0; i < slopes.size(); ++i) slopes[i] *= 1 - hidden[i] * hidden[i];
  kLayers[0].Backward(engine, x, slopes);
  Check(engine.EndBackward());
  return loss;
}

void Train(const sl::Job& job, const std::string& directory, int64_t steps) {
  sl::EngineOptions options;
  options.parameters = {{"0.weight", {kHidden, kInputs}}, {"2.weight", {1, kHidden}}};
  options.stage = 3;
  options.persistence_threshold = 0;  // Or parameters as small as these would stay whole.
  options.offload_optimizer = options.offload_param = {sl::Offload::Device::kNvme, directory};
  const auto engine = Check(sl::Engine::Create(job, options, [](int index, void* values) {
    const Linear& layer = kLayers.at(index);
    const float bound = 1 / std::sqrt(static_cast<float>(layer.inputs));
    FillRandomly(static_cast<float*>(values), layer.inputs * layer.outputs, index, bound);
    return sl::Status();
  }));
  const auto ranks = Check(sl::Communicator::Create(job));
  const sl::Status loaded = engine->Load(directory);
  if (loaded.code() != sl::Status::Code::kNotFound) Check(loaded);

  const std::array<sl::ParameterGroup, 1> groups = {{{.learning_rate = 3e-3}}};
  while (engine->steps() < steps) {
    float loss = Pass(*engine, job);
    Check(engine->Step(groups));
    Check(ranks->AllReduce(&loss, 1, sl::Scalar::kFloat32, sl::ReduceOp::kAverage));
    if (job.rank == 0) std::printf("step %ld: loss %.6f\n", engine->steps(), loss);
  }
  Check(engine->Save(directory));
}

}  // namespace

int main(int count, char** arguments) {
  const int64_t steps = count == 3 ? std::strtol(arguments[2], nullptr, 10) : 40;
  if (count < 2 || count > 3 || arguments[1][0] == '-' || steps <= 0) {
    Check({sl::Status::Code::kInvalidArgument, "usage: train DIRECTORY [STEPS]"});
  }
  const std::string directory = arguments[1];
#ifdef WITH_MPI
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
  Train(Check(sl::JobFromMpi(MPI_COMM_WORLD)), directory, steps);
  MPI_Finalize();
#else
  Train(Check(sl::JobFromEnvironment(directory + "/store")), directory, steps);
#endif
}
