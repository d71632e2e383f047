#ifndef SHARDLINE_SDK_ENGINE_CHECKPOINTS_H_
#define SHARDLINE_SDK_ENGINE_CHECKPOINTS_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "shardline/zero.h"
#include "zero/engine.h"

namespace shardline::sdk {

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

#endif  // SHARDLINE_SDK_ENGINE_CHECKPOINTS_H_
