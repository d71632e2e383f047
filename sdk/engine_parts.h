// The start and the checkpoints of the SDK's Engine.

#ifndef SHARDLINE_SDK_ENGINE_PARTS_H_
#define SHARDLINE_SDK_ENGINE_PARTS_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "comm/shm/connection.h"
#include "shardline/zero.h"
#include "zero/start/start.h"

namespace shardline::sdk {

// A started engine, and the connection under its group.
struct ConnectedEngine : StartedEngine {
  std::shared_ptr<Connection> connection;
};

// Collective. Connects the ranks, starts the engine, and gives the weights their first values.
absl::StatusOr<ConnectedEngine> ConnectAndStart(const Job& job, const EngineOptions& options,
                                                const Engine::Initializer& initializer);

// The steps so far, and how many of them were skipped.
struct Counters {
  int64_t steps = 0;
  int64_t skipped = 0;
};

// Both are collective. An empty tag stands for the default.
absl::Status SaveEngine(shardline::Engine& engine, const EngineOptions& options, Counters counters,
                        const std::string& directory, const std::string& tag);
absl::StatusOr<Counters> LoadEngine(shardline::Engine& engine, const EngineOptions& options,
                                    const std::string& directory, const std::string& tag);

}  // namespace shardline::sdk

#endif  // SHARDLINE_SDK_ENGINE_PARTS_H_
