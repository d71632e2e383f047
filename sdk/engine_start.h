#ifndef SHARDLINE_SDK_ENGINE_START_H_
#define SHARDLINE_SDK_ENGINE_START_H_

#include <memory>

#include "absl/status/statusor.h"
#include "comm/shm/connection.h"
#include "core/cuda/cuda_device.h"
#include "shardline/zero.h"
#include "zero/engine.h"

namespace shardline::sdk {

struct StartedEngine {
  std::shared_ptr<Connection> connection;
  std::unique_ptr<shardline::Engine> engine;
  CudaDevice* cuda = nullptr;  // The engine's device, if that is a GPU.
};

// Collective. Connects the ranks, compares their options, and gives the weights their first values.
absl::StatusOr<StartedEngine> StartEngine(const Job& job, const EngineOptions& options,
                                          const Engine::Initializer& initializer);

}  // namespace shardline::sdk

#endif  // SHARDLINE_SDK_ENGINE_START_H_
