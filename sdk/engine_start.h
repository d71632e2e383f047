#ifndef SHARDLINE_SDK_ENGINE_START_H_
#define SHARDLINE_SDK_ENGINE_START_H_

#include <memory>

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

}  // namespace shardline::sdk

#endif  // SHARDLINE_SDK_ENGINE_START_H_
